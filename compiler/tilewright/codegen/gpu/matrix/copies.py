"""Brings a block of an operand from global memory to shared memory.

Past the operand's last row a block repeats earlier rows, and past the end of K it has zeros, so no
operand is ever padded.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.gpu.accesses import GpuBindings
from tilewright.codegen.gpu.matrix import blocks, nvidia
from tilewright.codegen.gpu.matrix.blocks import BANKS_BYTES, CHUNK, Block, Layout, Position
from tilewright.codegen.gpu.quads import either
from tilewright.codegen.gpu.sources import Elements, QuantizedSource
from tilewright.codegen.gpu.workgroups import Workgroup, unravel
from tilewright.loops.coordinates import subscript_of
from tilewright.mlir import emit, ir, memref, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE
from tilewright.mlir.scalars import integer
from tilewright.mlir.structured import number_of
from tilewright.patterns.views import argument_of, view_of
from tilewright.targets.gpus import QUAD, THREADS
from tilewright.targets.matrix_units import CELL_BYTES, SIDE, MatrixUnit, Offset

Finish = Callable[[], None]
"""Stores what was loaded. Other work can go before it, while the loads are under way."""

# Returns the shared-memory address of a copy unit's line, given that line's number.
_Target = Callable[[int], Index]


@dataclass(frozen=True)
class Copy(ABC):
    """A copy of a block in small units, which threads take in turn in the order of storage."""

    group: Workgroup
    unit: MatrixUnit
    element: ir.Type
    layout: Layout

    @property
    def is_async(self) -> bool:
        return False

    def start(self, block: Block, row: Index, k: Index, is_inside: bool) -> list[Finish]:
        """Starts to copy from this row and step. `is_inside` promises that K does not end here."""

        def target(own: Position, step: Offset, further: int) -> Index:
            return block.address(own, (step[0], step[1] + further))

        return [
            self._start_unit(
                row + own[0] + step[0],
                k + (own[1] + step[1]) * self._steps,
                is_inside,
                partial(target, own, step),
            )
            for own, step in self._own_units()
        ]

    @property
    def _steps(self) -> int:
        return blocks.steps_in_cell(self.element)

    @property
    @abstractmethod
    def _copy_unit(self) -> tuple[int, int]:
        """The shape of the unit that a thread copies at once: its lines, and the cells in each."""

    @abstractmethod
    def _start_unit(self, row: Index, k: Index, is_inside: bool, target: _Target) -> Finish: ...

    def _own_units(self) -> Iterator[tuple[Position, Offset]]:
        """Lists this thread's units. In a last round with too few, several threads copy one."""
        layout, (lines, length) = self.layout, self._copy_unit
        shape = layout.slabs, layout.lines // lines, layout.width // length

        def position(number: Index) -> Position:
            slab, down, across = unravel(number, shape)
            line, along = down * lines, slab * layout.width + across * length
            return (line, along) if layout.along_k else (along, line)

        rounds, rest = divmod(math.prod(shape), THREADS)
        own = position(self.group.thread)
        for number in range(rounds):
            row, k = position(Index(number * THREADS))
            yield own, (row.static or 0, k.static or 0)
        if rest:
            yield position(self.group.thread % rest + rounds * THREADS), (0, 0)


