"""The kernel for a chain of fused stages. A workgroup takes strips of rows through them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings, allocate_scratch, stored_type
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.points import Staged
from tilewright.codegen.cpu.fusion import FusionKernel
from tilewright.codegen.cpu.heads import Head, StripEmitter, read_head
from tilewright.loops.chains import Chain
from tilewright.mlir import attributes, emit, ir, tags
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.mlir.locations import located
from tilewright.schedule.schedules import WORKGROUPS_PER_WORKER
from tilewright.targets import Cpu
from tilewright_runtime import CompileError


@dataclass(frozen=True)
class ChainKernel:
    chain: Chain
    strip: int
    """The number of the last stage's rows in one strip."""
    head: Head | None
    fusions: list[FusionKernel]

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> ChainKernel:
        kind = attributes.get(function, tags.HEAD)
        head = read_head(kind, function, cpu, position) if kind else None
        if kind and not head:
            problem = "the schedule of a chain's first stage does not let it run in strips"
            raise CompileError(located(problem, function.location))
        chain = Chain.read(function, head.row if head else 1)
        fusions = [FusionKernel.of(each, each.root, cpu, position) for each in chain.fusions]
        return ChainKernel(chain, attributes.get(function, tags.STRIP), head, fusions)

    @property
    def workload(self) -> list[Extent]:
        return [Extent(self.chain.height)]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        sizes, strips = [Index(1), *workload, Index(1)], workload[0].ceildiv(self.strip)
        return partition.count_shares(
            sizes, (1, self.strip, 1), workers, strips, WORKGROUPS_PER_WORKER
        )

    def describe(self) -> list[str]:
        texts = [self.head.describe()] if self.head else []
        texts += (each.describe()[0] for each in self.fusions)
        stages = (f"stage {at}: {each}" for at, each in enumerate(texts, 1))
        return [f"strips of {self.strip} of {self.chain.height} rows", *stages]

    def emit(self, bindings: Bindings) -> None:
        chain, heights = self.chain, self.chain.heights(self.strip)
        scratch = {
            result: (
                at,
                allocate_scratch(heights[at] * stage.width, stored_type(result.type.element_type)),
            )
            for at, stage in enumerate(chain.stages)
            for result in stage.results
            if result not in chain.stored
        }
        emitters = [self.head.emitter(bindings, heights[0])] if self.head else []
        emitters += (_strip_emitter(each, bindings) for each in self.fusions)
        for _ in emit.when(partition.has_work()):
            sizes = [Index(1), Index(chain.height), Index(1)]
            share = partition.current_workgroup(sizes, (1, self.strip, 1))[1]
            for start in emit.loop(share.start, share.end, self.strip):
                regions = chain.regions((start, (start + self.strip).min(share.end)))
                # A staged result is indexed like the whole tensor, so its base precedes its
                # scratch.
                staged: Staged = {
                    result: (buffer, base - regions[at][0] * chain.stages[at].width)
                    for result, (at, (buffer, base)) in scratch.items()
                }
                for run, (first, end) in zip(emitters, regions, strict=True):
                    run(Span(first, end - first), staged)


def _strip_emitter(kernel: FusionKernel, bindings: Bindings) -> StripEmitter:
    emitter, loop = kernel.emitter(), kernel.scheduler.fusion.rows
    return lambda rows, staged: kernel.run(bindings, emitter, {loop: rows}, staged)
