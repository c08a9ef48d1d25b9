"""A workgroup's tile of a contraction on matrix units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu.matrix import blocks, nvidia, results
from tilewright.codegen.gpu.matrix.blocks import Block
from tilewright.codegen.gpu.matrix.copies import copy_of
from tilewright.codegen.gpu.matrix.fragments import Fragments
from tilewright.codegen.gpu.matrix.pipeline import Carried, Pipeline, Stream
from tilewright.codegen.gpu.sources import Elements, QuantizedSource
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent


@dataclass(frozen=True)
class MatrixTile:
    fragments: Fragments
    row: Index
    column: Index

    def zeros(self, contractions: int) -> list[ir.Value]:
        return self.fragments.zeros(contractions)

    def multiply(
        self,
        lhs: Elements,
        rhs: Sequence[Elements | QuantizedSource],
        depth: Extent,
        totals: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """Adds the products over all of K, which must not be zero, to the accumulators."""
        tile = self.fragments
        group, variant, unit = tile.group, tile.variant, tile.unit

        def stream(source: Elements | QuantizedSource, first: Index, rows: int) -> Stream:
            copy = copy_of(source, group, unit, tile.element, (rows, variant.kc))
            return Stream(copy, lambda at: (first, at * variant.kc), depth.factor % variant.kc == 0)

        # wgmma goes on with one block across the barrier, so that it never runs dry.
        lag = int(unit.subgroups > 1)

        def work(_number: Index, staged: list[Block], carried: Carried) -> Carried:
            carried = tile.multiply(staged[0], staged[1:], carried)
            if lag:
                nvidia.await_wgmma(lag)
            return carried

        streams = [stream(lhs, self.row, variant.mc)]
        streams += (stream(each, self.column, variant.nc) for each in rhs)
        pipeline = Pipeline(unit, streams, variant.stages, lag)
        memory = blocks.allocate(group, unit, pipeline.bytes)
        count = depth.evaluate(group.bindings.size).ceildiv(variant.kc)
        return tile.settled(pipeline.run(memory, Index(0), count, list(totals), work))

    def finished(self, totals: Sequence[ir.Value]) -> Iterator[tuple[Index, Index, list[ir.Value]]]:
        for row, column, quads in results.finished(self.fragments, totals):
            yield self.row + row, self.column + column, quads
