"""Building operations on tensors whose sizes may be dynamic."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from tilewright.mlir import arith, extents, ir, linalg, tensor
from tilewright.mlir.attributes import to_attribute
from tilewright.mlir.emit import Index, IndexLike


def static_shape(value: ir.Value) -> list[int | None]:
    """Returns the sizes in the value's type, with None for a dynamic one."""
    return [None if ir.ShapedType.is_dynamic_size(size) else size for size in value.type.shape]


def element_type(value: ir.Value) -> ir.Type:
    """Returns the element type of a tensor or a vector, or the type of a scalar."""
    return value.type.element_type if isinstance(value.type, ir.ShapedType) else value.type


def is_float8(element: ir.Type) -> bool:
    return isinstance(element, ir.FloatType) and element.width == 8


def byte_width(element: ir.Type) -> int:
    return max(1, element.width // 8)


def byte_length(value: ir.Value, dynamic: Sequence[ir.Value]) -> Index:
    """Returns a tensor's size in bytes, given the values of its dynamic sizes."""
    fixed = prod(each for each in static_shape(value) if each is not None)
    return prod(map(Index, dynamic), start=Index(fixed * byte_width(element_type(value))))


def size(value: ir.Value, axis: int) -> Index:
    """Returns the size of an axis. It avoids a use of `value`, which may yet be fused away."""
    static = static_shape(value)[axis]
    if static is None:
        return Index(extents.of_axis(value, axis).evaluate(extents.value_of).value)
    return Index(static)


def shape(value: ir.Value) -> list[Index]:
    return [size(value, axis) for axis in range(value.type.rank)]


def dynamic_sizes(sizes: Sequence[IndexLike]) -> list[ir.Value]:
    return [Index(each).value for each in sizes if Index(each).static is None]


def tensor_type(sizes: Sequence[IndexLike | None], element: ir.Type) -> ir.RankedTensorType:
    statics = [None if each is None else Index(each).static for each in sizes]
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([dynamic if each is None else each for each in statics], element)


def cast(value: ir.Value, sizes: Sequence[int | None]) -> ir.Value:
    """Casts a tensor to these static sizes, where None is a dynamic one."""
    result = tensor_type(sizes, element_type(value))
    return value if value.type == result else tensor.cast(result, value)


def static_product(sizes: Sequence[IndexLike | None]) -> int | None:
    statics = [None if each is None else Index(each).static for each in sizes]
    return None if None in statics else prod(each for each in statics if each is not None)


def empty(sizes: Sequence[Index], element: ir.Type) -> ir.Value:
    mixed = [each.value if each.static is None else each.static for each in sizes]
    return tensor.empty(mixed, element)


def zero(element: ir.Type) -> ir.Value:
    return arith.constant(element, 0.0 if isinstance(element, ir.FloatType) else 0)


def zeros(sizes: Sequence[Index], element: ir.Type) -> ir.Value:
    return linalg.fill(zero(element), outs=[empty(sizes, element)])


def window(
    offsets: Sequence[IndexLike], sizes: Sequence[IndexLike], steps: Sequence[IndexLike]
) -> list[list[ir.Value] | list[int]]:
    """Returns a slice builder's last arguments: dynamic, then static offsets, sizes, strides."""
    parts, dynamic = (offsets, sizes, steps), ir.ShapedType.get_dynamic_size()
    statics = [[Index(each).static for each in part] for part in parts]
    return [
        *map(dynamic_sizes, parts),
        *([dynamic if n is None else n for n in p] for p in statics),
    ]


def narrow(value: ir.Value, axis: int, start: IndexLike, length: IndexLike) -> ir.Value:
    sizes, offsets = shape(value), [Index(0)] * value.type.rank
    sizes[axis], offsets[axis] = Index(length), Index(start)
    result = tensor_type(sizes, element_type(value))
    return tensor.ExtractSliceOp(result, value, *window(offsets, sizes, [1] * len(sizes))).result


def pad(
    value: ir.Value, filling: ir.Value, offsets: Sequence[IndexLike], sizes: Sequence[Index]
) -> ir.Value:
    whole = linalg.fill(filling, outs=[empty(sizes, element_type(value))])
    part = window(offsets, shape(value), [1] * len(sizes))
    return tensor.InsertSliceOp(value, whole, *part).result


def transpose(value: ir.Value, order: Sequence[int]) -> ir.Value:
    """Transposes a tensor, so that axis `i` of the result is axis `order[i]` of `value`."""
    if list(order) == sorted(order):
        return value
    init = empty([size(value, axis) for axis in order], element_type(value))
    return linalg.transpose(value, outs=[init], permutation=list(order)).result[0]


def permute(value: ir.Value, order: Sequence[int]) -> ir.Value:
    """Like `transpose`, but a reshape if only axes of size 1 move."""
    moving = [axis for axis in order if value.type.shape[axis] != 1]
    if moving != sorted(moving):
        return transpose(value, order)
    return with_unit_axes(value, [value.type.shape[axis] == 1 for axis in order])


def merge_axes(value: ir.Value, counts: Sequence[int]) -> ir.Value:
    """Merges each run of `counts[i]` axes into one. A count of zero makes an axis of size 1."""
    value = _collapse(value, _runs([count for count in counts if count]))
    if all(counts):
        return value
    sizes = iter(shape(value))
    with_units = [next(sizes) if n else Index(1) for n in counts]
    return _expand(value, _runs_with_units(counts), with_units)


def split_axes(value: ir.Value, groups: Sequence[Sequence[Index]]) -> ir.Value:
    """Undoes `merge_axes`: axis `i` becomes axes of the sizes `groups[i]`."""
    counts = [len(group) for group in groups]
    value = _collapse(value, _runs_with_units(counts))
    sizes = [each for group in groups for each in group]
    return _expand(value, _runs([count for count in counts if count]), sizes)


def with_unit_axes(value: ir.Value, is_unit: Sequence[bool]) -> ir.Value:
    """Reshapes a tensor so that it has axes of size 1 exactly where `is_unit` is true."""
    own = [int(size != 1) for size in static_shape(value)]
    if own == [not each for each in is_unit]:
        return value
    squeezed = _collapse(value, _runs_with_units(own))
    return merge_axes(squeezed, [int(not each) for each in is_unit])


def _runs(counts: Sequence[int]) -> list[list[int]]:
    ends = accumulate(counts)
    return [list(range(end - count, end)) for count, end in zip(counts, ends, strict=True)]


def _runs_with_units(counts: Sequence[int]) -> list[list[int]]:
    """Returns a reassociation in which each axis of count 0 joins a neighbour's group."""
    starts = [axis for axis, count in enumerate(counts) if count]
    bounds = [0, *starts[1:], len(counts)]
    return [list(range(bounds[i], bounds[i + 1])) for i in range(len(starts))]


def _collapse(value: ir.Value, runs: list[list[int]]) -> ir.Value:
    if len(runs) == value.type.rank:
        return value
    statics = static_shape(value)
    merged = [static_product([statics[axis] for axis in run]) for run in runs]
    result = tensor_type(merged, element_type(value))
    return tensor.collapse_shape(result, value, to_attribute(runs))


def _expand(value: ir.Value, runs: list[list[int]], sizes: Sequence[Index]) -> ir.Value:
    if len(sizes) == value.type.rank:
        return value
    result = tensor_type(sizes, element_type(value))
    return tensor.expand_shape(
        result, value, to_attribute(runs), dynamic_sizes(sizes), result.shape
    )
