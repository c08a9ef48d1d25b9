"""The resolved targets, and their record on the module."""

from dataclasses import asdict, dataclass

from tilewright.mlir import attributes, ir
from tilewright.targets.gpus import Gpu, MatrixUnit
from tilewright.targets.table import Cpu, VectorUnit
from tilewright_runtime import UsageError

_CPU, _GPU = "tilewright.target", "tilewright.gpu"


@dataclass(frozen=True)
class Target:
    name: str
    """LLVM's name for the CPU."""
    cpu: Cpu


@dataclass(frozen=True)
class Targets:
    """A program has a CPU, a GPU, or one of each."""

    host: Target | None = None
    gpu: Gpu | None = None

    def __str__(self) -> str:
        return " and ".join(sorted(self.names))

    @property
    def names(self) -> set[str]:
        return {each.name for each in (self.host, self.gpu) if each}

    def record(self, module: ir.Operation) -> None:
        for name, target in ((_CPU, self.host), (_GPU, self.gpu)):
            if target:
                attributes.put(module, name, asdict(target))

    @staticmethod
    def are_recorded(module: ir.Operation) -> bool:
        return _CPU in module.attributes or _GPU in module.attributes

    @staticmethod
    def of(module: ir.Operation) -> "Targets":
        if not Targets.are_recorded(module):
            raise UsageError("the IR has no target yet; run the pass assign-devices first")
        if host := attributes.get(module, _CPU):
            vectors = VectorUnit(**host["cpu"].pop("vectors"))
            host = Target(host["name"], Cpu(vectors=vectors, **host["cpu"]))
        if gpu := attributes.get(module, _GPU):
            unit = gpu.pop("matrix_unit", None)
            gpu = Gpu(**gpu, matrix_unit=unit and MatrixUnit(**unit))
        return Targets(host, gpu)
