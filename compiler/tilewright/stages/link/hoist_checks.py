"""Moves the checks of a GPU's limits to the start of a call, if the arguments' sizes decide them.

The call then stays one command buffer, and one that is refused has written nothing.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tags

_SIZE_ARITHMETIC = ("arith.", "affine.", "hal.buffer_view.dim", "util.assume.int")


def hoist_checks(unit: Unit, _options: Options) -> None:
    for entry in unit.entries.values():
        _hoist(ops.body(entry))


def _hoist(body: ir.Block) -> None:
    seen = set()
    early: dict[ir.Operation, None] = {}

    def is_early(op: ir.Operation) -> bool:
        if op not in early and (
            op.name.startswith(_SIZE_ARITHMETIC) or tags.LIMIT in op.attributes
        ):
            sources = filter(None, map(ops.producer, op.operands))
            if all(map(is_early, sources)):
                early[op] = None
        return op in early

    for op in [op for op in ops.operations(body) if tags.LIMIT in op.attributes]:
        if op.operands[0] in seen:
            op.erase()
        else:
            seen.add(op.operands[0])
            is_early(op)
    start = next(op for op in ops.operations(body) if op not in early)
    for op in early:
        op.move_before(start)
