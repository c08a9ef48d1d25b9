"""Moves transposes down the program, by a rule for each operation, until they cancel or fold.

    %t = linalg.transpose ins(%x : tensor<8x8x4xf32>) permutation = [2, 0, 1]
    %y = linalg.generic ins(%t) { relu }

becomes

    %r = linalg.generic ins(%x) { relu }
    %y = linalg.transpose ins(%r) permutation = [2, 0, 1]

So a tensor keeps the order in which a kernel wrote it, whatever order the model thinks in. On the
way, broadcasts and unit reshapes fold into the indexing maps of their users.
"""

from collections.abc import Callable, Sequence

from tilewright.analysis.origins import newest, origin
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, extents, ir, ops, tags, tensor, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.starts import reordered, restart
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_copy,
    as_structured,
    generic,
    is_blank,
    is_tensor,
    rebuild,
    splat_of,
)
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.views import as_pad, build_window, channels_of, is_window, viewed
from tilewright.weights.constants import Constants

Order = list[int]
"""A permutation: for each axis of a tensor, the corresponding axis of the tensor in memory."""


def propagate_layouts(unit: Unit, _options: Options) -> None:
    constants = Constants(unit)
    for op in [op for op in ops.walk(unit.op) if len(op.results) == 1 and is_tensor(op.result)]:
        with ops.before(op):
            result = None
            if is_window(op):
                result = _through_window(op)
            elif scatter := as_scatter(op):
                op.operands[0] = _in_one_step(scatter.updates)
            elif op.name == "tensor.insert_slice":
                result = _through_insert(op)
            elif rule := _VIEW_RULES.get(op.name):
                source, order = _stored(op.operands[0])
                result = None if source == op.operands[0] else rule(op, source, order)
            elif (structured := as_structured(op)) and _follows_its_inputs(structured):
                result = _through_generic(structured, constants)
            if result is not None:
                ops.replace(op, [result])
    constants.drop_unused()


def _stored(value: ir.Value) -> tuple[ir.Value, Order]:
    order = list(range(value.type.rank))
    while (copy := as_copy(op := ops.producer(value))) and viewed(op) and not is_window(op):
        source, terms = copy
        if source.type.rank != value.type.rank or any([*x.values()] != [1] for x in terms):
            break
        followed = [axis for (axis,) in terms]
        if source.type.shape != [value.type.shape[axis] for axis in followed]:
            break
        value, order = source, [followed.index(axis) for axis in order]
    return value, order


def _inverse(order: Sequence[int]) -> Order:
    return sorted(range(len(order)), key=order.__getitem__)


def _follows_its_inputs(op: Structured) -> bool:
    """Whether it takes its inputs' layout. Contractions choose their own, and copies are folded."""
    contraction = as_contraction(op.op)
    if contraction is not None:
        return contraction.is_depthwise
    return bool(op.inputs) and op.moved_input() is None and None not in op.init.axes


def _through_generic(op: Structured, constants: Constants) -> ir.Value | None:
    """Rebuilds an operation on untransposed inputs, with its result in the order of the newest
    input that has all its axes. Returns None if nothing would change."""
    inputs: list[Operand | ir.Value] = list(op.inputs)
    for position, operand in enumerate(op.inputs):
        others = [x for at, x in enumerate(inputs) if at != position and isinstance(x, Operand)]
        spare = {loop for each in [op.init, *others] for loop in each.axes}
        if not is_tensor(operand.value):
            inputs[position] = operand.value
        elif spare >= set(operand.moving) and (scalar := splat_of(operand.value)) is not None:
            inputs[position] = scalar
        else:
            inputs[position] = origin(operand, spare)
    whole = [
        each
        for each in inputs
        if isinstance(each, Operand) and each.value not in constants and each.covers(op.init)
    ]
    order = list(op.init.axes)
    if whole:
        leader = newest(whole, op.op.block).moving
        moving = iter(loop for loop in leader if loop in op.init.moving)
        order = [next(moving) if loop in op.init.moving else loop for loop in order]
        inputs = [_in_order(each, leader, constants) for each in inputs]
    if order == list(op.init.axes) and inputs == op.inputs:
        return None
    result = rebuild(op.op, inputs, restart(op.init, order))
    return tensors.permute(result, [order.index(loop) for loop in op.init.axes])


def _in_order(operand: Operand | ir.Value, loops: list[int], constants: Constants) -> Operand:
    """Transposes a weight at compile time, if that makes it contiguous along the innermost loop."""
    if not isinstance(operand, Operand) or operand.value not in constants:
        return operand
    can_transpose = set(loops[-1:]) <= set(operand.moving) <= set(loops)
    if loops[-1:] == operand.moving[-1:] or not can_transpose:
        return operand
    axes = tuple(loop for loop in loops if loop in operand.moving)
    name, element = constants.name(operand.value), tensors.element_type(operand.value)
    return Operand(constants.load(f"{name}.t", constants.arranged(operand, axes), element), axes)


