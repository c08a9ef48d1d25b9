"""Rewrites a 3x3 convolution in Winograd's form, where that takes less time.

    %y = linalg.generic ins(%windows : tensor<3x3x1x28x28x128xf32>, %w)

becomes

    %v = linalg.generic {tilewright.winograd} ins(%b, %b, %tiles : tensor<6x6x1x7x7x128xf32>)
    %m = linalg.generic ins(%v, %w.winograd : tensor<6x6x128x128xf32>)    // 36 contractions
    %t = linalg.generic {tilewright.winograd} ins(%a, %a, %m)
    %y = linalg.generic {tilewright.recomputes} ins(%t) { t if finite, else from %tiles directly }

A tile of 4x4 outputs then takes 36 multiplications for each pair of channels, and not 144. The
transforms mix a tile's elements, so they spread a NaN or an infinity, and can overflow where the
convolution does not. The last operation undoes both.

Only the last two axes of an image are transformed. The taps along the depth of a volume are summed
like channels, and groups are further contractions.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright import schemes
from tilewright.analysis.affinities import Affinities
from tilewright.analysis.cook_toom import TAPS, TILES, transforms
from tilewright.analysis.winograd import estimated_side
from tilewright.codegen.common.winograd_filters import is_recoverable, recover_taps, separate_taps
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, emit, extents, ir, ops, tags, tensor, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, Terms, as_copy, generic, splat_of
from tilewright.patterns.contraction import Contraction, build_contraction, contractions
from tilewright.patterns.primitive import loop_index
from tilewright.patterns.views import as_pad, build_window, is_window, view_of
from tilewright.schedule.schedules import PANEL
from tilewright.schedule.tuning_choices import CONVOLUTION, Choices
from tilewright.schedule.winograd_blocks import WinogradBlock
from tilewright.targets import Cpu, Targets
from tilewright.weights.constants import Constants

ALGORITHMS, TILE = (0, *TILES), "winograd_tile"
"""The tiles, where 0 is the direct convolution, and their field in a tuning log's schedule."""

# Transforming an element takes as long as about this many multiply-adds.
_TRANSFORM_COST = 12
# For each lane of a vector, a weight arrives from memory in the time of this many multiply-adds.
_WEIGHT_COST_PER_LANE = 1.75


def transform_convolutions(unit: Unit, options: Options) -> None:
    constants, tuning = Constants(unit), options.tuning
    names = [each.name for each in Targets.of(unit.op).cpus]
    if tuning and (scheme := _forbidding_scheme(unit)):
        tuning.warn_of_algorithms(names, f"under {scheme} every convolution is direct")
    for contraction, workload, tile in eligible_convolutions(unit, constants):
        if tuning and (recorded := _recorded_tile(tuning, names, workload)) is not None:
            tile = recorded
        if tile:
            with ops.before(contraction.op):
                ops.replace(contraction.op, [_transformed(contraction, tile, constants)])
    constants.drop_unused()


def _forbidding_scheme(unit: Unit) -> str | None:
    return next((each.name for each in schemes.recorded(unit.op) if not each.allows_winograd), None)


def _recorded_tile(tuning: Choices, targets: Sequence[str], workload: str) -> int | None:
    """Looks up a tuned tile. A file's CPUs share its weights, so the first record decides."""
    chosen = None
    for target in targets:
        if (fields := tuning.schedule(target, workload)) is None:
            continue
        tile = next((each for each in ALGORITHMS if fields == {TILE: each}), None)
        chosen = tile if chosen is None else chosen
        if tile is None or tile != chosen:
            why = "no algorithm is so named" if tile is None else "an earlier CPU has another"
            tuning.warn(f"ignoring the record for {workload} on {target}: {why}")
    return chosen


def eligible_convolutions(
    unit: Unit, constants: Constants
) -> Iterator[tuple[Contraction, str, int]]:
    """Finds the candidates, each with its name in a tuning log and its default algorithm."""
    if _forbidding_scheme(unit):
        return
    affinities = Affinities(unit.op)
    for contraction in contractions(unit.op):
        cpus = affinities.cpus(contraction.op)
        layout = _Layout.of(contraction) if cpus else None
        if layout and _is_eligible(contraction, layout, constants):
            sizes = [*tensors.static_shape(contraction.init.value), layout.depth]
            name = f"{CONVOLUTION}{'x'.join(str(size or 'D') for size in sizes)}"
            yield contraction, name, _best_tile(contraction, layout, cpus) or 0


