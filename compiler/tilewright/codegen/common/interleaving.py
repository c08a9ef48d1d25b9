"""Reads and writes one field of short records, such as the x of points, by vectors and shuffles."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Row, Run
from tilewright.mlir import ir, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE
from tilewright.patterns.views import Dimension


def load_interleaved(
    row: Row,
    run: Run,
    stride: int,
    field: int | None,
    loaded: dict[Hashable, ir.Value],
    key: Hashable,
) -> ir.Value:
    """Loads lanes that lie `stride` elements apart.

    `field` is their index within a record. If it is None, the last record may be incomplete, and
    nothing past the last lane is read. The fields of the same records have the same `key`, under
    which they share their loads and shuffles in `loaded`.
    """
    size, width = abs(stride), run.width
    if (key, size, 0) not in loaded:
        lowest = row.address(run.start, run.skip + (width - 1) * (stride < 0))
        wide = _elements(run, stride, field is not None)
        loaded[key, size, 0] = _dense(row, lowest - (field or 0)).load(wide)
    values, field, taken = loaded[key, size, 0], field or 0, 0
    while size > 1:
        step = 2 if size % 2 == 0 else size
        taken, size = taken * step + field % step, size // step
        if (key, size, taken) not in loaded:
            picks = range(field % step, width * size * step, step)
            loaded[key, size, taken] = vector.shuffle(values, values, picks)
        values, field = loaded[key, size, taken], field // step
    return vector.shuffle(values, values, range(width - 1, -1, -1)) if stride < 0 else values


def _elements(run: Run, stride: int, are_whole: bool) -> Run:
    """Covers the elements of a run's records, with a mask for those that may not exist."""
    size, width = abs(stride), run.width
    if run.guard is None and (stride > 0 or run.valid is None):
        count = (run.valid or Index(width)) * size - (0 if are_whole else size - 1)
        return Run(Index(0), width * size, None if count.static == width * size else count)
    mask, lanes = run.mask(), range(width)[:: stride // size]
    picks = [lane if are_whole or not field else width for lane in lanes for field in range(size)]
    return Run(Index(0), width * size, guard=vector.shuffle(mask, vectors.constant(0, mask), picks))


def store_interleaved(row: Row, run: Run, fields: Sequence[ir.Value]) -> None:
    """Stores whole records. `row` has the address of their first field."""
    size, values = len(fields), _interleaved(fields)
    valid = None if run.valid is None else run.valid * size
    _dense(row, row.address(run.start, run.skip)).store(
        Run(Index(0), run.width * size, valid), values
    )


def _interleaved(fields: Sequence[ir.Value]) -> ir.Value:
    size, width = len(fields), fields[0].type.shape[0]
    if size % 2 == 0:
        return vector.interleave(_interleaved(fields[::2]), _interleaved(fields[1::2]))
    joined = fields[0]
    for each in fields[1:]:
        joined = vector.shuffle(joined, each, range(joined.type.shape[0] + width))
    picks = [field * width + lane for lane in range(width) for field in range(size)]
    return joined if size == 1 else vector.shuffle(joined, joined, picks)


def _dense(row: Row, start: Index) -> Row:
    return replace(row, base=start, columns=Dimension(((ONE, ONE),)))
