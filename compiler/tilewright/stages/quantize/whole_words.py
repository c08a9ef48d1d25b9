"""Lengthens a layer's runs along K with weights of zero, so that they fill whole words."""

import numpy as np

from tilewright.mlir import attributes, extents, ir, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Axes, Operand, as_copy
from tilewright.patterns.views import build_window, channels_of
from tilewright.stages.quantize.layers import Layer


def padded_input(layer: Layer, values: Operand, filling: ir.Value, per_word: int) -> Operand:
    """Builds the layer's padded input from `values`, which replace its source."""
    views, run, zero = layer.windows.views, layer.run, tensors.zero(filling.type)
    assert run is not None
    extra, sizes = -layer.size((run,)) % per_word, tensors.shape(values.value)
    if not views:
        sizes[values.axes.index(run)] += extra
        padded = extra and tensors.pad(values.value, zero, [0] * len(sizes), sizes)
        return Operand(padded or values.value, values.axes)
    *pads, window = views
    copy, axis, image = as_copy(window), layer.input.axes.index(run), values.value
    assert copy is not None
    offsets, sizes = [Index(0)] * len(sizes), tensors.shape(window.operands[0])
    for pad in pads:
        starts = (each.evaluate(extents.value_of) for each in extents.window(pad)[0])
        offsets = [a + b for a, b in zip(offsets, starts, strict=True)]
    along = next(at for at, terms in enumerate(copy[1]) if axis in terms)
    if extra and run in layer.depth:
        image = _with_channels(image, along, extra, zero)
    sizes[along] += extra
    if pads or (extra and run in layer.taps):
        image = tensors.pad(image, filling, offsets, sizes)
    shape = tensors.shape(window.result)
    shape[axis] += extra
    return Operand(build_window(image, copy[1], shape, channels_of(window)), layer.input.axes)


def padded_weight(layer: Layer, values: np.ndarray, per_word: int) -> tuple[np.ndarray, Axes]:
    """Pads `[group, feature, tap, channel]`, and returns it with an axis for each loop."""
    loops = (*layer.groups, *layer.features, *layer.summed)
    sizes = [layer.size((each,)) for each in loops]
    padding = [(0, -n % per_word * (x == layer.run)) for x, n in zip(loops, sizes, strict=True)]
    return np.pad(values.reshape(sizes), padding), loops


def _with_channels(image: ir.Value, axis: int, extra: int, zero: ir.Value) -> ir.Value:
    """Pads the channels in memory, since a window that saw the padding would cut its runs."""
    sizes = tensors.shape(image)
    sizes[axis] += extra
    padded = tensors.pad(image, zero, [0] * len(sizes), sizes)
    attributes.put(padded.owner, tags.STORED, "the channels are padded to whole words")
    return padded
