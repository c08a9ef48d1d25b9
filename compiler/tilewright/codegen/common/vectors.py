"""Operations on whole registers."""

from collections.abc import Callable, Sequence

from tilewright.mlir import arith, ir, tensors, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import convert_float

FENCE = "llvm.arithmetic.fence"

CURRENT_ROUNDING = 4
"""The last operand of an AVX-512 intrinsic that should round as other instructions do."""

_WOVEN = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])


def vector_of(width: int, element: ir.Type) -> ir.VectorType:
    return ir.VectorType.get([width], element)


def splat(scalar: ir.Value, width: int) -> ir.Value:
    return vector.broadcast(vector_of(width, scalar.type), scalar)


def spread(value: ir.Value, width: int) -> ir.Value:
    """Broadcasts a scalar, and leaves a vector as it is."""
    return value if isinstance(value.type, ir.VectorType) else splat(value, width)


def steps(width: int) -> ir.Value:
    """Returns the vector 0, 1, 2 and so on, in i32."""
    numbers = vector.step(vector_of(width, ir.IndexType.get()))
    return arith.index_castui(vector_of(width, integer(32)), numbers)


def as_words(value: ir.Value) -> ir.Value:
    """Converts indices or integers with a sign to i32."""
    element, words = tensors.element_type(value), like(value, integer(32))
    if isinstance(element, ir.IndexType):
        return arith.index_cast(words, value)
    if element.width == 32:
        return value
    return (arith.extsi if element.width < 32 else arith.trunci)(words, value)


def as_index(scalar: ir.Value) -> Index:
    return Index(scalar) if isinstance(scalar.type, ir.IndexType) else Scalar(scalar).to_index()


def scaled(words: ir.Value, factor: Index) -> ir.Value:
    if factor.static == 1:
        return words
    return arith.muli(words, splat(as_words(factor.value), words.type.shape[0]))


def as_stored(value: ir.Value) -> ir.Value:
    """Widens truth values to the bytes that they take in memory, and leaves other values."""
    is_truth = tensors.element_type(value) == integer(1)
    return arith.extui(like(value, integer(8)), value) if is_truth else value


def lanes_of(values: ir.Value) -> list[ir.Value]:
    return [vector.extract(values, [], [lane]) for lane in range(values.type.shape[0])]


def split(value: ir.Value, lanes: int) -> list[ir.Value]:
    """Cuts a vector into registers."""
    starts = range(0, value.type.shape[0], lanes)
    return [vector.shuffle(value, value, range(start, start + lanes)) for start in starts]


def joined(parts: list[ir.Value]) -> ir.Value:
    """Concatenates a power of two of vectors."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [vector.shuffle(a, b, range(2 * a.type.shape[0])) for a, b in pairs]
    return parts[0]


def like(value: ir.Value, element: ir.Type) -> ir.Type:
    """Returns the type of a scalar or a vector, with other elements."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType.get(value.type.shape, element) if is_vector else element


def constant(number: float, model: ir.Value) -> ir.Value:
    """Makes a constant of the same type as `model`, which may be a scalar or a vector."""
    scalar = Scalar.constant(number, tensors.element_type(model)).value
    return splat(scalar, model.type.shape[0]) if isinstance(model.type, ir.VectorType) else scalar


