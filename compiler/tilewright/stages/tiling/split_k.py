"""On a GPU, shares out a long K among workgroups where the result is too small to keep them busy.

    %y = linalg.generic ins(%a, %b : tensor<8x65536xf32>, tensor<32x65536xf32>)

becomes

    %partial = linalg.generic ins(%a', %b' : tensor<8x64x1024xf32>, tensor<32x64x1024xf32>)
    %y = linalg.generic ins(%partial : tensor<64x8x32xf32>) { addf }

The epilogue then joins the second kernel. No atomics are needed, so every run gives the same bits.
"""

import math

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.attention import ATTENTION
from tilewright.core.constants import Constants
from tilewright.core.options import Options
from tilewright.core.storage.quantization import quantization_of
from tilewright.core.unit import Unit
from tilewright.mlir import arith, ir, ops, tensors
from tilewright.mlir.contraction import Contraction, build_contraction, contractions
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, generic
from tilewright.schedule.roles import Roles, assign_roles, extent
from tilewright.targets import Gpu

# The rows and the columns of a workgroup's tile, at its smallest.
_TILE = 16, 32
# A workgroup takes about as long for so many steps as the second launch does.
_LEAST_DEPTH = 1024
# Fewer would not pay for that launch.
_LEAST_PARTS = 4


def split_k(unit: Unit, _options: Options) -> None:
    affinities, constants = Affinities(unit.op), Constants(unit)
    for contraction in contractions(unit.op):
        gpu = affinities.processor(contraction.op)
        if not isinstance(gpu, Gpu) or not _is_plain(contraction, constants):
            continue
        roles = assign_roles(contraction)
        if (parts := _count_parts(roles, gpu)) >= _LEAST_PARTS:
            with ops.before(contraction.op):
                ops.replace(contraction.op, [_in_parts(contraction, roles.k[0], parts)])


def _is_plain(op: Contraction, constants: Constants) -> bool:
    if ATTENTION in op.op.attributes or op.is_convolution or not op.is_normal or op.obstacle():
        return False
    return not any(quantization_of(each.value, constants) for each in (op.lhs, op.rhs))


def _count_parts(roles: Roles, gpu: Gpu) -> int:
    """A divisor of the outermost loop of K, or 1 if a size is dynamic."""
    batch, rows, columns = (extent(roles.result, x) for x in (roles.batch, roles.m, roles.n))
    depth = extent(roles.lhs, roles.k)
    if not (batch and rows and columns and depth and roles.k):
        return 1
    workgroups = batch * math.ceil(rows / _TILE[0]) * math.ceil(columns / _TILE[1])
    most, outermost = min(gpu.cores // workgroups, depth // _LEAST_DEPTH), roles.k[0]
    length = roles.lhs.static_size(outermost) or 1
    return next((parts for parts in range(most, 1, -1) if length % parts == 0), 1)


def _in_parts(op: Contraction, loop: int, parts: int) -> ir.Value:
    f32, part = ir.F32Type.get(), max(*op.lhs.loops, *op.rhs.loops) + 1

    def split(operand: Operand) -> Operand:
        at, groups = operand.axes.index(loop), [[x] for x in tensors.shape(operand.value)]
        groups[at] = [Index(parts), operand.size(loop) // parts]
        axes = (*operand.axes[:at], part, *operand.axes[at:])
        return Operand(tensors.split_axes(operand.value, groups), axes)

    axes = (part, *op.init.axes)
    partial = build_contraction(split(op.lhs), split(op.rhs), axes, f32)
    return generic([Operand(partial, axes)], op.init, arith.addf)
