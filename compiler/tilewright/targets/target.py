"""A resolved target, and its record on the module."""

from dataclasses import asdict, dataclass

from tilewright.mlir import attributes, ir
from tilewright.targets.table import Cpu, VectorUnit
from tilewright_runtime import UsageError

_ATTRIBUTE = "tilewright.target"


@dataclass(frozen=True)
class Target:
    name: str
    """LLVM's name for the CPU."""
    cpu: Cpu

    def record(self, module: ir.Operation) -> None:
        attributes.put(module, _ATTRIBUTE, asdict(self))

    @staticmethod
    def is_recorded(module: ir.Operation) -> bool:
        return _ATTRIBUTE in module.attributes

    @staticmethod
    def of(module: ir.Operation) -> "Target":
        if not Target.is_recorded(module):
            raise UsageError("the IR has no target yet; run the pass assign-devices first")
        data = attributes.get(module, _ATTRIBUTE)
        vectors = VectorUnit(**data["cpu"].pop("vectors"))
        return Target(data["name"], Cpu(vectors=vectors, **data["cpu"]))
