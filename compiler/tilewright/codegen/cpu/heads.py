"""A contraction or a convolution as the first stage of a chain, which runs it strip by strip.

A head counts its result in rows that it can compute independently: a register tile's rows with all
their columns, or one row of Winograd's tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.analysis.dispatches import Kind
from tilewright.analysis.winograd import first_point_axis
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.points import Point, Staged
from tilewright.codegen.cpu.contraction import ContractionKernel
from tilewright.codegen.cpu.loop_nest import LoopNest
from tilewright.codegen.cpu.winograd_chain import WinogradChain, read_winograd
from tilewright.loops.cost_model import size_in_bytes
from tilewright.mlir import emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand
from tilewright.schedule.cpu_heuristics import F32_BYTES
from tilewright.schedule.cpu_variants import Access, Outer
from tilewright.targets import Cpu
from tilewright.targets.costs import Costs

StripEmitter: TypeAlias = Callable[[Span, Staged], None]
"""Emits the code for some rows, given the results that lie in the scratch."""

# Winograd's transforms take about half as long as its multiplications.
_WITH_TRANSFORMS = 1.5


def read_head(kind: Kind, function: ir.Operation, cpu: Cpu, position: int) -> Head | None:
    """Reads a chain's first stage, of static sizes, or returns None if it cannot run in strips."""
    if kind == Kind.CONTRACTION:
        return ContractionHead.of(ContractionKernel.read(function, cpu, position))
    kernel = read_winograd(function, cpu, position)
    return WinogradHead.of(kernel) if isinstance(kernel, WinogradChain) else None


@dataclass(frozen=True)
class ContractionHead:
    kernel: ContractionKernel
    variant: Outer
    height: int
    columns: int

    @staticmethod
    def of(kernel: ContractionKernel) -> ContractionHead | None:
        """Returns None for weights that must be packed, since each strip would pack them again."""
        batch, rows, columns = (each.factor for each in kernel.workload)
        variant, epilogue = kernel.schedule.for_rows(rows), kernel.problem.epilogue
        if type(variant) is not Outer or variant.rhs is not Access.IN_PLACE or batch != 1:
            return None
        is_plain = _is_row_major(epilogue, [*epilogue.rows, *epilogue.columns])
        return ContractionHead(kernel, variant, rows, columns) if is_plain else None

    @property
    def row(self) -> int:
        """The number of the result's elements in one of the head's rows."""
        return self.variant.mr * self.columns

    def describe(self) -> str:
        return str(self.variant)

    def scratch_bytes(self, rows: int) -> int:
        elements = self.kernel.scratch_elements(self._for_strips(rows))
        return elements * tensors.byte_width(self.kernel.scratch_type)

    def cycles(self, rows: int, costs: Costs) -> float:
        problem = self.kernel.problem
        weights = sum(size_in_bytes(each.tensor) for each in problem.contractions.values())
        products = rows * self.row * problem.depth.factor * len(problem.contractions)
        return _multiplying(products, weights, costs)

    def emitter(self, bindings: Bindings, most_rows: int) -> StripEmitter:
        kernel, variant = self.kernel, self._for_strips(most_rows)
        scratch = allocate_scratch(kernel.scratch_elements(variant), kernel.scratch_type)

        def run(tiles: Span, staged: Staged) -> None:
            point = Point(bindings, kernel.sizes, staged=staged).at(kernel.batch, Index(0))
            first = tiles.start * variant.mr
            rows = Span(first, (tiles.end * variant.mr).min(self.height).max(first) - first)
            for columns in emit.blocks(Index(self.columns), variant.nc):
                for part in emit.blocks(rows.length, variant.mc):
                    arguments = point, *scratch, Index(0), rows.part(*part), Span(*columns)
                    LoopNest(kernel.problem, variant, *arguments).generate()

        return run

    def _for_strips(self, rows: int) -> Outer:
        return replace(self.variant, mc=min(self.variant.mc, rows * self.variant.mr))


@dataclass(frozen=True)
class WinogradHead:
    kernel: WinogradChain
    across: int
    """The number of Winograd tiles in a row."""
    row: int

    @staticmethod
    def of(kernel: WinogradChain) -> WinogradHead | None:
        """Returns None unless rows of tiles are evenly spaced in memory, even across images."""
        outputs, at = kernel.outputs, first_point_axis(kernel.outputs.op)
        *outer, height, width = (shape := outputs.image.type.shape)[:at]
        moving = [axis for axis, size in enumerate(shape) if size != 1]
        if (math.prod(outer) > 1 and height % outputs.tile) or not _is_row_major(
            outputs.epilogue, moving
        ):
            return None
        row = outputs.tile * width * outputs.channels.factor
        return WinogradHead(kernel, math.ceil(width / outputs.tile), row)

    def describe(self) -> str:
        return self.kernel.describe()[0]

    def scratch_bytes(self, _rows: int) -> int:
        return F32_BYTES * sum(self.kernel.scratch_parts)

    def cycles(self, rows: int, costs: Costs) -> float:
        outputs, mr = self.kernel.outputs, self.kernel.block.mr
        products = (
            math.ceil(rows * self.across / mr) * mr * outputs.tile_elements * outputs.direct.depth
        )
        return _WITH_TRANSFORMS * _multiplying(
            products, size_in_bytes(outputs.direct.filters), costs
        )

    def emitter(self, bindings: Bindings, _most_rows: int) -> StripEmitter:
        scratch = allocate_scratch(sum(self.kernel.scratch_parts))

        def run(rows: Span, staged: Staged) -> None:
            tiles = Span(rows.start * self.across, rows.length * self.across)
            self.kernel.convolve(bindings, tiles, scratch, staged)

        return run


Head: TypeAlias = ContractionHead | WinogradHead


def _is_row_major(epilogue: Epilogue, order: Sequence[Hashable]) -> bool:
    """Tells whether every result has these axes in this order, beside axes of size 1."""
    return all(Operand(*each).moving == list(order) for each in epilogue.results.items())


def _multiplying(products: int, weight_bytes: int, costs: Costs) -> float:
    """Estimates a strip's cycles. Weights that exceed the cache are fetched for each strip."""
    fetching = costs.traffic(weight_bytes) if weight_bytes > costs.cache_bytes else 0
    return products * costs.instruction / costs.lanes + fetching