def recast(values: ir.Value, element: ir.Type) -> ir.Value:
    """Reinterprets a vector's bits as other elements. IREE would take `vector.bitcast` apart."""
    if values.type.element_type == element:
        return values
    bits = values.type.shape[0] * values.type.element_type.width
    result = vector_of(bits // element.width, element)
    return ir.Operation.create("llvm.bitcast", [result], [values]).result


def fold(
    values: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value], width: int = 0
) -> ir.Value:
    """Combines the halves of a vector until `width` lanes are left, or until a scalar is."""
    while (lanes := values.type.shape[0]) > max(width, 1):
        halves = (range(start, start + lanes // 2) for start in (0, lanes // 2))
        values = combine(*(vector.shuffle(values, values, each) for each in halves))
    return values if width else vector.extract(values, [], [0])


def any_lane(mask: ir.Value) -> ir.Value:
    return vector.reduction(integer(1), vector.CombiningKind.OR, mask)


def rarely(condition: ir.Value) -> ir.Value:
    """Tells LLVM that the condition seldom holds, so that the other path gets the registers."""
    operands = [condition, arith.constant(condition.type, 0)]
    return ir.Operation.create("llvm.intr.expect", [condition.type], operands).result


def divide(numbers: ir.Value, divisor: Index) -> ir.Value:
    """Divides integers under 2**31. No CPU divides vectors of them, but f64 holds them exactly."""
    f64, words = ir.F64Type.get(), like(numbers, integer(32))
    narrow = numbers if numbers.type == words else arith.index_cast(words, numbers)
    if divisor.static is not None:
        quotient = arith.divui(narrow, constant(max(divisor.static, 1), narrow))
    else:
        wide, size = arith.sitofp(like(narrow, f64), narrow), Scalar.of_index(divisor).to(f64)
        middle = arith.addf(wide, constant(0.5, wide))
        quotient = arith.fptosi(words, arith.mulf(middle, splat((1 / size).value, words.shape[0])))
    return quotient if numbers.type == words else arith.index_cast(numbers.type, quotient)


def to_f32(value: ir.Value) -> ir.Value:
    """Widens floats to f32. A float8 is shifted into an f16 first, which the CPU can widen."""
    element, f32 = tensors.element_type(value), ir.F32Type.get()
    if not tensors.is_float8(element):
        return convert_float(value, f32)
    bits = arith.extsi(like(value, integer(16)), arith.bitcast(like(value, integer(8)), value))
    if isinstance(element, ir.Float8E5M2Type):
        bits, scale = arith.shli(bits, constant(8, bits)), 1
    else:
        # The exponent has a bit less, and only a NaN has all other bits set, which carry into it.
        shifted = arith.shli(bits, constant(7, bits))
        size = arith.andi(shifted, constant(0x3F80, bits))
        is_nan = arith.andi(arith.addi(size, constant(0x80, bits)), constant(0x4000, bits))
        bits, scale = arith.ori(arith.andi(shifted, constant(0xBF80, bits)), is_nan), 256
    wide = convert_float(arith.bitcast(like(value, ir.F16Type.get()), bits), f32)
    return arith.mulf(wide, constant(scale, wide))


def widen_woven(values: ir.Value) -> list[ir.Value]:
    """Widens 16 bf16 to two vectors of f32 by one instruction each; keeping order would take two.

    The first has the elements 0 to 3 and 8 to 11, and the second the others.
    """
    halves, count = recast(values, integer(16)), values.type.shape[0]
    woven = ([x for k in order for x in (k, count + k)] for order in _WOVEN)
    return [recast(vector.shuffle(constant(0, halves), halves, x), ir.F32Type.get()) for x in woven]


def unweave(first: ir.Value, second: ir.Value) -> list[ir.Value]:
    """Puts the lanes of `widen_woven` in order."""
    return [vector.shuffle(first, second, order) for order in _WOVEN]


def round_to_bf16(value: ir.Value) -> ir.Value:
    """Rounds to bf16, with ties to even. IREE would drop a `truncf` that is widened again."""
    bits = arith.bitcast(like(value, integer(32)), value)
    is_odd = arith.andi(arith.shrui(bits, constant(16, bits)), constant(1, bits))
    rounded = arith.addi(arith.addi(bits, constant(0x7FFF, bits)), is_odd)
    is_nan = arith.cmpf(arith.CmpFPredicate.UNO, value, value)
    high = arith.shrui(
        arith.select(is_nan, constant(0x7FC00000, bits), rounded), constant(16, bits)
    )
    return arith.bitcast(
        like(value, ir.BF16Type.get()), arith.trunci(like(value, integer(16)), high)
    )


def fence(value: ir.Value) -> ir.Value:
    """Keeps LLVM from fusing the operation that makes a float with one that uses it."""
    return intrinsic(FENCE, value)


def intrinsic(name: str | None, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
    """Calls an LLVM intrinsic, whose result has the first operand's type by default."""
    return call_intrinsic(name, operands, [result or operands[0].type]).result


def call_intrinsic(
    name: str | None, operands: Sequence[ir.Value], results: Sequence[ir.Type]
) -> ir.Operation:
    settings = {
        "intrin": ir.StringAttr.get(name),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
    }
    return ir.Operation.create("llvm.call_intrinsic", results, operands, settings)


def zeros_like(value: ir.Value, element: ir.Type) -> ir.Value:
    is_vector = isinstance(value.type, ir.VectorType)
    return zeros(value.type.shape[0], element) if is_vector else tensors.zero(element)


def zeros(width: int, element: ir.Type) -> ir.Value:
    return splat(tensors.zero(element), width)


def first_lanes(count: Index, width: int) -> ir.Value:
    """Masks the first `count` lanes. Comparing in 32 bits takes one register and not two."""
    return arith.cmpi(arith.CmpIPredicate.slt, steps(width), splat(as_words(count.value), width))


def transpose(square: Sequence[ir.Value]) -> list[ir.Value]:
    """Transposes a square of f32 registers, by the shuffles that every target has."""
    rows, width = list(square), len(square)

    def exchange(distance: int, low: list[int], high: list[int]) -> None:
        for a in (i for i in range(width) if not i & distance):
            pair = rows[a], rows[a + distance]
            rows[a], rows[a + distance] = vector.shuffle(*pair, low), vector.shuffle(*pair, high)

    # Within each 128 bits: interleave elements, then pairs of them.
    quads = range(0, width, 4)
    for distance, picks in ((1, (0, width, 1, width + 1)), (2, (0, 1, width, width + 1))):
        low = [quad + pick for quad in quads for pick in picks]
        exchange(distance, low, [lane + 2 for lane in low])
    rows = [rows[quad + i] for quad in quads for i in (0, 2, 1, 3)]
    # Across registers: take the even groups of 128 bits, and the odd ones.
    even = [start + lane for start in range(0, 2 * width, 8) for lane in range(4)]
    for distance in (4, 8):
        if distance < width:
            exchange(distance, even, [lane + 4 for lane in even])
    return rows


def sum_each(registers: Sequence[ir.Value]) -> ir.Value:
    """Sums the lanes of each of a power of two of registers, at about one addition for each."""

    def add_pairs(a: ir.Value, b: ir.Value, count: int) -> ir.Value:
        even, odd = (vector.shuffle(a, b, range(first, count, 2)) for first in (0, 1))
        return arith.addf(even, odd)

    level, width = list(registers), registers[0].type.shape[0]
    while len(level) > 1:
        level = [add_pairs(a, b, 2 * width) for a, b in zip(level[::2], level[1::2], strict=True)]
    (total,) = level
    while width > len(registers):
        total, width = add_pairs(total, total, width), width // 2
    return total
