"""Tensors that are another tensor's memory, read with other strides.

Transposes, broadcasts, reshapes, slices, padding and sliding windows are all views. A kernel never
executes one: it reads the base.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.mlir import attributes, extents, ir, linalg, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, ZERO, Extent, Sizes, product, shape_of, value_of
from tilewright.mlir.memo import query
from tilewright.mlir.structured import Terms, as_copy, is_splat, is_tensor, splat_of, windowed

RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast")


@dataclass(frozen=True)
class Dimension:
    """One index that runs over several axes in row-major order."""

    axes: tuple[tuple[Extent, Extent], ...]
    """Each axis's size and stride, outermost first."""
    is_tiled: bool = False
    """Whether the inner axis is a padded tile. Every block of indices then starts on a tile."""

    @staticmethod
    def over(axes: Iterable[tuple[Extent, Extent]]) -> Dimension:
        """Builds a dimension from (size, stride) pairs, merging those that one stride can cover."""
        merged: list[tuple[Extent, Extent]] = []
        for size, stride in axes:
            if merged and merged[-1][1] == size * stride:
                size *= merged.pop()[0]
            if size != ONE:
                merged.append((size, stride))
        return Dimension(tuple(merged) or ((ONE, ZERO),))

    @property
    def extent(self) -> Extent:
        return product(size for size, _ in self.axes)

    @property
    def stride(self) -> Extent | None:
        """The single stride that covers the dimension, or None if it needs several."""
        return self.axes[0][1] if len(self.axes) == 1 else None

    @property
    def is_constant(self) -> bool:
        """Whether every index addresses the same element, as in a broadcast."""
        return all(stride == ZERO for _, stride in self.axes)

    def is_contiguous(self, run: int) -> bool:
        """Whether `run` indices from a multiple of `run` are neighbours in memory."""
        size, stride = self.axes[-1]
        return stride == ONE and (len(self.axes) == 1 or size.factor % run == 0)


def offset(dimension: Dimension, index: Index, sizes: Sizes = value_of, skip: int = 0) -> Index:
    """Emits the offset of `index + skip`. With both a skip and tiles, `index` must start a tile."""
    if skip and (dimension.is_tiled or len(dimension.axes) == 1):
        return offset(dimension, index, sizes) + offset(dimension, Index(skip), sizes)
    index, result = index + skip, Index(0)
    for position, (size, stride) in reversed(list(enumerate(dimension.axes))):
        coordinate = index
        if position:
            divisor = size.evaluate(sizes)
            coordinate, index = index % divisor, index // divisor
        result += coordinate * stride.evaluate(sizes)
    return result


@dataclass(frozen=True)
class Strides:
    """A map from an element's indices to a number: the sum of `offsets` and a term per axis."""

    offsets: tuple[Extent, ...]
    axes: tuple[Dimension, ...]

    @staticmethod
    def dense(shape: Sequence[Extent]) -> Strides:
        return Strides.of(shape, [product(shape[axis + 1 :]) for axis in range(len(shape))])

    @staticmethod
    def of(shape: Sequence[Extent], strides: Sequence[Extent], *offsets: Extent) -> Strides:
        axes = (Dimension.over([each]) for each in zip(shape, strides, strict=True))
        return Strides(offsets, tuple(axes))

    def along(self, axes: Iterable[int]) -> Dimension:
        return Dimension.over(part for axis in axes for part in self.axes[axis].axes)


@dataclass(frozen=True)
class View:
    base: ir.Value
    chain: tuple[ir.Operation, ...]
    """The operations that lead from the base to the view, in program order."""
    address: Strides
    bounds: tuple[tuple[Strides, Extent], ...] = ()
    """The tests for padding: an element is real only if `0 <= coordinate < limit` for each pair."""
    padding: ir.Value | None = None
    """The scalar that fills the padding."""

    @property
    def operations(self) -> list[ir.Operation]:
        """The chain, and the operations that build the filled tensors of its padding."""
        found = list(self.chain)
        for op in self.chain:
            whole = op.operands[1] if op.name == "tensor.insert_slice" else None
            while whole is not None and is_tensor(whole):
                found.append(whole.owner.operation)
                whole = whole.owner.operands[0] if len(whole.owner.operands) > 1 else None
        return found

    @property
    def coordinates(self) -> list[Strides] | None:
        """The index along each axis of the base as strides over the view's axes, if possible."""
        shape, found = shape_of(self.base), []
        for axis in range(len(shape)):
            units = [ONE if each == axis else ZERO for each in range(len(shape))]
            strides: Strides | None = Strides.of(shape, units)
            for op in self.chain:
                transform = _TRANSFORMS.get(op.name, _copy)
                strides = strides and transform(op, strides, shape_of(op.result))
            if strides is None or self.bounds:
                return None
            found.append(strides)
        return found

    def is_run(self, axis: int) -> bool:
        """Whether a static axis is contiguous, and is either all padding or free of it."""
        return self.is_dense(axis) and all(each.axes[axis].is_constant for each, _ in self.bounds)

    def is_dense(self, axis: int) -> bool:
        """Whether a static axis is contiguous, apart from any padding."""
        dimension = self.address.axes[axis]
        return dimension.stride == ONE and dimension.extent.static is not None


