"""The scaling and shifting by constants that follows a contraction with a weight."""

from dataclasses import dataclass, replace

import numpy as np

from tilewright.analysis.origins import origin
from tilewright.mlir import arith, ir, ops, tensors
from tilewright.mlir.structured import Axes, Operand, Structured, as_elementwise, generic, number_of
from tilewright.patterns.contraction import Contraction
from tilewright.weights.constants import Constants


@dataclass(frozen=True)
class AffineTail:
    """`value = sums * scale + shift`. The arrays are f64, and broadcast over `features`."""

    value: ir.Value
    axes: Axes
    """The contraction's loop for each axis of the value."""
    features: Axes
    """The loops that both the weight and the result have."""
    scale: np.ndarray
    shift: np.ndarray


def affine_tail(contraction: Contraction, weight: Operand, constants: Constants) -> AffineTail:
    """Collects the scales and shifts after a contraction, up to a value with several users."""
    features = tuple(loop for loop in contraction.init.moving if loop in weight.axes)
    shape = [weight.static_size(loop) or 0 for loop in features]
    tail = AffineTail(
        contraction.op.result, contraction.init.axes, features, np.ones(shape), np.zeros(shape)
    )
    while len(users := ops.users(tail.value)) == 1:
        user = as_elementwise(users[0])
        longer = user and _extended(tail, user, constants)
        if not longer or not np.isfinite(longer.scale).all():
            break
        tail = longer
    return tail


def shifted(
    sums: Operand, shift: np.ndarray, tail: AffineTail, name: str, constants: Constants
) -> ir.Value:
    if not shift.any():
        return sums.value
    f32 = ir.F32Type.get()
    bias = Operand(constants.load(f"{name}.shift", shift, f32), tail.features)
    result = Operand(tensors.empty(tensors.shape(sums.value), f32), sums.axes)
    return generic([sums, bias], result, lambda total, term, _: arith.addf(total, term))


def _extended(tail: AffineTail, op: Structured, constants: Constants) -> AffineTail | None:
    step = op.only_op("arith.addf", "arith.subf", "arith.mulf", "arith.divf")
    reader = next((each for each in op.inputs if each.value == tail.value), None)
    if step is None or reader is None or reader.moving != op.init.moving:
        return None
    first, second = step.operands
    if op.source(second) == reader and step.name in ("arith.addf", "arith.mulf"):
        first, second = second, first
    loops = dict(zip(reader.axes, tail.axes, strict=True))
    loops = {own: loops[own] for own in reader.moving}
    term = _constant(op, second, loops, tail.features, constants)
    if op.source(first) != reader or term is None:
        return None
    tail = replace(tail, value=op.op.result, axes=tuple(map(loops.get, op.init.axes)))
    with np.errstate(all="ignore"):
        if step.name in ("arith.addf", "arith.subf"):
            return replace(tail, shift=tail.shift + (term if step.name == "arith.addf" else -term))
        factor = term if step.name == "arith.mulf" else 1 / term
        return replace(tail, scale=tail.scale * factor, shift=tail.shift * factor)


def _constant(
    op: Structured, scalar: ir.Value, loops: dict[int, int], features: Axes, constants: Constants
) -> np.ndarray | None:
    source = op.source(scalar)
    if source is None:
        number = number_of(scalar)
        return None if number is None else np.array(number)
    source = origin(source, op.init.axes, widening=True)
    source = Operand(source.value, tuple(map(loops.get, source.axes)))
    if source.value not in constants or not set(source.moving) <= set(features):
        return None
    return constants.arranged(source, features).astype(np.float64)
