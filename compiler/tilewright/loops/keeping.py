"""Finds the tensors of a fusion whose rows are worth keeping in the scratch between passes.

A softmax sums its exponentials in one pass over a row, and scales them in the next. With the row
kept, each is computed once. This is Halide's `compute_at`, inside a single loop nest.
"""

import math
from collections.abc import Iterable, Sequence

from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import (
    Coordinate,
    ReducedAxis,
    Subscript,
    axes_of,
    estimate,
    extent_of,
)
from tilewright.loops.cost_model import arithmetic_cycles
from tilewright.loops.expressions import Node, postorder
from tilewright.loops.reading import Reader
from tilewright.mlir import ir, ops
from tilewright.targets.costs import ANY_CPU

# A row is kept only if an element takes this many instructions. Fewer cost no more than the store
# and the load would.
_WORTH_KEEPING = 6


def rows_to_keep(reader: Reader) -> dict[ir.Value, tuple[int, ...]]:
    """Maps each tensor that is worth keeping to the axes of its row.

    The reader must have read each of the fusion's results once. Only tensors with several users are
    considered, since those are the last values that the passes have in common.
    """
    found, loaded = dict[ir.Value, tuple[int, ...]](), set[Node]()
    for value, nodes in reader.reads().items():  # each after its operands
        row = _swept_axes(value, list(nodes), reader) if len(nodes) > 1 else ()
        if not row or len(ops.users(value)) < 2:
            continue
        subscript, node = next(iter(nodes.items()))
        if _instructions(node, [subscript[at] for at in row], loaded) >= _WORTH_KEEPING:
            found[value] = row
            loaded.update(nodes.values())
    return found


def _swept_axes(
    value: ir.Value, subscripts: Sequence[Subscript], reader: Reader
) -> tuple[int, ...]:
    """Returns the axes of the row that the subscripts sweep at least twice, once in a reduction.
    Returns none if the row is short, dynamic or indexed by data."""
    columns = list(zip(*subscripts, strict=True))
    reduced = [any(isinstance(x, ReducedAxis) for x in axes_of(each)) for each in columns]
    row = tuple(at for at, each in enumerate(columns) if reduced[at] or len(set(each)) > 1)
    if not any(reduced) or any(value.type.is_dynamic_dim(at) for at in row):
        return ()
    if any(each.variables for at in row for each in columns[at]):
        return ()
    length = math.prod(value.type.shape[at] for at in row)
    passes = (extent_of(axes_of(x[at] for at in row), reader.builder.sizes) for x in subscripts)
    return row if length > SHORT and 2 * length <= sum(map(estimate, passes)) else ()


def _instructions(node: Node, row: Iterable[Coordinate], loaded: set[Node]) -> float:
    """Counts the instructions that compute an element, without those that are constant in a row."""
    axes = axes_of(row)
    own = (each for each in postorder([node], loaded) if each.axes & axes)
    return sum(arithmetic_cycles(each, ANY_CPU) for each in own) / ANY_CPU.instruction
