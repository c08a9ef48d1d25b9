"""AMD's instructions, as LLVM's intrinsics. An operand's fragment is a list of 32-bit words.

The operands are exchanged, which transposes the result: a lane then holds part of a row.

A tile of bytes has 32 steps of K. An instruction that takes 16 is issued once for each half of a
lane's words. The steps then come in another order, which is the same for both operands.
"""

from collections.abc import Sequence

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, vector
from tilewright.mlir.scalars import integer

Registers = Sequence[ir.Value]


def mfma(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    if isinstance(element, ir.IntegerType):
        a, b = (vector.extract(_joined(each, integer(64)), [], [0]) for each in (rhs, lhs))
        return _mfma("i32.16x16x32.i8", a, b, total)
    suffix = "f16" if isinstance(element, ir.F16Type) else "bf16.1k"
    return _mfma(f"f32.16x16x16{suffix}", _floats(rhs, element), _floats(lhs, element), total)


def mfma_cdna2(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    if not isinstance(element, ir.IntegerType):
        return mfma(lhs, rhs, total, element)
    for a, b in zip(rhs, lhs, strict=True):
        total = _mfma("i32.16x16x16i8", a, b, total)
    return total


def wmma(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    if not isinstance(element, ir.IntegerType):
        operands = _floats(rhs, element), _floats(lhs, element), total
        return _intrinsic(f"wmma.f32.16x16x16.{element}", total, *operands)
    signed, is_lhs_signed, saturates = (
        arith.constant(integer(1), each) for each in (True, not element.is_unsigned, False)
    )
    for half in (slice(len(lhs) // 2), slice(len(lhs) // 2, None)):
        a, b = (_joined(each[half], integer(32)) for each in (rhs, lhs))
        arguments = signed, a, is_lhs_signed, b, total, saturates
        total = _intrinsic("wmma.i32.16x16x16.iu8", total, *arguments)
    return total


def power_of_two(exponent: ir.Value) -> ir.Value:
    return _intrinsic("exp2", exponent, exponent)


def _mfma(shape: str, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    no_broadcasts = [arith.constant(integer(32), 0)] * 3
    return _intrinsic(f"mfma.{shape}", total, a, b, total, *no_broadcasts)


def _intrinsic(name: str, like: ir.Value, *operands: ir.Value) -> ir.Value:
    return vectors.intrinsic(f"llvm.amdgcn.{name}", *operands, result=like.type)


def _floats(words: Registers, element: ir.Type) -> ir.Value:
    """Joins words into an operand. The intrinsics take f16 as it is, but bf16 as integers."""
    return _joined(words, element if isinstance(element, ir.F16Type) else integer(16))


def _joined(words: Registers, element: ir.Type) -> ir.Value:
    together = vector.from_elements(vectors.vector_of(len(words), integer(32)), words)
    return vectors.recast(together, element)
