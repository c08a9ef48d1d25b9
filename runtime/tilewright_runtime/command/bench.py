import argparse
import json
from typing import Any

import numpy as np

import tilewright_runtime
from tilewright_runtime import Program
from tilewright_runtime.command.arrays import read_arrays
from tilewright_runtime.command.flags import add_timing_flags, load_entry
from tilewright_runtime.format.gpu_info import VULKAN
from tilewright_runtime.text import duration, figure
from tilewright_runtime.timing import time_calls, warm_up

add_arguments = add_timing_flags


def run(args: argparse.Namespace) -> None:
    program = load_entry(args)
    inputs = read_arrays(args.input, program.signature.input_names)
    warm_up(program, inputs, args.seconds)
    times = time_calls(program, inputs, args.seconds)
    best, low, median, high, worst = map(float, np.percentile(times, [0, 10, 50, 90, 100]))
    operations, moved = _work(program, inputs)
    gflops, gbytes = (None if each is None else each / median / 1e9 for each in (operations, moved))
    if args.json:
        seconds = {"median": median, "min": best, "p10": low, "p90": high, "max": worst}
        rates = {"gflop_per_second": gflops, "gb_per_second": gbytes}
        counts = {"calls": len(times), "operations": operations, "bytes": moved}
        figures = {"name": program.manifest.name, "seconds": seconds} | counts | rates
        print(json.dumps(figures, indent=2))
        return
    print(f"latency     median {duration(median)} over {len(times):,} calls")
    print(f"spread      {duration(low)} to {duration(high)} for 80% of them; best {duration(best)}")
    print(f"arithmetic  {figure(gflops)} GFLOP/s")
    print(f"memory      {figure(gbytes)} GB/s")
    if notice := program.manifest.costs_notice:
        print(f"notice      {notice}")


def _work(program: Program, inputs: list[Any]) -> list[int | None]:
    """Counts the operations and bytes that a call launches, by its trace or else by the plan."""
    manifest, amounts = program.manifest, program.amounts(inputs)
    with tilewright_runtime.trace() as trace:
        program.call_flat(inputs)
    launched = [each.dispatch for each in trace.events if each.dispatch is not None]
    if manifest.gpu and manifest.gpu.api != VULKAN:
        launched = manifest.memory.launches
    works = [manifest.dispatches[number].work for number in launched]
    columns = [amounts(x.operations) for x in works], [amounts(x.bytes) for x in works]
    return [None if None in each else sum(filter(None, each)) for each in columns]
