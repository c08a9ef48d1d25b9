"""The resolved targets, and their record on the module."""

from dataclasses import asdict, dataclass
from typing import Any

from tilewright.mlir import attributes, ir, tags
from tilewright.targets.gpus import Gpu
from tilewright.targets.table import Cpu, VectorUnit
from tilewright_runtime import UsageError
from tilewright_runtime.format.manifest import GPU


@dataclass(frozen=True)
class Target:
    name: str
    """LLVM's name for the CPU."""
    cpu: Cpu

    @staticmethod
    def from_attribute(fields: dict[str, Any]) -> "Target":
        unit = fields["cpu"]["vectors"]
        vectors = VectorUnit(**unit | {"instructions": tuple(unit["instructions"])})
        return Target(fields["name"], Cpu(**fields["cpu"] | {"vectors": vectors}))


@dataclass(frozen=True)
class Targets:
    """The processors of a program: a CPU, a GPU, or one of each."""

    host: Target | None = None
    gpu: Gpu | None = None
    fallbacks: tuple[Target, ...] = ()
    """Further CPUs, the best first. Each gets its own kernels for the host's graph and weights."""

    def __str__(self) -> str:
        return " and ".join(sorted(self.names))

    @property
    def cpus(self) -> list[Target]:
        return [self.host, *self.fallbacks] if self.host else []

    @property
    def names(self) -> set[str]:
        return {each.name for each in (self.host, self.gpu, *self.fallbacks) if each}

    def processor(self, device: str) -> Cpu | Gpu:
        processor = self.gpu if device == GPU else self.host.cpu if self.host else None
        assert processor is not None
        return processor

    def record(self, module: ir.Operation) -> None:
        for name, target in ((tags.TARGET, self.host), (tags.GPU, self.gpu)):
            if target:
                attributes.put(module, name, asdict(target))
        if self.fallbacks:
            attributes.put(module, tags.FALLBACKS, list(map(asdict, self.fallbacks)))

    @staticmethod
    def forget(module: ir.Operation) -> None:
        for name in {tags.TARGET, tags.GPU, tags.FALLBACKS} & set(module.attributes):
            del module.attributes[name]

    @staticmethod
    def are_recorded(module: ir.Operation) -> bool:
        return tags.TARGET in module.attributes or tags.GPU in module.attributes

    @staticmethod
    def of(module: ir.Operation) -> "Targets":
        if not Targets.are_recorded(module):
            raise UsageError("the IR has no target yet; run the pass assign-devices first")
        if host := attributes.get(module, tags.TARGET):
            host = Target.from_attribute(host)
        if gpu := attributes.get(module, tags.GPU):
            gpu = Gpu(**gpu)
        fallbacks = map(Target.from_attribute, attributes.get(module, tags.FALLBACKS) or [])
        return Targets(host, gpu, tuple(fallbacks))
