"""Recognizing and building contractions: sums of products of two tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.mlir import arith, attributes, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Axes, Operand, as_structured, convert_float, generic
from tilewright.patterns.views import reads_windows
from tilewright_runtime.dtypes import DTYPES

# The multiplication that goes with each addition.
_RINGS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
_CASTS = ("arith.extf", "arith.extsi", "arith.extui", "arith.sitofp", "arith.uitofp")


@dataclass(frozen=True)
class Contraction:
    op: ir.Operation
    lhs: Operand
    rhs: Operand
    init: Operand

    @property
    def starts_at_zero(self) -> bool:
        fill = ops.producer(self.init.value, "linalg.fill")
        constant = fill and ops.producer(fill.operands[0], "arith.constant")
        return constant is not None and constant.attributes["value"].value == 0

    @property
    def is_normal(self) -> bool:
        """Whether it is a `linalg.generic` that sums in f32 from zero, the normal form."""
        sums_in_f32 = isinstance(tensors.element_type(self.init.value), ir.F32Type)
        return self.op.name == "linalg.generic" and sums_in_f32 and self.starts_at_zero

    @property
    def is_supported(self) -> bool:
        """Whether it is in the normal form, and our kernels can sum it."""
        return self.is_normal and not self.obstacle()

    @property
    def is_quantized(self) -> bool:
        """Whether it sums products of bytes in i32, as `build_quantized` builds it."""
        return tags.INT8 in self.op.attributes

    @property
    def is_convolution(self) -> bool:
        return reads_windows(self.lhs.value)

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a convolution in which no two features read the same element."""
        return set(self.init.moving) <= set(self.lhs.axes) and self.is_convolution

    @property
    def is_in_loops(self) -> bool:
        """Whether it runs as a reduction in a fusion, and not on a register tile."""
        return tags.THIN in self.op.attributes or self.is_depthwise

    @property
    def is_in_doubles(self) -> bool:
        """Whether it is a plain product of f64, which no option rounds to a narrower type."""
        operands = self.lhs, self.rhs, self.init
        are_doubles = all(str(tensors.element_type(x.value)) == "f64" for x in operands)
        is_plain = self.op.name == "linalg.generic" and self.starts_at_zero
        return are_doubles and is_plain and not self._odd_dimension()

    def obstacle(self) -> str | None:
        """Says why our kernels cannot sum this contraction in f32, or returns None if they can."""
        for each in (self.lhs, self.rhs, self.init):
            if not is_summed_in_f32(each.value):
                element = tensors.element_type(each.value)
                return f"a contraction of {element}; our kernels take floats, and on a GPU no f64"
        return self._odd_dimension()

    def _odd_dimension(self) -> str | None:
        operands = (self.lhs, self.rhs, self.init)
        for loop in {loop for each in operands for loop in each.loops}:
            sizes = [each.static_size(loop) for each in operands if loop in each.axes]
            if len(sizes) == 1 and sizes != [1]:
                return "a contraction with a dimension that only one of its tensors has"
            if len(set(sizes)) > 1:
                return "a contraction with a dimension that is both static and dynamic"
        return None


def is_summed_in_f32(value: ir.Value) -> bool:
    element = tensors.element_type(value)
    return str(element) in DTYPES and isinstance(element, ir.FloatType) and element.width <= 32


def as_contraction(op: ir.Operation | None) -> Contraction | None:
    """Matches any linalg op whose body is `sum += widen(a) * widen(b)`."""
    if op is None or len(op.operands) != 3 or not op.name.startswith("linalg.") or not op.regions:
        return None
    if len((body := ops.body(op)).arguments) != 3:
        return None
    a, b, total = body.arguments
    add = ops.producer(ops.terminator(body).operands[0], *_RINGS)
    if add is None or total not in list(add.operands):
        return None
    term = add.operands[1 if add.operands[0] == total else 0]
    multiply = ops.producer(term, _RINGS[add.name])
    if multiply is None or {_before_cast(factor) for factor in multiply.operands} != {a, b}:
        return None
    if (structured := as_structured(op)) is None:
        return None
    lhs, rhs = structured.inputs
    if not all(isinstance(each.value.type, ir.RankedTensorType) for each in (lhs, rhs)):
        return None
    return Contraction(structured.op, lhs, rhs, structured.init)


def contractions(root: ir.Operation) -> Iterator[Contraction]:
    """Yields the contractions below `root`. The caller may replace each one as it comes."""
    for op in [op for op in ops.statements(root) if as_contraction(op)]:
        # An earlier replacement may have changed the operands.
        if contraction := as_contraction(op):
            yield contraction


def build_contraction(lhs: Operand, rhs: Operand, axes: Axes, element: ir.Type) -> ir.Value:
    """Builds the sum of products, from zero, over the loops that are not among `axes`."""
    sizes = _sizes((lhs, rhs), axes)

    def multiply_add(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        if isinstance(element, ir.IntegerType):
            return arith.addi(total, arith.muli(a, b))
        return arith.addf(total, arith.mulf(convert_float(a, element), convert_float(b, element)))

    return generic([lhs, rhs], Operand(tensors.zeros(sizes, element), axes), multiply_add)


def build_quantized(
    activations: Operand, weights: Operand, axes: Axes, is_unsigned: bool
) -> ir.Value:
    """Builds a contraction of bytes that sums in i32, for the CPU's kernel. The weights are signed.
    The innermost reduced loop must cover whole words of the activations."""
    i32, sides = integer(32), (activations, weights)

    def multiply_add(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return (Scalar(total) + Scalar(a, is_unsigned).to(i32) * Scalar(b).to(i32)).value

    sums = generic(sides, Operand(tensors.zeros(_sizes(sides, axes), i32), axes), multiply_add)
    attributes.put(sums.owner, tags.INT8, True)
    return sums


def _sizes(sides: Sequence[Operand], axes: Axes) -> list[Index]:
    holders = ([x for x in sides if loop is not None and loop in x.axes] for loop in axes)
    return [x[0].size(loop) if x else Index(1) for x, loop in zip(holders, axes, strict=True)]


def _before_cast(value: ir.Value) -> ir.Value:
    cast = ops.producer(value, *_CASTS)
    return value if cast is None else cast.operands[0]


def scaled_contraction(
    contraction: Contraction, position: int, values: Operand, scale: Operand
) -> None:
    """Replaces the operand at `position` by `values`, and multiplies the result by `scale`."""
    sides, axes, f32 = [contraction.lhs, contraction.rhs], contraction.init.axes, ir.F32Type.get()
    sides[position] = values
    moving = tuple(loop if loop in scale.moving else None for loop in scale.axes)
    with ops.before(contraction.op):
        sums = build_contraction(sides[0], sides[1], axes, f32)
        inputs = [Operand(sums, axes), Operand(scale.value, moving)]
        result = Operand(tensors.empty(tensors.shape(sums), f32), axes)
        ops.replace(contraction.op, [generic(inputs, result, lambda x, y, _: arith.mulf(x, y))])
