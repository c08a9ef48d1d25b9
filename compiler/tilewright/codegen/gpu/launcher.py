"""Makes an executable of a GPU kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.codegen.common.bindings import Bindings, Word
from tilewright.codegen.common.executable import NO_PIPELINE, Kernel
from tilewright.codegen.gpu.accesses import GpuBindings, lower_accesses, lower_fences
from tilewright.codegen.gpu.attention import GpuAttention
from tilewright.codegen.gpu.contraction import GpuContraction
from tilewright.codegen.gpu.fusion import GpuFusion
from tilewright.codegen.gpu.fusion_loops import FusionLoops
from tilewright.codegen.gpu.long_loops import require_rounds
from tilewright.codegen.gpu.scatter import GpuScatter
from tilewright.codegen.gpu.workgroups import grid
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.targets import Gpu
from tilewright.targets.gpus import THREADS
from tilewright_runtime.format.gpu_info import CUDA, UNLIMITED


class GpuKernel(Kernel, Protocol):
    def count_tiles(self, workload: Sequence[Index]) -> Index: ...

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        """Returns an upper bound on the iterations of one thread's long loops."""


def read_fusion(function: ir.Operation, gpu: Gpu) -> GpuKernel:
    loops = FusionLoops.read(function)
    return (GpuScatter if loops.fusion.in_order else GpuFusion)(loops, gpu)


@dataclass(frozen=True)
class GpuLauncher:
    kernel: GpuKernel
    gpu: Gpu

    @property
    def translation(self) -> str:
        sizes = f"workgroup_size = [{THREADS}, 1, 1] subgroup_size = {self.gpu.subgroup_size}"
        return f"#iree_codegen.translation_info<{NO_PIPELINE} {sizes}>"

    def emit(self, function: ir.Operation, code: ir.Operation, words: list[Word]) -> Bindings:
        self.kernel.emit(bindings := GpuBindings(function, words, self.gpu.api))
        lower_accesses(code, bindings)
        lower_fences(code, bindings)
        if self.gpu.api == CUDA:  # or else ptxas spills a few registers to fit two workgroups
            code.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer(32), self._occupancy)
        return bindings

    def count_workgroups(self, device: ir.Value, workload: Sequence[Index]) -> list[Index]:
        return grid(self.kernel.count_tiles(workload))

    @property
    def _occupancy(self) -> int:
        """The number of workgroups that must fit one core together, for the largest variant."""
        if not isinstance(self.kernel, GpuContraction | GpuAttention):
            return 1
        return self.kernel.schedule.variants[-1].occupancy

    def check(self, workload: Sequence[Index]) -> None:
        if self.gpu.loop_rounds != UNLIMITED:
            require_rounds(self.kernel.count_rounds(workload), self.gpu)
