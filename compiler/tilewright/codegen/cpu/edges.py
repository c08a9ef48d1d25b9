"""Keeps the bounds checks of paddings and concatenations out of the loops that do most of the work.

Such a check is a `Limit`, `0 <= position < end`. That of a padding usually holds, since most
positions are inside. A `Point` is the emitter's state, which includes the limits known to hold.
"""

from collections.abc import Hashable, Iterable, Iterator
from functools import reduce

from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.points import Point
from tilewright.loops.accesses import lane_stride
from tilewright.loops.coordinates import Coordinate, Limit, RaggedAxis, ReducedAxis
from tilewright.loops.expressions import Choice, KeptRow, Node, Reduction, number_of, postorder
from tilewright.loops.nests import Bundle, Level
from tilewright.mlir import emit
from tilewright.mlir.emit import Condition, Index


def interior(point: Point, level: Level) -> tuple[Condition, list[Limit]]:
    """Finds the limits that usually hold in an innermost level, and tests them all at once.

    Returns the condition for a path without those checks, or False if there is none, and the
    limits that it proves. The test covers every lane, and every iteration of the reductions inside.
    Limits that differ only in a static offset, as those of a stencil do, share two comparisons.
    """
    if point.run is not None and point.run.is_masked:
        return False, []
    limits = [x for x in dict.fromkeys(_usual_limits(level.nodes, point)) if x not in point.assured]
    reaches: dict[Limit, list[int]] = {}
    for limit in list(limits):
        if (reach := _reach(limit.position, point)) is None:
            limits.remove(limit)
        else:
            reaches.setdefault(Limit(reach[0], limit.end), []).extend(reach[1])
    tests = []
    for limit, offsets in reaches.items():
        row, end = point.locate(None, limit.position), limit.end.evaluate(point.bindings.size)
        first = row.address(point.run.start) if point.run else row.base
        tests += [_is_below(first + each, end) for each in {min(offsets): 0, max(offsets): 0}]
    return reduce(emit.both, tests, True), limits


def _usual_limits(nodes: Iterable[Node], point: Point) -> Iterator[Limit]:
    """Yields the limits of the paddings in nodes not yet computed, along their in-bounds arms."""

    def children(node: Node) -> Iterable[Node]:
        is_usual = isinstance(node, Choice) and node.is_usual
        return *node.operands, *node.deferred[: 1 if is_usual else None]

    for node in postorder(nodes, point.held, children):
        if isinstance(node, Choice) and node.is_usual:
            yield from node.limits


def _reach(position: Coordinate, point: Point) -> tuple[Coordinate, tuple[int, int]] | None:
    """Splits a position into a part that is known here, and the least and most that is added to it.

    Returns None if those two offsets are not static, or if the position depends on data.
    """
    stride = lane_stride(position, point.lanes, point.sizes) if point.run else 0
    taps = {x: step for x, step in position.steps.items() if isinstance(x, ReducedAxis)}
    if position.variables or stride is None or any(isinstance(x, RaggedAxis) for x in taps):
        return None
    if any(axis.size.static is None or step.static is None for axis, step in taps.items()):
        return None
    spans = [step.factor * (axis.size.factor - 1) for axis, step in taps.items()]
    spans.append(stride * (point.run.width - 1) if point.run else 0)
    low, high = (position.number + sum(pick(0, each) for each in spans) for pick in (min, max))
    known = position.substituted(dict.fromkeys(list[Hashable](taps), 0)) - Coordinate.at(
        position.number
    )
    return known, (low, high)


def without_padding(point: Point, bundle: Bundle, level: Level) -> tuple[Point, Span]:
    """Leaves out the iterations of a reduction's loop whose terms are all padding.

    Returns the rest of the loop, and a point that knows the limits to hold there.
    """
    first, end, kept = Index(0), point.length(level.loop), []
    bound = {axis for loop in point.indices for axis in loop}
    common = set.intersection(*({*_skipping_limits(each)} for each in bundle.reductions))
    for limit in _skipping_limits(bundle.reductions[0]) if not level.vectors else []:
        position, step = limit.position, limit.position.step(level.loop[0]).static or 0
        is_known_outside = len(level.loop) == 1 and position.axes - {*level.loop} <= bound - {
            *level.loop
        }
        if (
            limit in common - point.assured
            and is_known_outside
            and step > 0
            and not position.variables
        ):
            base = point.locate(None, position.substituted({level.loop[0]: 0})).base
            first = first.max(emit.positive(Index(0) - base).ceildiv(step))
            end = end.min(
                emit.positive(limit.end.evaluate(point.bindings.size) - base).ceildiv(step)
            )
            kept.append(limit)
    return point.assuring(kept), Span(first, end.max(first) - first if kept else end)


def _skipping_limits(reduction: Reduction) -> list[Limit]:
    """Lists the limits outside of which a term changes no total. A stored row skips nothing."""
    terms = () if isinstance(reduction, KeptRow) else reduction.factors
    choices = (each for each in terms if isinstance(each, Choice))
    neutral = (x for x in choices if number_of(x.outside) == reduction.neutral)
    return [limit for each in neutral for limit in each.limits]


def _is_below(position: Index, end: Index) -> Condition:
    """Tests `0 <= position < end` in one comparison, since `Index` compares as unsigned."""
    return False if (position.static or 0) < 0 else position < end
