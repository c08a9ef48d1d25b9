"""Refuses operations in a type that their device lacks."""

from tilewright.analysis.affinities import Affinities
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.locations import located
from tilewright_runtime import CompileError


def check_types(module: ir.Operation, affinities: Affinities) -> None:
    """Raises CompileError for f64 on a GPU without it, as some of Vulkan's devices are."""
    gpu = affinities.targets.gpu
    if gpu is None or "fp64" in gpu.features:
        return
    for op in ops.walk(module):
        is_wide = any(isinstance(tensors.element_type(x), ir.F64Type) for x in op.results)
        if is_wide and op.name != "arith.constant" and affinities.processor(op) == gpu:
            message = (
                f"{gpu.name} has no f64, in which this is computed, as are log, pow and the "
                "trigonometric functions of any type; place that part on the CPU"
            )
            raise CompileError(located(message, op.location))