@dataclass(frozen=True)
class _Chunks(Copy):
    """The copy of a view that lies in aligned chunks, which are moved as they are."""

    source: Elements

    @property
    def is_async(self) -> bool:
        return self.unit.copies_async

    @property
    def _copy_unit(self) -> tuple[int, int]:
        return 1, CHUNK

    def _start_unit(self, row: Index, k: Index, is_inside: bool, target: _Target) -> Finish:
        source, bindings = self.source, self.group.bindings
        assert isinstance(bindings, GpuBindings)
        if source.point.extent(source.rows).factor % self.layout.rows:
            row = row.min(source.point.length(source.rows) - (1 if source.along_k else CHUNK))
        point = source.point.at(source.rows, row).at(source.depth, k)
        view, position = view_of(source.operand.value), subscript_of(source.operand.axes)
        tests = [] if is_inside else [k < point.length(source.depth)]
        tests += [
            point.row(None, each, position).base < limit.evaluate(bindings.size)
            for each, limit in view.bounds
        ]
        is_wanted = reduce(emit.both, tests, True)
        first = emit.select(is_wanted, point.row(None, view.address, position).base, 0)
        chunk = vectors.vector_of(CHUNK // 2, integer(32))
        buffer = bindings.in_vectors(bindings.buffer(view.base), chunk)
        if self.is_async:
            address = Pointer.to(buffer).as_type(integer(self.element.width)).plus(first).address
            nvidia.copy_async(target(0), address, is_wanted)
            return lambda: None
        words = memref.load(buffer, [(first // (CHUNK * self._steps)).value])
        return lambda: blocks.store(target(0), either(is_wanted, words, vectors.constant(0, words)))


@dataclass(frozen=True)
class _Quads(Copy):
    """The copy of anything else that a point can compute: an odd stride, float8 or a prologue."""

    source: Elements

    @property
    def _copy_unit(self) -> tuple[int, int]:
        return 1, QUAD // self._steps

    def _start_unit(self, row: Index, k: Index, is_inside: bool, target: _Target) -> Finish:
        arrive = self.source.fetch(row, k, is_inside)
        return lambda: blocks.store(target(0), blocks.packed(arrive(), self.element))


@dataclass(frozen=True)
class _Decoded(Copy):
    """The copy of quantized weights, which are widened in registers, four rows at a time."""

    source: QuantizedSource

    @property
    def _copy_unit(self) -> tuple[int, int]:
        return self.source.step, QUAD

    def _start_unit(self, row: Index, k: Index, is_inside: bool, target: _Target) -> Finish:
        arrive = self.source.fetch_word(row, k, is_inside)

        def finish() -> None:
            for step, quad in enumerate(arrive()):
                blocks.store(target(step), blocks.packed(quad, self.element))

        return finish


def copy_of(
    source: Elements | QuantizedSource,
    group: Workgroup,
    unit: MatrixUnit,
    element: ir.Type,
    shape: Offset,
) -> Copy:
    """Chooses how to copy an operand's blocks, whose `shape` is their rows and steps of K."""
    steps = blocks.steps_in_cell(element)
    if steps > 1:  # no instruction transposes bytes
        source, shape = replace(source, along_k=True), (shape[0], shape[1] // steps)
    width = math.gcd(shape[source.along_k], BANKS_BYTES // CELL_BYTES)
    layout = partial(Layout, *shape, source.along_k)
    if isinstance(source, QuantizedSource):
        return _Decoded(group, unit, element, layout(width), source)
    if (run := _run_in_chunks(source, element)) is None:
        return _Quads(group, unit, element, layout(width), source)
    # Lines no longer than a panel's have neighbouring threads read neighbouring chunks.
    return _Chunks(group, unit, element, layout(max(SIDE, math.gcd(width, run // steps))), source)


def _run_in_chunks(source: Elements, element: ir.Type) -> int | None:
    """Counts an operand's contiguous elements, 0 for all, or None unless in aligned chunks."""
    view, loop = view_of(source.operand.value), source.depth if source.along_k else source.rows
    stored, chunk = tensors.element_type(view.base), CHUNK * blocks.steps_in_cell(element)
    is_alike = stored == (integer(8) if isinstance(element, ir.IntegerType) else element)
    if not loop or not argument_of(view.base) or not is_alike:
        return None
    axes = list(map(source.operand.axes.index, loop))
    size, stride = view.address.axes[axes[-1]].axes[-1]
    if stride != ONE or size.factor % chunk:
        return None
    strides = [stride for each in view.address.axes for _, stride in each.axes]
    if sum(each.factor % chunk != 0 for each in (*view.address.offsets, *strides)) > 1:
        return None
    if view.bounds and number_of(view.padding) != 0:
        return None
    if not all(each.axes[axes[-1]].is_constant for each, _ in view.bounds):
        return None
    along = view.address.along(axes)
    return 0 if along.stride else along.axes[-1][0].factor