def view_of(
    value: ir.Value, loose: Collection[int] | None = None, stored: Collection[ir.Value] = ()
) -> View:
    """Traces a tensor back through as many views as strides can express, stopping at `stored`.

    If `loose` is given, each axis outside it must have a single stride, so that it needs no
    division.
    """
    op, itself = ops.producer(value), View(value, (), Strides.dense(shape_of(value)))
    source = viewed(op)
    if op is None or source is None or value in stored:
        return itself
    for below in (view_of(source, None, stored), View(source, (), Strides.dense(shape_of(source)))):
        view = _apply(op, below)
        if view and (loose is None or _is_regular(view, loose)):
            return view
    return itself


def argument_of(tensor: ir.Value) -> ir.Value | None:
    """Returns the block argument that the tensor is, looking through `tie_shape`, or else None."""
    tie = ops.producer(tensor, "flow.tensor.tie_shape")
    return tensor if ops.producer(tensor) is None else tie and tie.operands[0]


@query
def viewed(op: ir.Operation | None) -> ir.Value | None:
    """Returns the tensor that `op` is a view of, or None. Padding is a view only under a window."""
    if op is None or tags.STORED in op.attributes:
        return None
    if op.name in RESHAPES or is_slice(op):
        return op.operands[0]
    if (copy := as_copy(op)) is None:
        return None
    source = copy[0]
    while is_window(op) and (pad := as_pad(source)) and _pads_alike(pad, copy[0]):
        source = pad.operands[0]
    return source


def view_again(
    view: ir.Operation, source: ir.Value, filling: Callable[[ir.Value], ir.Value] | None = None
) -> ir.Value:
    """Applies the same view to another tensor. `filling` converts the padding, or else it is 0."""
    element, mapping = tensors.element_type(source), {view.operands[0]: source}
    if view.name == "tensor.insert_slice" or view.regions:
        blank = tensors.empty(tensors.shape(view.result), element)
        if not view.regions:
            scalar = filling(splat_of(view.operands[1])) if filling else tensors.zero(element)
            blank = linalg.fill(scalar, outs=[blank])
        mapping[view.operands[1]] = blank
    copy = ops.clone(view, mapping)
    copy.result.set_type(tensors.tensor_type(tensors.static_shape(view.result), element))
    for argument in ops.body(copy).arguments if view.regions else []:
        argument.set_type(element)
    return copy.result


def before_reshapes(value: ir.Value) -> list[ir.Value]:
    """Lists the tensor and its sources through a series of reshapes, latest first."""
    reshape = ops.producer(value, "tensor.expand_shape", "tensor.collapse_shape")
    return [value, *before_reshapes(reshape.operands[0])] if reshape else [value]


def is_window(op: ir.Operation | None) -> bool:
    """Whether `op` unfolds an image into sliding windows, as `build_window` does."""
    return op is not None and tags.WINDOW in op.attributes


def reads_windows(value: ir.Value) -> bool:
    """Whether the tensor is an image unfolded into sliding windows, or a view of one."""
    op = ops.producer(value)
    while not is_window(op) and (source := viewed(op)):
        op = ops.producer(source)
    return is_window(op)


def build_window(
    image: ir.Value, terms: Terms, sizes: Sequence[Index], channels: int | None = None
) -> ir.Value:
    """Unfolds an image into sliding windows. The result has the taps, then the image's axes.

    `channels` names an axis of the image that the user needs to be innermost in memory.
    """
    loops = [ir.AffineDimExpr.get(axis) for axis in range(len(sizes))]
    read = [reduce(operator.add, (loops[k] * step for k, step in each.items())) for each in terms]
    result = tensors.empty(sizes, tensors.element_type(image))
    windows = windowed([(image, read), (result, loops)], len(loops), lambda x, _: x)
    attributes.put(windows.owner, tags.WINDOW, {"channels": channels})
    return windows


def channels_of(window: ir.Operation) -> int | None:
    return attributes.get(window, tags.WINDOW).get("channels")


def is_slice(op: ir.Operation) -> bool:
    """Whether it is a `tensor.extract_slice` that drops no axis."""
    return op.name == "tensor.extract_slice" and op.operands[0].type.rank == op.result.type.rank


def is_block(op: ir.Operation) -> bool:
    """Whether an `extract_slice` or an `insert_slice` keeps all axes, and skips no elements."""
    keeps_axes = op.operands[0].type.rank == op.result.type.rank
    return keeps_axes and all(step == ONE for step in extents.window(op)[2])


def as_pad(value: ir.Value) -> ir.Operation | None:
    op = ops.producer(value, "tensor.insert_slice")
    is_pad = op and tags.STORED not in op.attributes and is_splat(op.operands[1]) and is_block(op)
    return op if is_pad else None


def _pads_alike(pad: ir.Operation, outermost: ir.Value) -> bool:
    return splat_of(pad.operands[1]) == splat_of(outermost.owner.operands[1])


def _is_regular(view: View, loose: Collection[int]) -> bool:
    return all(each.stride or axis in loose for axis, each in enumerate(view.address.axes))


