"""Reads tensors that lie across a fusion's vectors, by transposing blocks in registers."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import allocate_scratch
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.matrix import Matrix, Run, runs
from tilewright.codegen.common.points import Point
from tilewright.loops.expressions import Load, Node
from tilewright.loops.nests import Level
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index


class Transposer:
    """A tile in the scratch for each transposed load of a nest's innermost level."""

    def __init__(self, level: Level, block: int, width: int, lanes: int) -> None:
        self._lanes = lanes
        self._tiles = {
            each: Matrix.dense(*allocate_scratch(block * width, each.type), block, width)
            for each in level.transposed
        }

    def stage(
        self, point: Point, level: Level, block: Span
    ) -> Callable[[Point], dict[Node, ir.Value]]:
        """Fills the tiles for the point's lanes, and returns a function that reads them."""
        assert point.run is not None
        for load, tile in self._tiles.items():
            self._fill(point, point.run, load, level, block, tile)
        whole = Run(Index(0), point.run.width)

        def read(here: Point) -> dict[Node, ir.Value]:
            row = here.indices[level.loop] - block.start
            return {load: tile.row(row).load(whole) for load, tile in self._tiles.items()}

        return read

    def _fill(
        self, point: Point, run: Run, load: Load, level: Level, block: Span, tile: Matrix
    ) -> None:
        lanes, across = self._lanes, point.access(load)
        along = replace(point, lanes=level.loop).access(load).columns
        is_ragged = point.extent(level.loop).factor % lanes != 0
        for first in emit.loop(0, run.width, lanes):
            # A lane past the end repeats the last one.
            numbers = (first + lane for lane in range(lanes))
            if run.valid is not None or run.width < lanes:
                numbers = (x.min((run.valid or Index(run.width)) - 1) for x in numbers)
            rows = [
                replace(across, base=across.address(run.start + x), columns=along) for x in numbers
            ]
            for part in runs(block.start, block.length, lanes, is_ragged):
                transposed = vectors.transpose([each.load(part) for each in rows])
                for skip, values in enumerate(transposed):
                    tile.row(part.start - block.start, skip).store(Run(first, lanes), values)
