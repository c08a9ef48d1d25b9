"""Measures each dispatch's time, and compares it with the least that the roofline allows."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from tilewright.analysis.costs.memory_report import plan_of
from tilewright.insight.roofline import Probes, Roofline
from tilewright.toolchain.resolve_targets import HOST
from tilewright_runtime import Program, UsageError, trace
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.gpu_info import TITLES, VULKAN
from tilewright_runtime.format.manifest import CPU, GPU, DispatchInfo
from tilewright_runtime.timing import time_calls, warm_up
from tilewright_runtime.tracing.events import Command, Event

_TARGETS = {CPU: HOST, GPU: VULKAN}
_LEAST_CALLS, _MOST_CALLS = 4, 500
# Traced and untraced calls alternate in turns of this many calls or seconds. A turn's first call is
# dropped, since it wakes other workers than the previous turn used.
_TURN_CALLS, _TURN_SECONDS = 3, 0.002


@dataclass(frozen=True)
class Timed:
    """The measurements of one dispatch, or of all the dispatches of one kernel."""

    number: int
    """The dispatch's index in the manifest. A kernel has that of its dispatch with most to gain."""
    name: str
    device: str
    module: str
    source: str | None
    launches: int
    products_per_lane: float
    seconds: float
    share: float
    """The share of the call's time that it takes."""
    operations: int | None
    bytes: int | None
    least_seconds: float | None
    """The least time that the roofline allows."""
    bound: str
    """The roof that sets `least_seconds`: `compute` or `memory`."""

    @property
    def roofline_share(self) -> float | None:
        is_known = self.least_seconds is not None and self.seconds
        return (self.least_seconds or 0) / self.seconds if is_known else None

    @property
    def seconds_to_gain(self) -> float:
        return max(0, self.seconds - (self.least_seconds or 0))


@dataclass(frozen=True)
class Profile:
    seconds: float
    """The time of a call that is not traced."""
    dispatches: list[Timed]
    """The dispatches, in the order in which they start."""
    rooflines: dict[str, Roofline]
    events: list[Event]
    """The trace of a typical call."""

    @property
    def kernels(self) -> list[Timed]:
        """The dispatches summed by kernel, starting with the kernel that has the most to gain."""
        groups = defaultdict[str, list[Timed]](list)
        for each in self.dispatches:
            groups[each.name].append(each)
        return sorted(map(_summed, groups.values()), key=lambda each: -each.seconds_to_gain)

    @property
    def worst(self) -> Timed | None:
        return max(self.dispatches, key=lambda each: each.seconds_to_gain, default=None)

    def to_json(self) -> dict[str, Any]:
        def described(timed: Timed) -> dict[str, Any]:
            derived = {x: getattr(timed, x) for x in ("roofline_share", "seconds_to_gain")}
            return asdict(timed) | derived

        return {
            "seconds": self.seconds,
            "rooflines": {device: asdict(roof) for device, roof in self.rooflines.items()},
            "most_to_gain": self.worst and described(self.worst),
            "dispatches": list(map(described, self.dispatches)),
            "kernels": list(map(described, self.kernels)),
        }