def _apply(op: ir.Operation, view: View) -> View | None:
    shape, transform = shape_of(op.result), _TRANSFORMS.get(op.name, _copy)
    if view.bounds and op.name != "tensor.cast":  # only a window's direct user can read padding
        return None
    if is_window(op):
        pads, value = [], op.operands[0]
        while value != viewed(op):
            pads.append(value.owner.operation)
            value = value.owner.operands[0]
        if not _is_regular(view, ()):
            return None
        for pad in reversed(pads):
            view = _pad(pad, view)
    address = transform(op, view.address, shape)
    if address is None:
        return None
    bounds = tuple((transform(op, each, shape) or each, limit) for each, limit in view.bounds)
    return View(view.base, (*view.chain, op), address, bounds, view.padding)


def _pad(op: ir.Operation, view: View) -> View:
    offsets, sizes, _ = extents.window(op)
    shape, bounds = shape_of(op.result), list(view.bounds)
    for axis, size in enumerate(sizes):
        if offsets[axis] != ZERO or size != shape[axis]:
            unit = [ONE if each == axis else ZERO for each in range(len(shape))]
            bounds.append((Strides((), tuple(map(_single, sizes, unit))), size))

    def shifted(inner: Strides) -> Strides:
        strides = [each.axes[0][1] for each in inner.axes]
        moved = (-offset * stride for offset, stride in zip(offsets, strides, strict=True))
        return Strides((*inner.offsets, *moved), tuple(map(_single, shape, strides)))

    return replace(
        view,
        chain=(*view.chain, op),
        address=shifted(view.address),
        bounds=tuple((shifted(each), limit) for each, limit in bounds),
        padding=splat_of(op.operands[1]),
    )


def _single(size: Extent, stride: Extent) -> Dimension:
    """Makes a dimension of one axis. Unlike `Dimension.over`, it keeps the stride at size 1."""
    return Dimension(((size, stride),))


def _copy(op: ir.Operation, source: Strides, shape: Sequence[Extent]) -> Strides | None:
    copy = as_copy(op)
    assert copy is not None
    axes = [Dimension.over([(size, ZERO)]) for size in shape]
    for dimension, followed in zip(source.axes, copy[1], strict=True):
        if (stride := dimension.stride) is None and list(followed.values()) != [1]:
            return None
        for at, step in followed.items():
            axes[at] = Dimension.over([(shape[at], stride * Extent(step))]) if stride else dimension
    return Strides(source.offsets, tuple(axes))


def _slice(op: ir.Operation, source: Strides, shape: Sequence[Extent]) -> Strides | None:
    starts, _, steps = extents.window(op)
    offsets, axes = list(source.offsets), []
    for dimension, start, size, step in zip(source.axes, starts, shape, steps, strict=True):
        if dimension.stride:
            offsets.append(start * dimension.stride)
            dimension = Dimension.over([(size, dimension.stride * step)])
        elif (start, size, step) != (ZERO, dimension.extent, ONE):
            return None
        axes.append(dimension)
    return Strides(tuple(offsets), tuple(axes))


def _collapse(op: ir.Operation, source: Strides, _shape: Sequence[Extent]) -> Strides:
    return Strides(source.offsets, tuple(map(source.along, attributes.get(op, "reassociation"))))


def _expand(op: ir.Operation, source: Strides, shape: Sequence[Extent]) -> Strides | None:
    runs = attributes.get(op, "reassociation")
    if runs is None:  # a cast
        runs = [[axis] for axis in range(len(shape))]
    axes = [Dimension.over([])] * len(shape)
    for dimension, run in zip(source.axes, runs, strict=True):
        moving = [axis for axis in run if shape[axis] != ONE]
        if dimension.stride:
            for at, axis in enumerate(moving):
                inner = product(shape[each] for each in moving[at + 1 :])
                axes[axis] = Dimension.over([(shape[axis], dimension.stride * inner)])
            continue
        parts = list(dimension.axes)
        for axis in reversed(moving[1:]):
            if (inner_part := _take_inner(parts, shape[axis])) is None:
                return None
            axes[axis] = inner_part
        if moving:
            axes[moving[0]] = Dimension.over(parts)
    return Strides(source.offsets, tuple(axes))


def _take_inner(parts: list[tuple[Extent, Extent]], size: Extent) -> Dimension | None:
    """Removes the innermost `size` indices from some axes, if that cuts none of them unevenly."""
    taken: list[tuple[Extent, Extent]] = []
    while parts and size != ONE:
        length, stride = parts.pop()
        if (rest := size.over(length)) is not None:
            taken, size = [(length, stride), *taken], rest
        elif (outer := length.over(size)) is not None:
            parts.append((outer, stride * size))
            taken, size = [(size, stride), *taken], ONE
        else:
            return None
    return Dimension.over(taken) if size == ONE else None


_TRANSFORMS: dict[str, Callable[[ir.Operation, Strides, Sequence[Extent]], Strides | None]] = {
    **dict.fromkeys(RESHAPES, _expand),
    "tensor.collapse_shape": _collapse,
    "tensor.extract_slice": _slice,
}
