import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import tilewright_runtime
from tilewright_runtime import UsageError
from tilewright_runtime.command.arrays import is_archive, read_arrays, write_archive, write_array
from tilewright_runtime.command.flags import add_call_flags, check_output, load_entry, positive
from tilewright_runtime.format import trees
from tilewright_runtime.format.signature import describe_tensor
from tilewright_runtime.tensors import as_complex


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_flags(parser)
    parser.add_argument(
        "--output",
        action="append",
        default=[],
        type=lambda text: Path(text.removeprefix("@")),
        metavar="FILE",
        help="a .npy file for each result, or one .npz for all; without any, they are printed",
    )
    parser.add_argument(
        "--repeat", type=positive, default=1, metavar="N", help="call N times and print the times"
    )
    parser.add_argument(
        "--trace", action="store_true", help="print each command that the calls run"
    )
    parser.add_argument(
        "--trace-json", type=Path, metavar="FILE", help="write that trace for Perfetto or Chrome"
    )
    parser.add_argument(
        "--check-weights",
        action=argparse.BooleanOptionalAction,
        help="verify the weights' checksum; default: yes",
    )


def run(args: argparse.Namespace) -> None:
    if not args.trace and args.trace_json is None:
        _call(args)
        return
    check_output(args.trace_json, args.program)
    with tilewright_runtime.trace() as trace:
        try:
            _call(args)
        finally:  # a failed call's trace shows how far it got
            if args.trace and trace.events:
                print(trace)
            if args.trace_json and trace.events:
                trace.save(args.trace_json)


def _call(args: argparse.Namespace) -> None:
    program = load_entry(args, args.check_weights)
    outputs = program.signature.outputs
    archive = args.output[0] if len(args.output) == 1 and is_archive(args.output[0]) else None
    if not archive and any(map(is_archive, args.output)):
        raise UsageError("an .npz file takes all the results, so it must be the only --output")
    if args.output and not archive and len(args.output) != len(outputs):
        raise UsageError(
            f"give --output once for each result: the program has {len(outputs)}, "
            f"and {len(args.output)} were named"
        )
    inputs = read_arrays(args.input, program.signature.input_names)
    times = []
    for _ in range(args.repeat):
        start = time.perf_counter()
        results = program.call_flat(inputs)
        times.append((time.perf_counter() - start) * 1e3)
    titles = [
        f"{x.name}: {describe_tensor(x.dtype, y.shape)}"
        for x, y in zip(outputs, results, strict=True)
    ]
    names, kinds = program.signature.output_names, trees.leaves(program.signature.result)
    results = [
        as_complex(x) if kind == trees.COMPLEX else x
        for x, kind in zip(results, kinds, strict=True)
    ]
    if archive:
        write_archive(archive, dict(zip(names, results, strict=True)))
    for position, (title, result) in enumerate(zip(titles, results, strict=True)):
        if archive:
            print(f"{title} -> {names[position]} in {archive}")
        elif args.output:
            write_array(args.output[position], result)
            print(f"{title} -> {args.output[position]}")
        else:
            print(f"{title}\n{np.array2string(result, threshold=64, edgeitems=2)}")
    if args.repeat > 1:
        median, best = statistics.median(times), min(times)
        print(f"{args.repeat} calls: median {median:.3f} ms, best {best:.3f} ms")
