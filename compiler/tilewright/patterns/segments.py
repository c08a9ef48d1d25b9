"""A reduction over segments of rows, whose bounds come from data, as an `EmbeddingBag`'s do.

    linalg.generic ins(%starts, %ends) {
      scf.for %r = 0 to %end - %start { %total + tensor.extract %rows[%start + %r, %column] }
    }

Each segment is reduced in order, by one thread.
"""

from collections.abc import Callable

from tilewright.mlir import ir, ops, scf, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, of_axis
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, generic
from tilewright.patterns.primitive import clamped, loop_index, read


def has_segments(op: ir.Operation) -> bool:
    inner = ops.operations(ops.body(op)) if op.name == "linalg.generic" else []
    return any(tags.SEGMENTS in each.attributes for each in inner)


def rows_of(loop: ir.Operation) -> Extent:
    """Counts the rows of all the segments together, given the loop over one segment."""
    (lookup,) = ops.walk(loop, "tensor.extract")
    return of_axis(lookup.operands[0], 0)


def build_segments(
    rows: ir.Value,
    starts: ir.Value,
    ends: ir.Value,
    first_total: ir.Value,
    combine: Callable[[ir.Value, ir.Value], ir.Value],
) -> ir.Value:
    """Reduces rows `starts[i]` up to `ends[i]` into row `i`. Bad bounds never read out of range."""
    height, width = tensors.shape(rows)

    def reduce(start: ir.Value, end: ir.Value, _old: ir.Value) -> ir.Value:
        length = (Scalar(end) - Scalar(start)).min(Scalar.of_index(height)).max(0).to_index()
        column = loop_index(1)
        loop = scf.ForOp(Index(0).value, length.value, Index(1).value, [first_total])
        loop.attributes[tags.SEGMENTS] = ir.UnitAttr.get()
        with ir.InsertionPoint(loop.body):
            row = clamped(Scalar(start) + Scalar.of_index(Index(loop.induction_variable)), height)
            scf.YieldOp([combine(loop.inner_iter_args[0], read(rows, [row, column]).value)])
        return loop.result

    blank = tensors.empty([tensors.size(starts, 0), width], first_total.type)
    return generic([Operand(starts, (0,)), Operand(ends, (0,))], Operand(blank, (0, 1)), reduce)
