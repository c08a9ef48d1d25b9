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
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.cook_toom import TAPS, TILES, transforms
from tilewright.analysis.winograd import RECOMPUTES, WINOGRAD, guessed_side
from tilewright.codegen.common.winograd_filters import is_recoverable, recover_taps, separate_taps
from tilewright.core.constants import Constants
from tilewright.core.options import Options
from tilewright.core.tuning_choices import CONVOLUTION, Choices
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, emit, extents, ir, ops, tensor, tensors
from tilewright.mlir.contraction import Contraction, build_contraction, contractions
from tilewright.mlir.emit import Index
from tilewright.mlir.primitive import loop_index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, as_copy, generic, splat_of
from tilewright.mlir.views import as_pad, build_window, is_window, view_of
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Cpu, Targets

ALGORITHMS, TILE = (0, *TILES), "winograd_tile"
"""The tiles, where 0 is the direct convolution, and their field in a tuning log's schedule."""

_PLAIN_3X3 = [{2: 1}, {0: 1, 3: 1}, {1: 1, 4: 1}, {5: 1}]
# Transforming an element takes as long as about this many multiply-adds.
_TRANSFORM_COST = 12
# For each lane of a vector, a weight arrives from memory in the time of this many multiply-adds.
_WEIGHT_COST_PER_LANE = 1.75


def transform_convolutions(unit: Unit, options: Options) -> None:
    constants, tuning = Constants(unit), options.tuning
    names = [each.name for each in Targets.of(unit.op).cpus]
    if tuning and not _may_transform(options):
        tuning.warn_of_algorithms(names, "under bf16 or weights every convolution is direct")
    for contraction, workload, tile in eligible_convolutions(unit, options, constants):
        if tuning and (recorded := _recorded_tile(tuning, names, workload)) is not None:
            tile = recorded
        if tile:
            with ops.before(contraction.op):
                ops.replace(contraction.op, [_transformed(contraction, tile, constants)])
    constants.drop_unused()


def _may_transform(options: Options) -> bool:
    return options.precision != "bf16" and not options.weights


def _recorded_tile(tuning: Choices, targets: Sequence[str], workload: str) -> int | None:
    """All the CPUs of a file share its weights, so the first that has a record decides."""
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
    unit: Unit, options: Options, constants: Constants
) -> Iterator[tuple[Contraction, str, int]]:
    """Each with its name in a tuning log, and its default among `ALGORITHMS`."""
    if not _may_transform(options):
        return
    affinities = Affinities(unit.op)
    for contraction in contractions(unit.op):
        cpu = affinities.processor(contraction.op)
        if isinstance(cpu, Cpu) and _is_eligible(contraction, constants):
            sizes = [
                *tensors.static_shape(contraction.init.value),
                contraction.lhs.value.type.shape[-1],
            ]
            name = f"{CONVOLUTION}{'x'.join(str(size or 'D') for size in sizes)}"
            yield contraction, name, _best_tile(contraction, cpu) or 0


def _is_eligible(op: Contraction, constants: Constants) -> bool:
    window = ops.producer(op.lhs.value)
    copy = as_copy(window) if is_window(window) else None
    if copy is None or copy[1] != _PLAIN_3X3 or op.lhs.value.type.shape[:2] != [TAPS, TAPS]:
        return False
    if not op.is_normal or op.obstacle() or not constants.is_exclusive(op.rhs.value):
        return False
    pixels = [loop for loop in op.lhs.moving if loop in op.lhs.axes[2:-1]]
    is_dense = op.init.value.type.shape[:-1] == op.lhs.value.type.shape[2:-1]
    is_dense &= op.init.moving[:-1] == pixels and op.init.axes[-1] not in op.lhs.axes
    widths = [each.value.type.shape[-1] for each in (op.lhs, op.init)]
    if (
        not is_dense
        or any(width % PANEL for width in widths)
        or not view_of(op.lhs.value).is_run(5)
    ):
        return False
    is_f32 = isinstance(tensors.element_type(op.lhs.value), ir.F32Type)
    return is_f32 and is_recoverable(constants.values(op.rhs.value))


def _best_tile(op: Contraction, cpu: Cpu) -> int | None:
    batch, *sides, features = tensors.static_shape(op.init.value)
    channels = op.lhs.value.type.shape[-1]
    lengths = [side or guessed_side(channels) for side in sides]
    least_rows = _WEIGHT_COST_PER_LANE * cpu.vectors.lanes

    def cost(tile: int | None) -> float:
        """In multiply-adds for each pair of channels."""
        rows = (batch or 1) * math.prod(math.ceil(length / (tile or 1)) for length in lengths)
        if tile is None:
            return TAPS**2 * max(rows, least_rows)
        transforming = rows * _TRANSFORM_COST * (1 / channels + 1 / (features or 1))
        return (tile + TAPS - 1) ** 2 * (max(rows, least_rows) + transforming)

    return min([None, *TILES], key=cost)


