"""Lets a dynamic size be 0 on a GPU. Vulkan binds no empty buffer, and CUDA launches no empty grid.

An argument or a result takes the memory that it would with sizes of at least 1, and a launch
without work gets the grid (0, 0, 0), which IREE skips.
"""

from collections.abc import Sequence

from tilewright.analysis.affinities import recorded_device
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import hal, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.targets import Targets
from tilewright_runtime.format.manifest import GPU


def allow_empty_tensors(unit: Unit, _options: Options) -> None:
    if not Targets.of(module := unit.op).gpu:
        return
    symbols, exports = ir.SymbolTable(module), set()
    for op in ops.walk(module, "hal.tensor.import", "flow.dispatch"):
        if recorded_device(op) != GPU:
            continue
        with ops.before(op):
            if op.name == "flow.dispatch":
                _widen_results(op)
                exports.update(ops.walk(ops.launched(op, symbols), "flow.executable.export"))
            elif op.opview.target_dims:
                _widen_argument(op)
    for export in exports:
        for end in ops.walk(export, "flow.return"):
            with ops.before(end):
                for at, count in enumerate(_all_or_nothing(list(map(Index, end.operands)))):
                    end.operands[at] = count.value


def at_least_one(sizes: Sequence[ir.Value]) -> list[ir.Value]:
    return [Index(each).max(1).value for each in sizes]


def _all_or_nothing(grid: Sequence[Index]) -> list[Index]:
    is_launched = grid[0].min(grid[1]).min(grid[2]).min(1)
    return [each * is_launched for each in grid]


def _widen_argument(op: ir.Operation) -> None:
    """Imports an argument's buffer instead of its view, which IREE checks against the sizes."""
    view, sizes = op.opview, at_least_one(op.opview.target_dims)
    buffer = hal.buffer_view_buffer(ir.Type.parse("!hal.buffer"), view.source)
    tensor = hal.tensor_import(
        op.result.type, buffer, op.result.type, sizes, affinity=view.affinity
    )
    ops.replace(op, [tensor])


def _widen_results(dispatch: ir.Operation) -> None:
    tied = ops.tied_operands(dispatch)
    position = len(dispatch.operands) - len(dispatch.opview.result_dims)
    for result, operand in zip(dispatch.results, tied, strict=True):
        for _ in range(tensors.static_shape(result).count(None)):
            if operand < 0:
                (dispatch.operands[position],) = at_least_one([dispatch.operands[position]])
            position += 1
