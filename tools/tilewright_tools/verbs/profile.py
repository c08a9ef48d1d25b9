import argparse
import json
from collections.abc import Iterator, Sequence

import tilewright_runtime
from tilewright.insight.profile import Profile, Timed, profile
from tilewright_runtime.command.arrays import read_arrays
from tilewright_runtime.command.flags import add_timing_flags, existing_program
from tilewright_runtime.text import duration, figure, file_and_line, table

_TITLES = (">time", ">share", ">GFLOP/s", ">GB/s", ">of roof", "bound", ">to gain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_flags(parser)


def run(args: argparse.Namespace) -> None:
    program = tilewright_runtime.load(existing_program(args), args.threads, target=args.target)
    found = profile(
        program, read_arrays(args.input, program.signature.input_names), args.seconds, args.threads
    )
    print(json.dumps(found.to_json(), indent=2) if args.json else "\n".join(_report(found)))


def _report(found: Profile) -> Iterator[str]:
    """The verdict comes last, where a long table leaves it on the screen."""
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
        place = ", ".join(filter(None, [worst.module, worst.source]))
        yield f"most to gain: {_verdict(worst)}" + (f" ({place})" if place else "")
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
