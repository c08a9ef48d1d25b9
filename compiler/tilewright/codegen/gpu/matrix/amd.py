"""AMD's instructions, as LLVM's intrinsics. An operand's fragment is a list of 32-bit words.

The operands are exchanged, which transposes the result: a lane then holds part of a row.
"""

from collections.abc import Sequence

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, vector
from tilewright.mlir.scalars import integer

Registers = Sequence[ir.Value]


def mfma(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    suffix = "f16" if isinstance(element, ir.F16Type) else "bf16.1k"
    no_broadcasts = [arith.constant(integer(32), 0)] * 3
    operands = _halves(rhs, element), _halves(lhs, element), total, *no_broadcasts
    return vectors.intrinsic(f"llvm.amdgcn.mfma.f32.16x16x16{suffix}", *operands, result=total.type)


def wmma(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    operands = _halves(rhs, element), _halves(lhs, element), total
    name = f"llvm.amdgcn.wmma.f32.16x16x16.{element}"
    return vectors.intrinsic(name, *operands, result=total.type)


def power_of_two(exponent: ir.Value) -> ir.Value:
    return vectors.intrinsic("llvm.amdgcn.exp2", exponent)


def _halves(words: Registers, element: ir.Type) -> ir.Value:
    """The intrinsics take bf16 as integers."""
    together = vector.from_elements(vectors.vector_of(len(words), integer(32)), words)
    return vectors.recast(together, element if isinstance(element, ir.F16Type) else integer(16))
