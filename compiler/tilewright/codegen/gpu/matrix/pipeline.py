"""A loop over blocks that fetches the next ones into a ring in shared memory while it works.

start to copy the first blocks
for each block:
    wait until it has arrived, and until every thread is done with the oldest stage
    start to copy a later block into that stage
    work on the block
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tilewright.codegen.gpu.matrix import nvidia
from tilewright.codegen.gpu.matrix.blocks import Block
from tilewright.codegen.gpu.matrix.copies import Copy, Finish
from tilewright.codegen.gpu.workgroups import barrier
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.targets.matrix_units import MatrixUnit

Carried = list[ir.Value]


@dataclass(frozen=True)
class Stream:
    """The sequence of one operand's blocks along K."""

    copy: Copy
    corner: Callable[[Index], tuple[Index, Index]]
    """Returns the row and the step of K at which the block with a given number starts."""
    is_inside: bool
    """Whether every block is whole along K."""


@dataclass(frozen=True)
class Pipeline:
    unit: MatrixUnit
    streams: Sequence[Stream]
    stages: int
    lag: int = 0
    """The number of earlier blocks that may still be read when the work on a block begins."""

    @property
    def bytes(self) -> int:
        return self.stages * self._offsets[-1]

    def run(
        self,
        memory: Index,
        first: Index,
        end: Index,
        carried: Carried,
        work: Callable[[Index, list[Block], Carried], Carried],
    ) -> Carried:
        """Runs `work` on the blocks from `first` to `end`, of which there must be at least one.

        Before the memory is used again, the threads must meet at a barrier.
        """
        ahead = self.stages - 1 - self.lag

        def advance(number: Index, values: Carried) -> Carried:
            if self.unit.copies_async:
                nvidia.await_copies(ahead - 1)
            if self.unit.subgroups > 1:
                nvidia.publish_to_wgmma()
            barrier()
            unfinished = self._start(memory, number + ahead, end)
            values = work(number, self._blocks(memory, number), values)
            for finish in unfinished:
                finish()
            return values

        for number in emit.loop(0, ahead):
            for finish in self._start(memory, first + number, end):
                finish()
        return emit.accumulate(first, end, 1, carried, advance)

    def _start(self, memory: Index, number: Index, end: Index) -> list[Finish]:
        """Starts a block's copies. Those through registers cannot branch, so the last repeats."""
        pairs = list(zip(self.streams, self._blocks(memory, number), strict=True))

        def start(is_async: bool, at: Index) -> list[Finish]:
            return [
                finish
                for each, block in pairs
                if each.copy.is_async == is_async
                for finish in each.copy.start(block, *each.corner(at), each.is_inside)
            ]

        for _ in emit.when(number < end):
            start(True, number)
        if self.unit.copies_async:
            nvidia.commit_copies()
        return start(False, number.min(end - 1))

    def _blocks(self, memory: Index, number: Index) -> list[Block]:
        stage = memory + number % self.stages * self._offsets[-1]
        pairs = zip(self.streams, self._offsets, strict=False)
        return [Block(each.copy.layout, stage + offset) for each, offset in pairs]

    @property
    def _offsets(self) -> list[int]:
        return list(accumulate((each.copy.layout.bytes for each in self.streams), initial=0))
