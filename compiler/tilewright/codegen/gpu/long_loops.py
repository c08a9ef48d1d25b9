"""Refuses work on which an old lavapipe would leave a thread's loops, after 65,535 rounds."""

from functools import reduce

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.gpu_limits import require
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import as_structured
from tilewright.patterns.scatters import SCATTER
from tilewright.targets import Gpu
from tilewright_runtime.format.gpu_info import UNLIMITED

# The rounds that are set aside for the short loops of an epilogue, which count too.
_SPARE_ROUNDS = 256


def require_rounds(rounds: Index, gpu: Gpu) -> None:
    message = (
        f"a thread would loop more than {gpu.loop_rounds:,} times, and this version of lavapipe "
        "then stops with a wrong result; use Mesa 26 or later, or place that part on the CPU"
    )
    require(rounds, gpu.loop_rounds - _SPARE_ROUNDS, message)


def check_other_loops(function: ir.Operation, affinities: Affinities) -> None:
    """Adds the same check for the loops of the operations that are left to IREE."""
    for op in ops.statements(function):
        gpu = affinities.processor(op)
        if isinstance(gpu, Gpu) and gpu.loop_rounds != UNLIMITED:
            with ops.before(op):
                require_rounds(reduce(Index.__mul__, _serial_sizes(op), Index(1)), gpu)


def _serial_sizes(op: ir.Operation) -> list[Index]:
    if op.name == "iree_linalg_ext.scan":
        return tensors.shape(op.operands[0])[-1:]
    if op.name == SCATTER:
        return tensors.shape(op.operands[1])
    structured = as_structured(op)
    return [structured.holder(x).size(x) for x in structured.reduced] if structured else []