def _in_one_step(value: ir.Value) -> ir.Value:
    """Folds the transposes and unit reshapes before a scatter's updates into one copy. The scatter
    keeps its own layout, and without the reshapes it can fuse with their producer."""
    axes = tuple(range(value.type.rank))
    source = origin(Operand(value, axes), axes)
    if source.value == value:
        return value
    result = tensors.empty(tensors.shape(value), tensors.element_type(value))
    return generic([source], Operand(result, axes), lambda x, _: x)


def _through_window(op: ir.Operation) -> ir.Value | None:
    (source, order), channels = _stored(op.operands[0]), channels_of(op)
    if channels is not None and any(n != 1 for n in source.type.shape[order[channels] + 1 :]):
        last = sorted(range(len(order)), key=lambda axis: axis == channels)
        source, order = _transposed_image(source, [order[axis] for axis in last]), _inverse(last)
    if source == op.operands[0]:
        return None
    _, terms = as_copy(op) or (None, [])
    taps = op.result.type.rank - len(order)
    axes = [*range(taps), *(taps + axis for axis in order)]
    terms = [{axes[k]: step for k, step in terms[at].items()} for at in _inverse(order)]
    sizes = [tensors.size(op.result, axis) for axis in _inverse(axes)]
    return tensors.transpose(build_window(source, terms, sizes), axes)


def _transposed_image(image: ir.Value, order: Order) -> ir.Value:
    """Builds a transposed copy of an image. Any padding is applied after the copy, not stored."""
    pad = as_pad(image)
    if pad is None:
        copy = tensors.transpose(image, order)
        attributes.put(
            copy.owner, tags.STORED, "a convolution needs the channels of its input side by side"
        )
        return copy
    part = _transposed_image(pad.operands[0], order)
    window = tensors.window(*_window(pad, pad.operands[0], order))
    return tensor.InsertSliceOp(part, reordered(pad.operands[1], order), *window).result


def _through_expand(op: ir.Operation, source: ir.Value, order: Order) -> ir.Value:
    runs, sizes = attributes.get(op, "reassociation"), tensors.shape(op.result)
    runs = [runs[axis] for axis in _inverse(order)]
    split = tensors.split_axes(source, [[sizes[axis] for axis in run] for run in runs])
    return tensors.permute(split, _inverse([axis for run in runs for axis in run]))


def _through_collapse(op: ir.Operation, source: ir.Value, order: Order) -> ir.Value | None:
    """Moves a transpose below a merge of axes, if those axes are neighbours in memory."""
    runs = [
        [order[axis] for axis in run if source.type.shape[order[axis]] != 1]
        for run in attributes.get(op, "reassociation")
    ]
    stored = sorted(range(len(runs)), key=runs.__getitem__)
    moving = [axis for at in stored for axis in runs[at]]
    if moving != sorted(moving):
        return None
    squeezed = tensors.with_unit_axes(source, [False] * len(moving))
    merged = tensors.merge_axes(squeezed, [len(runs[at]) for at in stored])
    return tensors.permute(merged, _inverse(stored))


def _through_cast(op: ir.Operation, source: ir.Value, order: Order) -> ir.Value:
    sizes = tensors.static_shape(op.result)
    return tensors.permute(tensors.cast(source, [sizes[at] for at in _inverse(order)]), order)


def _through_extract(op: ir.Operation, source: ir.Value, order: Order) -> ir.Value | None:
    if source.type.rank != op.result.type.rank:
        return None
    offsets, sizes, steps = _window(op, op.result, _inverse(order))
    of = tensors.tensor_type(sizes, tensors.element_type(source))
    part = tensor.ExtractSliceOp(of, source, *tensors.window(offsets, sizes, steps)).result
    return tensors.permute(part, order)


def _through_insert(op: ir.Operation) -> ir.Value | None:
    """Moves a transpose below a concatenation or a padding, which takes its first part's order."""
    part, whole = op.operands[0], op.operands[1]
    stored, order = _stored(part if is_blank(whole) else whole)
    if order == sorted(order) or part.type.rank != whole.type.rank:
        return None
    back = _inverse(order)
    window = tensors.window(*_window(op, part, back))
    source, own = _stored(part)
    part = tensors.permute(source, [own[axis] for axis in back])
    whole = reordered(whole, back) if is_blank(whole) else stored
    return tensors.transpose(tensor.InsertSliceOp(part, whole, *window).result, order)


def _window(op: ir.Operation, part: ir.Value, order: Order) -> list[list[Index]]:
    offsets, _, steps = (
        [each.evaluate(extents.value_of) for each in parts] for parts in extents.window(op)
    )
    return [[each[axis] for axis in order] for each in (offsets, tensors.shape(part), steps)]


_VIEW_RULES: dict[str, Callable[[ir.Operation, ir.Value, Order], ir.Value | None]] = {
    "tensor.cast": _through_cast,
    "tensor.collapse_shape": _through_collapse,
    "tensor.expand_shape": _through_expand,
    "tensor.extract_slice": _through_extract,
}
"""The rule for each view. It gets the operation, its untransposed operand and the permutation."""
