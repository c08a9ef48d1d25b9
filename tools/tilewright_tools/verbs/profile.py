import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from tilewright.insight.profile import Profile, Timed, profile
from tilewright.insight.task_profile import TaskProfile, profile_task
from tilewright_runtime import UsageError, embed, generate, transcribe
from tilewright_runtime.command.arrays import read_arrays
from tilewright_runtime.command.flags import add_timing_flags, load_entry, load_program
from tilewright_runtime.command.lines import read_lines
from tilewright_runtime.text import duration, figure, file_and_line, table

_TITLES = (">time", ">share", ">GFLOP/s", ">GB/s", ">of roof", "bound", ">to gain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_flags(parser)
    task = parser.add_argument_group(
        "a whole task, in place of one call"
    ).add_mutually_exclusive_group()
    task.add_argument("--prompt", metavar="TEXT", help="generate from this, without sampling")
    task.add_argument("--sound", type=Path, metavar="FILE", help="transcribe this recording")
    task.add_argument("--texts", type=Path, metavar="FILE", help="embed the lines of this file")


def run(args: argparse.Namespace) -> None:
    if any(each is not None for each in (args.prompt, args.sound, args.texts)):
        _run_task(args)
        return
    program = load_entry(args)
    found = profile(
        program, read_arrays(args.input, program.signature.input_names), args.seconds, args.threads
    )
    print(json.dumps(found.to_json(), indent=2) if args.json else "\n".join(_report(found)))


def _run_task(args: argparse.Namespace) -> None:
    if args.input or args.entry:
        raise UsageError("a task makes its own calls; leave out --input and --entry")
    program = load_program(args)
    texts = [text for _, text in read_lines(args.texts)] if args.texts else []

    def task() -> object:
        if args.prompt is not None:
            return list(generate(program, args.prompt, temperature=0))
        return list(transcribe(program, args.sound)) if args.sound else embed(program, texts)

    found = profile_task(program, task, args.seconds)
    print(json.dumps(asdict(found), indent=2) if args.json else "\n".join(_report_task(found)))


def _report_task(found: TaskProfile) -> Iterator[str]:
    for titles, parts in (
        ((">launches", "kernel"), found.kernels),
        ((">turns", "part of the task"), [*found.inside, *found.outside]),
    ):
        rows = [
            [duration(x.seconds), f"{x.seconds / found.seconds:.1%}", str(x.turns), x.name]
            for x in parts
        ]
        yield from (*table([">time", ">share", *titles], rows), "")
    outside = sum(each.seconds for each in found.outside)
    yield (
        f"the task takes {duration(found.seconds)}, of which {duration(outside)} "
        f"({outside / found.seconds:.0%}) is outside the kernels"
    )


def _report(found: Profile) -> Iterator[str]:
    """Yields the report, with the verdict last, where a long table leaves it on the screen."""
    rows = [[*_figures(x), x.name, x.module, file_and_line(x.source)] for x in found.dispatches]
    yield from table([*_TITLES, "dispatch", "module", "source"], rows)
    if len(kernels := found.kernels) < len(found.dispatches):
        yield ""
        rows = [[*_figures(x), str(x.launches), x.name] for x in kernels]
        yield from table([*_TITLES, ">launches", "kernel"], rows)
    inside = sum(each.seconds for each in found.dispatches)
    yield (
        f"\na call takes {duration(found.seconds)}; "
        f"its dispatches take {duration(inside)} ({inside / found.seconds:.0%}), "
        f"and the host, copies and transfers {duration(max(0, found.seconds - inside))}"
    )
    for device, roof in found.rooflines.items():
        rates = ", ".join(
            f"{figure(rate / 1e9)} from {size / 2**20:g}" for size, rate in roof.bandwidths
        )
        yield f"roofline of the {device}: {figure(roof.flops / 1e9)} GFLOP/s; GB/s: {rates} MiB"
    if worst := found.worst:
        origin = ", ".join(filter(None, [worst.module, worst.source]))
        yield f"most to gain: {_verdict(worst)}" + (f" ({origin})" if origin else "")
        if kernels[0].launches > 1:
            yield f"by kernel, over {kernels[0].launches} launches: {_verdict(kernels[0])}"


def _verdict(timed: Timed) -> str:
    gain, share = duration(timed.seconds_to_gain), _percent(timed.roofline_share)
    return f"{gain} in {timed.name}, at {share} of its roof"


def _figures(timed: Timed) -> Sequence[str]:
    rates = (
        None if x is None or not timed.seconds else x / timed.seconds / 1e9
        for x in (timed.operations, timed.bytes)
    )
    return [
        duration(timed.seconds),
        f"{timed.share:.1%}",
        *map(figure, rates),
        _percent(timed.roofline_share),
        timed.bound,
        duration(timed.seconds_to_gain),
    ]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
