"""Moves the widening and the scaling of a stored weight to where its elements are read.

    %w = linalg.generic ins(%stored : tensor<8x4xf8E4M3FN>) { extf }
    %scaled = linalg.generic ins(%w, %scales : tensor<8xf32>) { mulf }
    %y = linalg.generic ins(%x, %scaled)

becomes

    %acc = linalg.generic ins(%x, %stored)
    %y = linalg.generic ins(%acc, %scales) { mulf }

A lookup converts the elements that it reads, and not the table.
"""

from functools import partial

from tilewright.analysis.origins import origin
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensor, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, Structured, as_elementwise, converted, is_tensor
from tilewright.patterns.contraction import Contraction, contractions, scaled_contraction
from tilewright.weights.constants import Constants
from tilewright.weights.uses import redirect


def fold_decoding(unit: Unit, _options: Options) -> None:
    constants = Constants(unit)
    for op in ops.walk(unit.op, "tensor.expand_shape", "tensor.collapse_shape"):
        _reshape_first(op, constants)
    for op in ops.walk(unit.op, "tensor.extract"):
        table = ops.origin(op.operands[0], "flow.tensor.clone")
        if _decoding(table, constants):
            redirect(op, partial(_element, table, constants=constants))
    for contraction in contractions(unit.op):
        if contraction.is_supported:
            _scale_afterwards(contraction, constants)
    ops.erase_unused(unit.op)


def _decoding(value: ir.Value, constants: Constants) -> Structured | None:
    """Matches the last operation of a weight that is only converted, moved or scaled."""
    op = as_elementwise(ops.producer(value))
    if op is None or not (op.moved_input("arith.extf") is not None or op.only_op("arith.mulf")):
        return None
    sources = [each.value for each in op.inputs if is_tensor(each.value)]
    is_stored = all(each in constants or _decoding(each, constants) for each in sources)
    return op if sources and is_stored else None


def _reshape_first(reshape: ir.Operation, constants: Constants) -> None:
    """Moves a reshape above the widening of a weight, which can then join its contraction."""
    op = _decoding(reshape.operands[0], constants)
    if op is None or not op.only_op("arith.extf") or op.inputs[0].axes != op.init.axes:
        return
    source, result = op.inputs[0].value, reshape.result
    with ops.before(reshape):
        copy = ops.clone(reshape, {op.op.result: source}).result
        copy.set_type(tensors.tensor_type(tensors.static_shape(result), source.type.element_type))
        ops.replace(reshape, [converted(copy, result.type.element_type)])


def _element(value: ir.Value, indices: list[ir.Value], constants: Constants) -> ir.Value:
    """Computes one element of a decoded weight from the stored ones."""
    op = _decoding(value, constants)
    if op is None:
        return tensor.extract(value, indices) if is_tensor(value) else value
    loops = dict(zip(op.init.axes, indices, strict=True)) | {None: Index(0).value}
    mapping = {
        argument: _element(each.value, [loops[loop] for loop in each.axes], constants)
        for argument, each in zip(op.body.arguments, op.inputs, strict=False)
    }
    for inner in ops.operations(op.body)[:-1]:
        ops.clone(inner, mapping)
    return mapping[op.yielded]


def _scale_afterwards(contraction: Contraction, constants: Constants) -> None:
    """Moves a weight's scale to the result, if it is the same for all the terms of a sum."""
    result, sides = contraction.init, (contraction.lhs, contraction.rhs)
    for position, side in enumerate(sides):
        weight = origin(side, set(sides[1 - position].axes) & set(result.axes))
        op = _decoding(weight.value, constants)
        step = op.only_op("arith.mulf") if op else None
        if op is None or step is None or step.result.type != ir.F32Type.get():
            continue
        factors = {
            argument: Operand(each.value, op.input_axes(at, weight.axes))
            for at, (argument, each) in enumerate(zip(op.body.arguments, op.inputs, strict=False))
        }
        for a, b in (step.operands, reversed(step.operands)):
            values, scale = factors.get(a), factors.get(b, Operand(b, ()))
            if values and values.covers(weight) and result.covers(scale):
                scaled_contraction(contraction, position, values, scale)
                return