@dataclass(frozen=True)
class _Layout:
    """The axes of windows: `[depth taps?, 3, 3, *outer, height, width, groups?, channels]`."""

    terms: Terms
    shape: list[int]
    deep: int
    """The number of axes of taps along a depth, 1 or 0."""
    outer: int
    grouped: int
    """The number of axes of groups, 1 or 0."""

    @staticmethod
    def of(op: Contraction) -> "_Layout | None":
        window = ops.producer(op.lhs.value)
        if not is_window(window) or not (copy := as_copy(window)):
            return None
        terms, shape = copy[1], op.lhs.value.type.shape
        taps = len(shape) - len(terms)
        for grouped in (0, 1) if taps == 2 else (0,) * (taps == 3):
            outer = len(terms) - 3 - grouped
            plain = [{taps + at: 1} for at in range(outer, len(terms))]
            plain[0][taps - 2] = plain[1][taps - 1] = 1
            if outer >= 0 and terms[outer:] == plain and shape[taps - 2 : taps] == [TAPS, TAPS]:
                return _Layout(terms, shape, taps - 2, outer, grouped)
        return None

    @property
    def depth(self) -> int:
        """The K of each contraction."""
        return math.prod([*self.shape[: self.deep], self.shape[-1]])

    @property
    def groups(self) -> int:
        return self.shape[-2] if self.grouped else 1


def _is_eligible(op: Contraction, layout: _Layout, constants: Constants) -> bool:
    if not op.is_supported or not constants.is_exclusive(op.rhs.value):
        return False
    shape, rank = layout.shape, len(layout.terms)
    pixels = [loop for loop in op.lhs.moving if loop in op.lhs.axes[-rank:-1]]
    units = [1] * (op.init.value.type.rank - rank)
    is_dense = op.init.value.type.shape[:-1] == [*units, *shape[-rank:-1]]
    is_dense &= op.init.moving[:-1] == pixels and op.init.axes[-1] not in op.lhs.axes
    are_whole = not any(each.value.type.shape[-1] % PANEL for each in (op.lhs, op.init))
    if not is_dense or not are_whole or not view_of(op.lhs.value).is_run(len(shape) - 1):
        return False
    is_f32 = isinstance(tensors.element_type(op.lhs.value), ir.F32Type)
    return is_f32 and is_recoverable(constants.values(op.rhs.value))


def _best_tile(op: Contraction, layout: _Layout, cpus: Sequence[Cpu]) -> int | None:
    shape = tensors.static_shape(op.init.value)[-len(layout.terms) :]
    features = op.init.value.type.shape[-1]
    typical = estimated_side(layout.shape[-1] * layout.groups)
    lengths = [side or typical for side in shape[layout.outer : layout.outer + 2]]
    images = math.prod(
        size or (typical if at else 1) for at, size in enumerate(shape[: layout.outer])
    )
    least_rows = _WEIGHT_COST_PER_LANE * cpus[0].vectors.lanes

    def cost(tile: int | None) -> float:
        """Estimates the time, in multiply-adds for each pair of channels."""
        rows = images * math.prod(math.ceil(length / (tile or 1)) for length in lengths)
        if tile is None:
            return TAPS**2 * max(rows, least_rows)
        points = (tile + TAPS - 1) ** 2
        # Transformed whole, a volume would take seven times its own memory.
        if layout.deep and not all(
            WinogradBlock.choose(points, layout.depth, features, x) for x in cpus
        ):
            return math.inf
        transforming = rows * _TRANSFORM_COST * (1 / layout.depth + 1 / features)
        return points * (max(rows, least_rows) + transforming)

    return min([None, *TILES], key=cost)


