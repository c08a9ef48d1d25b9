"""Shares out a long K among a GPU's workgroups where the result is too small to keep them busy.

    %y = linalg.generic ins(%a, %b : tensor<8x65536xf32>, tensor<32x65536xf32>)

becomes

    %partial = linalg.generic ins(%a', %b' : tensor<8x256x256xf32>, tensor<32x256x256xf32>)
    %y = linalg.generic ins(%partial : tensor<256x8x32xf32>) { addf }

The epilogue then joins the second kernel. No atomics are needed, so every run gives the same bits.
"""

import math
from typing import NamedTuple

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, generic
from tilewright.patterns.contraction import Contraction, build_contraction, contractions
from tilewright.schedule.matrix_heuristics import units_for
from tilewright.schedule.roles import THIN, Roles, assign_roles, extent
from tilewright.targets import Gpu
from tilewright.weights.constants import Constants
from tilewright.weights.quantization import quantization_of


class _Workgroups(NamedTuple):
    """The workgroups of a kernel at their smallest."""

    rows: int
    columns: int
    per_core: int
    """The number that run side by side at little cost to one another."""
    least_depth: int
    """The length of K for which one takes about as long as the second launch does."""


_ON_MATRIX_UNITS_OR_SLICED = _Workgroups(16, 32, 1, 1024)
# A tile in registers waits for memory once in 32 steps.
_IN_REGISTERS = _Workgroups(32, 32, 3, 256)
# Fewer would not pay for that launch.
_LEAST_PARTS = 4


def split_k(unit: Unit, _options: Options) -> None:
    affinities, constants = Affinities(unit.op), Constants(unit)
    for contraction in contractions(unit.op):
        gpu = affinities.processor(contraction.op)
        if not isinstance(gpu, Gpu) or not _is_plain(contraction, constants):
            continue
        roles = assign_roles(contraction)
        has_units = bool(units_for(gpu, contraction.lhs.value, contraction.rhs.value))
        if (parts := _count_parts(roles, gpu, has_units)) >= _LEAST_PARTS:
            with ops.before(contraction.op):
                ops.replace(contraction.op, [_in_parts(contraction, roles.k[0], parts)])


def _is_plain(op: Contraction, constants: Constants) -> bool:
    if tags.ATTENTION in op.op.attributes or op.is_convolution or not op.is_supported:
        return False
    operands = op.lhs.value, op.rhs.value
    # A weight is packed in its parts, so one that has another user would be stored twice.
    is_shared = any(each in constants and not constants.is_exclusive(each) for each in operands)
    return not is_shared and not any(quantization_of(each, constants) for each in operands)


def _count_parts(roles: Roles, gpu: Gpu, has_units: bool) -> int:
    """Chooses a divisor of the outermost loop of K, or 1 if a size is dynamic."""
    batch, rows, columns = (extent(roles.result, x) for x in (roles.batch, roles.m, roles.n))
    depth = extent(roles.lhs, roles.k)
    if not (batch and rows and columns and depth and roles.k):
        return 1
    kind = _ON_MATRIX_UNITS_OR_SLICED if has_units or min(rows, columns) <= THIN else _IN_REGISTERS
    workgroups = batch * math.ceil(rows / kind.rows) * math.ceil(columns / kind.columns)
    most = min(gpu.cores * kind.per_core // workgroups, depth // kind.least_depth)
    outermost = roles.k[0]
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
