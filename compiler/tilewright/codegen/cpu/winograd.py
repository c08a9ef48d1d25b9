"""The two transforms of Winograd's convolution. Each takes a tile and a vector of channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tilewright.analysis.cook_toom import transforms
from tilewright.analysis.winograd import cropped, first_point_axis
from tilewright.codegen.common import partition, vectors
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.matrix import Matrix, Run
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.common.points import Point, Staged
from tilewright.codegen.cpu.direct_tiles import DirectTile, tile_windows
from tilewright.codegen.cpu.taps import POSITIONS, TapTable, Windows
from tilewright.mlir import arith, attributes, emit, ir, ops, tags, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, product, shape_of
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets import Cpu

# Fewer elements than this are transformed in less time than it takes to hand out a workgroup.
_ELEMENTS_PER_WORKGROUP = 16384


def read_transforms(
    function: ir.Operation, cpu: Cpu, position: int
) -> list[InputTransform | OutputTransform]:
    found = (
        each for each in ops.walk(function, "linalg.generic") if tags.WINOGRAD in each.attributes
    )
    return [_read(each, function, cpu, position) for each in found]


def _read(
    op: ir.Operation, function: ir.Operation, cpu: Cpu, position: int
) -> InputTransform | OutputTransform:
    tile, lanes = attributes.get(op, tags.WINOGRAD), cpu.vectors.lanes
    schedule = FusionSchedule.of(function, position) or FusionSchedule()
    crop, at = cropped(op), first_point_axis(op)
    shape = shape_of(op.operands[0] if crop else op.result)
    common = op, tile, lanes, schedule, product(shape[:at]), product(shape[at + 2 :])
    if not crop:
        return InputTransform(*common, tile_windows(op.operands[0], at))
    axes = tuple(range((image := crop[-1].result).type.rank))
    epilogue = Epilogue.of(function, {image: axes}, (at - 1,), axes[at:])
    return OutputTransform(*common, image, epilogue, DirectTile.read(crop[0], tile, lanes, at))


@dataclass(frozen=True)
class _Transform:
    op: ir.Operation
    tile: int
    lanes: int
    schedule: FusionSchedule
    tiles: Extent
    channels: Extent

    @property
    def span(self) -> int:
        return len(transforms(self.tile).inputs)

    @property
    def workload(self) -> list[Extent]:
        return [self.tiles]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        (tiles,) = workload
        worthwhile = (tiles * self.span**2 * self.channels.factor).ceildiv(_ELEMENTS_PER_WORKGROUP)
        sizes, workgroups = [Index(1), tiles, Index(1)], self.schedule.jobs_per_worker
        return partition.count_shares(sizes, (1, 1, 1), workers, worthwhile, workgroups)

    def describe(self) -> list[str]:
        return [f"F({self.tile}x{self.tile}, 3x3): {self.tiles} tiles of {self.channels} channels"]

    def _share(self, bindings: Bindings) -> Span:
        sizes = [Index(1), self.tiles.evaluate(bindings.size), Index(1)]
        return partition.current_workgroup(sizes, (1, 1, 1))[1]

    @property
    def tile_elements(self) -> int:
        """The number of elements of one tile in the transformed domain."""
        return self.span**2 * self.channels.factor

    def _points(self, buffer: ir.Value, first: Index, tile: Index) -> Matrix:
        """Views a transformed tile, counted from `first`, with a row of channels for each point."""
        return Matrix.dense(
            buffer, first + tile * self.tile_elements, self.span**2, self.channels.factor
        )


@dataclass(frozen=True)
class InputTransform(_Transform):
    windows: Windows

    def emit(self, bindings: Bindings) -> None:
        scratch, base = allocate_scratch(self.windows.scratch)
        for _ in emit.when(partition.has_work()):
            share = self._share(bindings)
            table = TapTable(self.windows, Point(bindings, {}), Pointer.to(scratch).plus(base))
            self.transform(
                table, share, bindings.buffer(self.op.result), share.start * self.tile_elements
            )

    def transform(self, table: TapTable, tiles: Span, buffer: ir.Value, first: Index) -> None:
        """Writes the transformed tiles to the buffer, from the index `first` on."""
        for start, count in emit.blocks(tiles.length, POSITIONS):
            table.fill(Index(0), tiles.part(start, count))
            for at in emit.loop(0, count):
                result = self._points(buffer, first, start + at)
                for part in emit.loop(0, self.channels.factor // self.windows.run):
                    own = result.corner(0, part * self.windows.run)
                    for channel in emit.loop(0, self.windows.run, self.lanes):
                        self._transform(
                            table, at, part * self.span**2, Run(channel, self.lanes), own
                        )

    def _transform(
        self, table: TapTable, at: Index, first_tap: Index, run: Run, result: Matrix
    ) -> None:
        matrix, span = transforms(self.tile).inputs, self.span
        taps = (
            table.tap(first_tap + x, at).plus(run.start).load(run.width) for x in range(span * span)
        )
        rows = [_apply(matrix, list(islice(taps, span))) for _ in range(span)]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(_apply(matrix, column)):
                result.row(i * span + j).store(run, value)


@dataclass(frozen=True)
class OutputTransform(_Transform):
    image: ir.Value
    epilogue: Epilogue
    direct: DirectTile

    @property
    def scratch(self) -> int:
        """The scratch elements for one tile of pixels, and for the table that convolves it."""
        return self.tile**2 * self.channels.factor + self.direct.windows.scratch

    def emit(self, bindings: Bindings) -> None:
        scratch = allocate_scratch(self.scratch)
        for _ in emit.when(partition.has_work()):
            share, sums = self._share(bindings), bindings.buffer(self.op.operands[0])
            self.transform(bindings, share, sums, share.start * self.tile_elements, scratch, {})

    def transform(
        self,
        bindings: Bindings,
        tiles: Span,
        buffer: ir.Value,
        first: Index,
        scratch: tuple[ir.Value, Index],
        staged: Staged,
    ) -> None:
        """Finishes the tiles whose sums lie in the buffer, from the index `first` on."""
        tile, channels = self.tile, self.channels.factor
        table = Pointer.to(scratch[0]).plus(scratch[1] + tile * tile * channels)
        pixels = Matrix.dense(*scratch, tile * tile, channels)
        point = Point(bindings, dict(enumerate(shape_of(self.image))), staged=staged)
        *outer, height, _ = range(first_point_axis(self.op))
        sizes = shape_of(self.op.operands[0])[height : height + 2]
        down, across = (each.evaluate(bindings.size) for each in sizes)
        for number in emit.loop(0, tiles.length):
            at, source = tiles.start + number, self._points(buffer, first, number)
            for _ in emit.when(vectors.rarely(self._transform_tile(source, pixels))):
                self.direct.convolve(point, at, table, pixels)
            top, left = at // across % down * tile, at % across * tile
            columns = Span(left, (point.length(self.epilogue.rows) - left).min(tile))
            for i in emit.loop(0, (point.length((height,)) - top).min(tile)):
                here = point.at(tuple(outer), at // across // down).at((height,), top + i)
                acc = {self.image: pixels.corner(i * tile, 0)}
                features = Span(Index(0), Index(channels))
                self.epilogue.finish(here, acc, columns, features, self.lanes)

    def _transform_tile(self, source: Matrix, pixels: Matrix) -> ir.Value:
        """Transforms all the channels, and returns whether a result may be a NaN or infinite."""

        def transform(channel: Index, totals: list[ir.Value]) -> list[ir.Value]:
            return [self._transform(source, Run(channel, self.lanes), pixels, totals[0])]

        zeros = vectors.zeros(self.lanes, ir.F32Type.get())
        (total,) = emit.accumulate(0, self.channels.factor, self.lanes, [zeros], transform)
        return vectors.any_lane(
            arith.cmpf(arith.CmpFPredicate.UNO, arith.subf(total, total), zeros)
        )

    def _transform(self, source: Matrix, run: Run, pixels: Matrix, total: ir.Value) -> ir.Value:
        """Transforms a vector of channels. Adds two rows that any overflow reaches to `total`."""
        matrix, span = transforms(self.tile).outputs, self.span
        rows = [
            _apply(matrix, [source.row(p * span + q).load(run) for q in range(span)])
            for p in range(span)
        ]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(results := _apply(matrix, column)):
                pixels.row(i * self.tile + j).store(run, value)
            total = arith.addf(total, arith.addf(results[0], results[-1]))
        return total


def _apply(matrix: np.ndarray, values: Sequence[ir.Value]) -> list[ir.Value]:
    """Multiplies by a transform's matrix. Points of opposite sign share even and odd terms."""
    points = range(1, max(matrix.shape) - 1, 2)
    if len(matrix) < len(values):  # the columns are points
        even, odd = list(values), list(values)
        matrix = matrix.copy()
        for at in points:
            pair = values[at], values[at + 1]
            even[at], odd[at], matrix[:, at + 1] = arith.addf(*pair), arith.subf(*pair), 0
        return [_dot(row, odd if power % 2 else even) for power, row in enumerate(matrix)]
    results = [_dot(matrix[0], values)]
    for at in points:
        a, b = (_dot(matrix[at][first::2], values[first::2]) for first in (0, 1))
        results += [arith.addf(a, b), arith.subf(a, b)]
    return [*results, _dot(matrix[-1], values)]


def _dot(factors: np.ndarray, values: Sequence[ir.Value]) -> ir.Value:
    terms = sorted(
        ((x, y) for x, y in zip(factors, values, strict=True) if x), key=lambda t: t[0] != 1
    )
    (factor, total), *rest = terms
    if factor != 1:
        total = arith.mulf(total, vectors.constant(factor, total))
    for factor, value in rest:
        total = vector.fma(vectors.constant(factor, value), value, total)
    return total
