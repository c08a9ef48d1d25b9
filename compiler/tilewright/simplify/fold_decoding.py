"""Moves the widening and the scaling of a stored weight to where its elements are read.

    %w = linalg.generic ins(%codes : tensor<8x4xf8E4M3FN>) { extf }
    %scaled = linalg.generic ins(%w, %scales : tensor<8xf32>) { mulf }
    %y = linalg.generic ins(%x, %scaled)

becomes

    %sums = linalg.generic ins(%x, %codes)
    %y = linalg.generic ins(%sums, %scales) { mulf }

A lookup converts the elements that it reads, and not the table.
"""

from tilewright.constants import Constants
from tilewright.mlir import arith, ir, ops, tensor, tensors
from tilewright.mlir.contraction import Contraction, build_contraction, contractions
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_elementwise,
    converted,
    generic,
    is_tensor,
)
from tilewright.options import Options
from tilewright.simplify.origins import origin
from tilewright.storage.uses import redirect
from tilewright.unit import Unit


def fold_decoding(unit: Unit, _options: Options) -> None:
    constants = Constants(unit)
    for op in ops.walk(unit.op, "tensor.expand_shape", "tensor.collapse_shape"):
        _reshape_first(op, constants)
    for op in ops.walk(unit.op, "tensor.extract"):
        table = ops.origin(op.operands[0], "flow.tensor.clone")
        if _decoding(table, constants):
            redirect(op, lambda indices, table=table: _element(table, indices, constants))
    for product in contractions(unit.op):
        if product.is_normal and not product.obstacle():
            _scale_afterwards(product, constants)
    ops.erase_unused(unit.op)


def _decoding(value: ir.Value, constants: Constants) -> Structured | None:
    """The operation that makes it, if it is a weight that is only converted, moved or scaled."""
    op = as_elementwise(ops.producer(value))
    if op is None or not (op.moved_input("arith.extf") is not None or op.only_op("arith.mulf")):
        return None
    sources = [each.value for each in op.inputs if is_tensor(each.value)]
    is_stored = all(each in constants or _decoding(each, constants) for each in sources)
    return op if sources and is_stored else None


def _reshape_first(reshape: ir.Operation, constants: Constants) -> None:
    op = _decoding(reshape.operands[0], constants)
    if op is None or not op.only_op("arith.extf") or op.inputs[0].axes != op.init.axes:
        return
    source, result = op.inputs[0].value, reshape.result
    with ops.before(reshape):
        copy = ops.clone(reshape, {op.op.result: source}).result
        copy.set_type(tensors.tensor_type(tensors.static_shape(result), source.type.element_type))
        ops.replace(reshape, [converted(copy, result.type.element_type)])


def _element(value: ir.Value, indices: list[ir.Value], constants: Constants) -> ir.Value:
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


def _scale_afterwards(product: Contraction, constants: Constants) -> None:
    """If the scale is the same for all the terms of a sum."""
    result = product.init
    for side, other in ((product.rhs, product.lhs), (product.lhs, product.rhs)):
        weight = origin(side, set(other.axes) & set(result.axes))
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
                with ops.before(product.op):
                    pair = (other, values) if side is product.rhs else (values, other)
                    sums = build_contraction(*pair, result.axes, step.result.type)
                    ops.replace(product.op, [scaled(Operand(sums, result.axes), scale)])
                return


def scaled(values: Operand, scale: Operand) -> ir.Value:
    """The scale may be a scalar."""
    blank = tensors.empty(tensors.shape(values.value), ir.F32Type.get())
    inputs = [values]
    if is_tensor(scale.value):
        inputs += [
            Operand(scale.value, tuple(x if x in scale.moving else None for x in scale.axes))
        ]
    return generic(
        inputs,
        Operand(blank, values.axes),
        lambda x, *rest: arith.mulf(x, rest[0] if len(rest) > 1 else scale.value),
    )
