"""Rounds vectors of f32 to bytes or to bf16, in fewer instructions than LLVM would take."""

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, attributes, emit, ir, ops, vector
from tilewright.mlir.scalars import integer
from tilewright.mlir.structured import number_of
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import VDPBF16PS, VPMADDWD
from tilewright.weights.integer_formats import ROUNDER

# The saturating packs from i32 to i16 and from i16 to u8, by the bits in a register.
PACKSSDW = {256: "llvm.x86.avx2.packssdw", 512: "llvm.x86.avx512.packssdw.512"}
PACKUSWB = {256: "llvm.x86.avx2.packuswb", 512: "llvm.x86.avx512.packuswb.512"}
CVTPS2DQ = {256: "llvm.x86.avx.cvt.ps2dq.256", 512: "llvm.x86.avx512.mask.cvtps2dq.512"}
CVTNE2PS2BF16 = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"

_TOP = 255
_EXPONENT_BITS, _FRACTION_BITS = 0x7F800000, 0x007FFFFF


def to_bytes(unrounded: ir.Value, is_unsigned: bool, unit: VectorUnit) -> ir.Value:
    """Rounds floats to the nearest integers, which must lie in a byte's range."""
    bits, count = 32 * unit.lanes, unrounded.type.shape[0]
    if not is_unsigned or count % unit.lanes or VPMADDWD.get(bits) not in unit.instructions:
        rounded = arith.addf(unrounded, vectors.constant(ROUNDER, unrounded))
        return arith.trunci(vectors.like(rounded, integer(8)), vectors.recast(rounded, integer(32)))
    whole = [_to_i32(x, bits) for x in vectors.split(_without_floor(unrounded), unit.lanes)]
    return vectors.joined([_packed(whole[at : at + 4], bits) for at in range(0, len(whole), 4)])


def to_bf16(value: ir.Value, unit: VectorUnit | None, may_flush: bool) -> ir.Value:
    """Rounds f32 to bf16. Unless `may_flush`, subnormals avoid the instruction that zeros them."""
    count = value.type.shape[0] if isinstance(value.type, ir.VectorType) else 1
    if not unit or VDPBF16PS not in unit.instructions or count % unit.lanes:
        return vectors.round_to_bf16(value)
    if may_flush:
        return _flushed_to_bf16(value, unit)
    # The halves leave the branch as integers, so that IREE need not carry bf16 through it.
    of = vectors.like(value, integer(16))
    halves = emit.choose(
        vectors.rarely(vectors.any_lane(_is_subnormal(value))),
        lambda: arith.bitcast(of, vectors.round_to_bf16(value)),
        lambda: arith.bitcast(of, _flushed_to_bf16(value, unit)),
        of,
    )
    return arith.bitcast(vectors.like(value, ir.BF16Type.get()), halves)


def to_pairs(values: ir.Value, unit: VectorUnit) -> ir.Value:
    """Rounds floats to bf16 and packs them in pairs, typed as f32, for a dot product of bf16."""
    if not isinstance(values.type.element_type, ir.BF16Type):
        wide, is_native = vectors.to_f32(values), VDPBF16PS in unit.instructions
        values = _flushed_to_bf16(wide, unit) if is_native else vectors.round_to_bf16(wide)
    return vectors.recast(values, ir.F32Type.get())


def _flushed_to_bf16(value: ir.Value, unit: VectorUnit) -> ir.Value:
    def convert(pair: list[ir.Value]) -> ir.Value:
        result = vectors.vector_of(2 * unit.lanes, ir.BF16Type.get())
        both = vectors.intrinsic(CVTNE2PS2BF16, pair[-1], pair[0], result=result)
        halves = vectors.recast(both, integer(16))
        return vector.shuffle(halves, halves, range(len(pair) * unit.lanes))

    registers = vectors.split(value, unit.lanes)
    halves = vectors.joined([convert(registers[at : at + 2]) for at in range(0, len(registers), 2)])
    return arith.bitcast(vectors.like(value, ir.BF16Type.get()), halves)


def _is_subnormal(values: ir.Value) -> ir.Value:
    """Tests exponent and fraction in two instructions. LLVM's own `is.fpclass` takes three."""
    bits = arith.bitcast(vectors.like(values, integer(32)), values)

    def field_is(predicate: arith.CmpIPredicate, field: int) -> ir.Value:
        masked = arith.andi(bits, vectors.constant(field, bits))
        return arith.cmpi(predicate, masked, vectors.constant(0, bits))

    has_no_exponent = field_is(arith.CmpIPredicate.eq, _EXPONENT_BITS)
    return arith.andi(has_no_exponent, field_is(arith.CmpIPredicate.ne, _FRACTION_BITS))


def _without_floor(value: ir.Value) -> ir.Value:
    """Rewrites `min(max(x, 0), 255)` as `min(x, 255)`, which saturates to the same byte.

    A NaN stays one, and so becomes the lowest integer.
    """
    below = _clamped(value, arith.CmpFPredicate.OLT, _TOP)
    source = below and _clamped(below, arith.CmpFPredicate.OGT, 0)
    if source is None:
        return value
    top = vectors.constant(_TOP, source)
    return arith.select(arith.cmpf(arith.CmpFPredicate.OLT, top, source), top, source)


def _clamped(value: ir.Value, keeps_if: arith.CmpFPredicate, bound: float) -> ir.Value | None:
    select = ops.producer(value, "arith.select")
    test = select and ops.producer(select.operands[0], "arith.cmpf")
    if not select or not test or attributes.get(test, "predicate") != keeps_if:
        return None
    are_bounds = _number(test.operands[1]) == _number(select.operands[2]) == bound
    return select.operands[1] if are_bounds and test.operands[0] == select.operands[1] else None


def _number(value: ir.Value) -> float | None:
    splat = ops.producer(value, "vector.broadcast")
    return number_of(splat.operands[0]) if splat else None


def _to_i32(register: ir.Value, bits: int) -> ir.Value:
    zeros = vectors.zeros(register.type.shape[0], integer(32))
    every = arith.constant(integer(16), -1)
    rounding = arith.constant(integer(32), vectors.CURRENT_ROUNDING)
    masking = [zeros, every, rounding] if bits == 512 else []
    return vectors.intrinsic(CVTPS2DQ[bits], register, *masking, result=zeros.type)


def _packed(registers: list[ir.Value], bits: int) -> ir.Value:
    """Packs up to four registers of i32 into one vector of saturated bytes.

    The instructions pack each lane of 128 bits by itself, so the words are then reordered.
    """

    def pack(names: dict[int, str], pair: list[ir.Value]) -> ir.Value:
        width = pair[0].type.element_type.width // 2
        result = vectors.vector_of(bits // width, integer(width))
        return vectors.intrinsic(names[bits], pair[0], pair[-1], result=result)

    halves = [pack(PACKSSDW, registers[at : at + 2]) for at in range(0, len(registers), 2)]
    words = vectors.recast(pack(PACKUSWB, halves), integer(32))
    order = [4 * part + at for at in range(len(registers)) for part in range(bits // 128)]
    return vectors.recast(vector.shuffle(words, words, order), integer(8))