def _transformed(op: Contraction, tile: int, constants: Constants) -> ir.Value:
    matrices, span, f32 = transforms(tile), Index(tile + TAPS - 1), ir.F32Type.get()
    batch, height, width, features = tensors.shape(op.init.value)
    down, across, channels = (
        height.ceildiv(tile),
        width.ceildiv(tile),
        tensors.size(op.lhs.value, 5),
    )

    image = _padded(op.lhs.value.owner.operands[0], [x * tile + TAPS - 1 for x in (down, across)])
    terms = [{2: 1}, {0: 1, 3: tile}, {1: 1, 4: tile}, {5: 1}]
    windows = build_window(image, terms, [span, span, batch, down, across, channels])
    sizes = [batch, down, across, span, span, channels]
    inputs = _transform(tile, matrices.inputs, Operand(windows, tuple("pqbyxc")), "byxijc", sizes)

    row, column, *_, channel = op.lhs.axes
    filters = constants.arranged(op.rhs, (row, column, op.init.axes[-1], channel))
    filters = separate_taps(filters.astype(np.float32, copy=False).reshape(TAPS**2, -1), tile)
    filters = np.kron(matrices.filters, matrices.filters) @ filters
    shape = [each.static or 0 for each in (span, span, features, channels)]
    weights = constants.load(
        f"{constants.name(op.rhs.value)}.winograd", filters.reshape(shape), f32
    )
    axes = tuple("byxpqf")
    sums = build_contraction(
        Operand(inputs, tuple("byxpqc")), Operand(weights, tuple("pqfc")), axes, f32
    )

    sizes = [batch, down, Index(tile), across, Index(tile), features]
    tiles = _transform(tile, matrices.outputs, Operand(sums, axes), "byixjf", sizes)
    tiles = _recomputed(tile, tiles, windows, weights)
    sizes = [batch, height, width, features]
    window = tensors.window([0] * 4, sizes, [1] * 4)
    return tensor.ExtractSliceOp(
        op.init.value.type, tensors.merge_axes(tiles, [1, 2, 2, 1]), *window
    ).result


def _recomputed(tile: int, tiles: ir.Value, windows: ir.Value, weights: ir.Value) -> ir.Value:
    """Replaces each element of the tiles that is not finite by the direct convolution's."""
    f32, axes = ir.F32Type.get(), tuple(range(tiles.type.rank))

    def choose(value: ir.Value, _old: ir.Value) -> ir.Value:
        batch, y, i, x, j, feature = map(loop_index, axes)

        def add_channel(channel: Index, totals: list[ir.Value]) -> list[ir.Value]:
            def stored(p: int, q: int) -> ir.Value:
                points = Index(p).value, Index(q).value
                return tensor.extract(weights, [*points, feature, channel.value])

            (total,) = totals
            for at, tap in enumerate(recover_taps(tile, stored)):
                row, column = Index(i, at // TAPS).value, Index(j, at % TAPS).value
                pixel = tensor.extract(windows, [row, column, batch, y, x, channel.value])
                total = arith.addf(total, arith.mulf(tap, pixel))
            return [total]

        def direct() -> ir.Value:
            channels = weights.type.shape[-1]
            return emit.accumulate(0, channels, 1, [tensors.zero(f32)], add_channel)[0]

        return emit.choose((abs(Scalar(value)) < math.inf).value, lambda: value, direct, f32)

    blank = Operand(tensors.empty(tensors.shape(tiles), f32), axes)
    result = generic([Operand(tiles, axes)], blank, choose)
    attributes.put(result.owner, RECOMPUTES, True)
    return result


def _padded(image: ir.Value, sides: list[Index]) -> ir.Value:
    """With more padding at the far edges, for whole tiles."""
    offsets, filling = [Index(0)] * 4, tensors.zero(ir.F32Type.get())
    sizes = tensors.shape(image)
    if pad := as_pad(image):
        offsets = [each.evaluate(extents.value_of) for each in extents.window(pad)[0]]
        image, filling = pad.operands[0], splat_of(pad.operands[1])
    return tensors.pad(image, filling, offsets, [sizes[0], *sides, sizes[3]])


def _transform(
    tile: int, matrix: np.ndarray, source: Operand, axes: str, sizes: list[Index]
) -> ir.Value:
    """Applies the matrix from p to i, and from q to j."""
    values = ir.DenseElementsAttr.get(np.ascontiguousarray(matrix, np.float32))
    constant = arith.ConstantOp(values.type, values).result
    result = generic(
        [source, Operand(constant, ("i", "p")), Operand(constant, ("j", "q"))],
        Operand(tensors.zeros(sizes, ir.F32Type.get()), tuple(axes)),
        lambda x, a, b, total: arith.addf(total, arith.mulf(arith.mulf(a, b), x)),
    )
    attributes.put(result.owner, WINOGRAD, tile)
    return result
