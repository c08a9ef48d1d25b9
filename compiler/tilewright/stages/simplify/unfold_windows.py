"""Writes each convolution or pooling as a plain reduction over a view of its windows.

    %y = linalg.generic {indexing_maps = [(n, c, 2 * x + t), (f, c, t), (n, f, x)]} ins(%a, %w)

becomes

    %windows = linalg.generic {tilewright.window} ins(%a)    // [t, n, c, x] = a[n, c, 2 * x + t]
    %z = linalg.generic {indexing_maps = [(t, n, c, x), (f, c, t), (n, x, f)]} ins(%windows, %w)
    %y = linalg.transpose ins(%z) permutation = [0, 2, 1]

The windows are never stored. A convolution with several features for each group writes them next
to each other, since that is where its kernel's vectors run.
"""

import math
from collections.abc import Sequence

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, extents, ir, linalg, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.starts import restart
from tilewright.mlir.structured import Operand, Terms, is_tensor, rebuild, splat_of, terms_of
from tilewright.patterns.views import as_pad, build_window
from tilewright.schedule.schedules import PANEL

# From this many channels on, reading each with a stride costs more than a transposed copy does.
_DEEP = 16
# The most taps and reduced elements of a convolution. The kernel's scratch must hold a table of the
# taps, and a block of the reduction that is made of whole taps and whole vectors.
_MAX_TAPS, _MAX_DEPTH = 4096, 8192


def unfold_windows(unit: Unit, _options: Options) -> None:
    for op in [op for op in ops.walk(unit.op) if _indexing(op)]:
        with ops.before(op):
            ops.replace(op, [_unfolded(op, _indexing(op))])
    ops.erase_unused(unit.op)


def _indexing(op: ir.Operation) -> list[Terms]:
    """Matches an f32 reduction that reads only its first operand through a sliding window. Returns
    the indexing of its three tensors, or an empty list."""
    maps = op.name.startswith("linalg.") and len(op.results) == 1 and linalg.get_indexing_maps(op)
    if not maps or len(maps) != 3 or len(maps[2].value.results) == maps[2].value.n_dims:
        return []
    if not all(is_tensor(x) and str(x.type.element_type) == "f32" for x in op.operands):
        return []
    image, taps, result = (terms_of(each.value) for each in maps)
    if image is None or taps is None or result is None or all(map(_is_plain, image)):
        return []
    if not all(map(_is_plain, [*taps, *result])) or not _fits(op.operands[1], taps, image, result):
        return []
    return [image, taps, result]


def _fits(filters: ir.Value, own: Terms, image: Terms, result: Terms) -> bool:
    if not any(each in result for each in own):  # pooling needs no table
        return True
    sizes = zip(tensors.static_shape(filters), own, strict=True)
    summed = [
        (size or _MAX_DEPTH + 1, terms in image) for size, terms in sizes if terms not in result
    ]
    depth = math.prod(size for size, _ in summed)
    taps = math.prod(size for size, is_channel in summed if not is_channel or size < _DEEP)
    channels = depth // max(taps, 1)
    return taps <= _MAX_TAPS and (channels if channels % PANEL == 0 else depth) <= _MAX_DEPTH


def _is_plain(terms: dict[int, int]) -> bool:
    return list(terms.values()) == [1]


def _unfolded(op: ir.Operation, indexing: Sequence[Terms]) -> ir.Value:
    filters, init = (
        Operand(value, tuple(loop for (loop,) in terms))
        for value, terms in zip(list(op.operands)[1:], indexing[1:], strict=True)
    )
    image = _windows(_padding_last(op.operands[0]), indexing[0], filters, init)
    features = [loop for loop in init.moving if loop not in image.axes]
    order = list(init.axes)
    if features:  # the batch and the positions come first, then the group, then the features
        order.sort(key=lambda loop: (loop in filters.axes) + (loop in features))
    start = restart(init, order)
    is_read = bool(ops.users(ops.body(op).arguments[1]))
    result = rebuild(op, [image, filters if is_read else None], start)
    return tensors.permute(result, [order.index(loop) for loop in init.axes])


def _windows(image: ir.Value, terms: Terms, filters: Operand, init: Operand) -> Operand:
    def size(loop: int) -> Index:
        return (init if loop in init.axes else filters).size(loop)

    taps = [loop for each in terms for loop in each if len(each) > 1 and loop not in init.axes]
    taps = [loop for loop in taps if size(loop).static != 1]
    image_loops = [next((x for x in each if x in init.axes), next(iter(each))) for each in terms]
    if not taps and all(each[loop] == 1 for each, loop in zip(terms, image_loops, strict=True)):
        sizes = [size(loop).static for loop in image_loops]
        return Operand(tensors.cast(image, sizes), tuple(image_loops))
    loops = [*taps, *image_loops]
    by_axis = [{loops.index(k): n for k, n in each.items() if k in loops} for each in terms]
    summed = [at for at, loop in enumerate(image_loops) if loop not in init.axes]
    channels = next((at for at in summed if image.type.shape[at] >= _DEEP), None)
    windows = build_window(image, by_axis, [size(loop) for loop in loops], channels)
    return Operand(windows, tuple(loops))


def _padding_last(value: ir.Value) -> ir.Value:
    """Moves a padding after a split of channels into groups, so that the window can absorb it."""
    split = ops.producer(value, "tensor.expand_shape")
    pad = split and as_pad(split.operands[0])
    if split is None or pad is None:
        return value
    inner, runs = pad.operands[0], attributes.get(split, "reassociation")
    outer, (starts, lengths, _) = tensors.shape(value), extents.window(pad)
    groups, offsets = [], []
    for axis, run in enumerate(runs):
        if len(run) > 1 and lengths[axis] != extents.of_axis(pad.result, axis):
            return value
        groups.append([outer[at] for at in run] if len(run) > 1 else [tensors.size(inner, axis)])
        offsets += [starts[axis].evaluate(extents.value_of)] * len(run)
    part = _padding_last(tensors.split_axes(inner, groups))
    return tensors.pad(part, splat_of(pad.operands[1]), offsets, outer)