def _transformed(op: Contraction, tile: int, constants: Constants) -> ir.Value:
    layout, matrices, f32 = _Layout.of(op), transforms(tile), ir.F32Type.get()
    assert layout is not None
    # The result may have further axes of one element at the front.
    at, span, all_sizes = layout.outer, Index(tile + TAPS - 1), tensors.shape(op.init.value)
    units, sizes = all_sizes[: -len(layout.terms)], all_sizes[-len(layout.terms) :]
    outer, features = sizes[:at], sizes[at + 2 :]
    counts = [each.ceildiv(tile) for each in sizes[at : at + 2]]
    # The labels of the outer axes, of the taps along the depth, and of the groups.
    b, d, g = "BCD"[:at], "d" * layout.deep, "g" * layout.grouped
    taps, channels = (
        [Index(each) for each in part]
        for part in (layout.shape[: layout.deep], layout.shape[-1 - layout.grouped :])
    )

    image = _padded(op.lhs.value.owner.operands[0], at, [x * tile + TAPS - 1 for x in counts])
    terms = [dict(each) for each in layout.terms]
    for axis in (at, at + 1):
        terms[axis][len(taps) + 2 + axis] = tile
    windows = build_window(image, terms, [*taps, span, span, *outer, *counts, *channels])
    source = Operand(windows, tuple(f"{d}pq{b}yx{g}c"))
    inputs = _transform(
        tile,
        matrices.inputs,
        source,
        f"{b}yxij{d}{g}c",
        [*outer, *counts, span, span, *taps, *channels],
    )

    *deep, row, column = op.lhs.axes[: len(taps) + 2]
    order = (row, column, *op.init.axes[-len(features) :], *deep, op.lhs.axes[-1])
    filters = constants.arranged(op.rhs, order).astype(np.float32, copy=False)
    filters = np.kron(matrices.filters, matrices.filters) @ separate_taps(
        filters.reshape(TAPS**2, -1), tile
    )
    shape = [each.static or 0 for each in (span, span, *features, *taps, channels[-1])]
    weights = constants.load(
        f"{constants.name(op.rhs.value)}.winograd", filters.reshape(shape), f32
    )
    axes = tuple(f"{b}yxpq{g}f")
    sides = Operand(inputs, tuple(f"{b}yxpq{d}{g}c")), Operand(weights, tuple(f"pq{g}f{d}c"))
    sums = build_contraction(*sides, axes, f32)

    tiled = [*outer, counts[0], Index(tile), counts[1], Index(tile), *features]
    tiles = _transform(tile, matrices.outputs, Operand(sums, axes), f"{b}yixj{g}f", tiled)
    tiles = _recomputed(tile, layout, tiles, windows, weights)
    whole = tensors.merge_axes(tiles, [*[1] * at, 2, 2, *[1] * len(features)])
    window = tensors.window([0] * len(sizes), sizes, [1] * len(sizes))
    cropped = ir.RankedTensorType.get(op.init.value.type.shape[len(units) :], f32)
    result = tensor.ExtractSliceOp(cropped, whole, *window).result
    groups = [[*units, sizes[0]], *([each] for each in sizes[1:])]
    return tensors.split_axes(result, groups) if units else result


def _recomputed(
    tile: int, layout: _Layout, tiles: ir.Value, windows: ir.Value, weights: ir.Value
) -> ir.Value:
    """Replaces each element of the tiles that is not finite by the direct convolution's."""
    f32, axes, channels = ir.F32Type.get(), tuple(range(tiles.type.rank)), layout.shape[-1]

    def choose(value: ir.Value, _old: ir.Value) -> ir.Value:
        indices = list(map(loop_index, axes))
        outer, (y, i, x, j, *group, feature) = indices[: layout.outer], indices[layout.outer :]

        def add_channel(k: Index, totals: list[ir.Value]) -> list[ir.Value]:
            deep, channel = [(k // channels).value] * layout.deep, (k % channels).value

            def stored(p: int, q: int) -> ir.Value:
                points = Index(p).value, Index(q).value
                return tensor.extract(weights, [*points, *group, feature, *deep, channel])

            (total,) = totals
            for at, tap in enumerate(recover_taps(tile, stored)):
                row, column = Index(i, at // TAPS).value, Index(j, at % TAPS).value
                pixel = tensor.extract(windows, [*deep, row, column, *outer, y, x, *group, channel])
                total = arith.addf(total, arith.mulf(tap, pixel))
            return [total]

        def direct() -> ir.Value:
            return emit.accumulate(0, layout.depth, 1, [tensors.zero(f32)], add_channel)[0]

        return emit.choose((abs(Scalar(value)) < math.inf).value, lambda: value, direct, f32)

    blank = Operand(tensors.empty(tensors.shape(tiles), f32), axes)
    result = generic([Operand(tiles, axes)], blank, choose)
    attributes.put(result.owner, tags.RECOMPUTES, True)
    return result


def _padded(image: ir.Value, at: int, sides: list[Index]) -> ir.Value:
    """Pads the axis `at` and the next further at their far edges, for whole tiles."""
    sizes = tensors.shape(image)
    offsets, filling = [Index(0)] * len(sizes), tensors.zero(ir.F32Type.get())
    if pad := as_pad(image):
        offsets = [each.evaluate(extents.value_of) for each in extents.window(pad)[0]]
        image, filling = pad.operands[0], splat_of(pad.operands[1])
    return tensors.pad(image, filling, offsets, [*sizes[:at], *sides, *sizes[at + 2 :]])


def _transform(
    tile: int, matrix: np.ndarray, source: Operand, axes: str, sizes: list[Index]
) -> ir.Value:
    """Multiplies by the matrix twice: from the loop p to i, and from q to j."""
    values = ir.DenseElementsAttr.get(np.ascontiguousarray(matrix, np.float32))
    constant = arith.ConstantOp(values.type, values).result
    result = generic(
        [source, Operand(constant, ("i", "p")), Operand(constant, ("j", "q"))],
        Operand(tensors.zeros(sizes, ir.F32Type.get()), tuple(axes)),
        lambda x, a, b, total: arith.addf(total, arith.mulf(arith.mulf(a, b), x)),
    )
    attributes.put(result.owner, tags.WINOGRAD, tile)
    return result
