"""Refuses work that is beyond a GPU's limits, where it would give a wrong answer and no error.

What is static is refused now. The rest is checked by the host, and first thing in a call if the
arguments' sizes decide it, so that the call stays one command buffer and writes nothing.
"""

from tilewright.devices.homes import Homes
from tilewright.mlir import attributes, cf, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.locations import located
from tilewright_runtime import CompileError

_LIMIT = "tilewright.limit"
_SIZE_ARITHMETIC = ("arith.", "affine.", "hal.buffer_view.dim", "util.assume.int")


def require(amount: Index, limit: int, message: str) -> None:
    holds = amount <= limit
    if holds is False:
        raise CompileError(located(message))
    if holds is not True:
        attributes.put(cf.AssertOp(holds, located(message)).operation, _LIMIT, True)


def check_types(module: ir.Operation, homes: Homes) -> None:
    """Some of Vulkan's devices have no f64."""
    gpu = homes.targets.gpu
    if gpu is None or "fp64" in gpu.features:
        return
    for op in ops.walk(module):
        is_wide = any(isinstance(tensors.element_type(x), ir.F64Type) for x in op.results)
        if is_wide and op.name != "arith.constant" and homes.processor(op) == gpu:
            message = (
                f"{gpu.name} has no f64, in which this is computed, as are log, pow and the "
                "trigonometric functions of any type; place that part on the CPU"
            )
            raise CompileError(located(message, op.location))


def hoist_checks(function: ir.Operation) -> None:
    """Once IREE has reduced the sizes to those of the arguments."""
    body, seen = ops.body(function), set()
    early: dict[ir.Operation, None] = {}

    def is_early(op: ir.Operation) -> bool:
        if op not in early and (op.name.startswith(_SIZE_ARITHMETIC) or _LIMIT in op.attributes):
            sources = filter(None, map(ops.producer, op.operands))
            if all(map(is_early, sources)):
                early[op] = None
        return op in early

    for op in [op for op in ops.operations(body) if _LIMIT in op.attributes]:
        if op.operands[0] in seen:
            op.erase()
        else:
            seen.add(op.operands[0])
            is_early(op)
    start = next(op for op in ops.operations(body) if op not in early)
    for op in early:
        op.move_before(start)