def profile(
    program: Program, tensors: Sequence[Any], seconds: float = 1, threads: int | None = None
) -> Profile:
    """Profiles calls for about `seconds`. `threads` must be what the program was loaded with."""
    manifest, amounts = program.manifest, program.amounts(tensors)
    numbers = list(dict.fromkeys(plan_of(manifest).launches))
    if manifest.gpu and manifest.gpu.api != VULKAN:
        raise UsageError(
            f"IREE's {TITLES[manifest.gpu.api]} driver does not time dispatches; "
            "use `tilewright bench`, or the vendor's profiler"
        )
    stored, largest = Counter[str](), Counter[str]()
    for each in (manifest.dispatches[number] for number in numbers):
        stored[each.device] += amounts(each.work.stored_bytes) or 0
        largest[each.device] = max(largest[each.device], amounts(each.work.bytes) or 0)

    def measure() -> dict[str, Roofline]:
        return {x: probe.measure(max(stored[x], largest[x])) for x, probe in probes.items()}

    warm_up(program, tensors, seconds)
    probes = {device: Probes(_TARGETS[device], threads) for device in stored}
    measure()
    whole, calls = _time(program, tensors, seconds)
    rooflines, shares = measure(), list(map(time_shares, calls))
    launches = Counter(event.dispatch for event in calls[0])

    def timed(number: int) -> Timed:
        info, own = manifest.dispatches[number], statistics.fmean(x[number] for x in shares)
        count = launches[number]
        work = _against_roof(info, count, amounts, rooflines[info.device], stored[info.device])
        lanes = info.work.products_per_lane
        what = number, info.name, info.device, info.module, info.source, count, lanes
        return Timed(*what, own, own / whole, *work)

    return Profile(whole, list(map(timed, numbers)), rooflines, calls[len(calls) // 2])


def _time(
    program: Program, tensors: Sequence[Any], seconds: float
) -> tuple[float, list[list[Event]]]:
    """Returns the time of an untraced call, and the events of traced calls.

    The two kinds alternate, since a machine's speed drifts. Only the faster half of each counts,
    since an interrupted call says little about the program.
    """
    times, calls, deadline = list[float](), list[list[Event]](), time.monotonic() + seconds
    while len(calls) < _LEAST_CALLS or (time.monotonic() < deadline and len(calls) < _MOST_CALLS):
        times += time_calls(program, tensors, _TURN_SECONDS, least=_TURN_CALLS)[1:]
        with trace() as recorded:
            for _ in range(_TURN_CALLS):
                program.call_flat(tensors)
        calls += [[x for x in recorded.events if x.call == n] for n in range(2, _TURN_CALLS + 1)]
    faster = sorted(times)[: (len(times) + 1) // 2]
    return statistics.fmean(faster), sorted(calls, key=_length)[: (len(calls) + 1) // 2]


def _length(call: Sequence[Event]) -> float:
    return call[-1].seconds or 0


def time_shares(call: Sequence[Event]) -> defaultdict[int | None, float]:
    """Divides a call's time among its dispatches. Overlapping launches share their time equally,
    and the wait at a barrier is charged to the next launch."""
    spans, waiting = [], None
    for before, event in pairwise(call):
        if event.command is Command.LAUNCH:
            spans.append((event.start if waiting is None else waiting, event.end, event.dispatch))
        is_wait = event.command is Command.BARRIER and before.command is Command.LAUNCH
        waiting = event.start if is_wait else None
    edges = sorted((x, at) for at, (start, end, _) in enumerate(spans) for x in (start, end))
    shares, running = defaultdict[int | None, float](float), set[int]()
    for (now, at), (then, _) in pairwise(edges):
        running ^= {at}
        for each in running:
            shares[spans[each][2]] += (then - now) / len(running)
    return shares


def _against_roof(
    info: DispatchInfo, launches: int, amounts: Amounts, roof: Roofline, all_stored: int
) -> tuple[int | None, int | None, float | None, str]:
    """Returns the launches' operations, bytes, least time and limiting roof.

    Weights are read at the bandwidth for a working set of all the call's weights, `all_stored`.
    Other operands are read at the bandwidth for their own size.
    """
    operations, moved, stored = map(
        amounts, (info.work.operations, info.work.bytes, info.work.stored_bytes)
    )
    if operations is None or moved is None or stored is None:
        return None, None, None, ""
    computing = operations / (roof.flops * info.work.products_per_lane)
    moving = stored / roof.bandwidth(all_stored) + (moved - stored) / roof.bandwidth(moved - stored)
    bound = "compute" if computing > moving else "memory"
    return operations * launches, moved * launches, max(computing, moving) * launches, bound


def _summed(group: list[Timed]) -> Timed:
    def total(field: str) -> Any:
        values = [getattr(each, field) for each in group]
        return None if None in values else sum(values)

    first = max(group, key=lambda each: each.seconds_to_gain)
    fields = ("launches", "seconds", "share", "operations", "bytes", "least_seconds")
    return replace(first, **{field: total(field) for field in fields})
