"""The kernel for a chain of fusions. A workgroup takes some strips through all the stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings, allocate_scratch, stored_type
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.cpu.fusion import FusionKernel
from tilewright.loops.chains import STRIP, Chain
from tilewright.mlir import attributes, emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.schedules import WORKGROUPS_PER_WORKER
from tilewright.targets import Cpu


@dataclass(frozen=True)
class ChainKernel:
    chain: Chain
    strip: int
    """The rows of the last stage in one strip."""
    stages: list[FusionKernel]

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> ChainKernel:
        chain = Chain.read(function)
        stages = [FusionKernel.of(each, each.root, cpu, position) for each in chain.stages]
        return ChainKernel(chain, attributes.get(function, STRIP), stages)

    @property
    def workload(self) -> list[Extent]:
        return [Extent(self.chain.height(-1))]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        sizes, strips = [Index(1), *workload, Index(1)], workload[0].ceildiv(self.strip)
        return partition.count_shares(
            sizes, (1, self.strip, 1), workers, strips, WORKGROUPS_PER_WORKER
        )

    def describe(self) -> list[str]:
        stages = (f"stage {at}: {each.describe()[0]}" for at, each in enumerate(self.stages, 1))
        return [f"strips of {self.strip} of {self.chain.height(-1)} rows", *stages]

    def emit(self, bindings: Bindings) -> None:
        chain, heights = self.chain, self.chain.heights(self.strip)
        scratch = {
            result: (
                at,
                *allocate_scratch(
                    max(heights[at]) * chain.width(at), stored_type(tensors.element_type(result))
                ),
            )
            for at, stage in enumerate(chain.stages[:-1])
            for result in stage.results
        }
        emitters = [each.emitter() for each in self.stages]
        for _ in emit.when(partition.has_work()):
            sizes = [Index(1), Index(chain.height(-1)), Index(1)]
            share = partition.current_workgroup(sizes, (1, self.strip, 1))[1]
            for start in emit.loop(share.start, share.end, self.strip):
                regions = chain.regions((start, (start + self.strip).min(share.end)))
                # Each is addressed like the whole tensor, from before the start of its scratch.
                staged = {
                    result: (buffer, base - regions[at][0] * chain.width(at))
                    for result, (at, buffer, base) in scratch.items()
                }
                for stage, emitter, (first, end) in zip(
                    self.stages, emitters, regions, strict=True
                ):
                    stage.run(
                        bindings,
                        emitter,
                        {stage.scheduler.fusion.rows: Span(first, end - first)},
                        staged,
                    )
