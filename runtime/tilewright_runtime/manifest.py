"""The description of a program that its file carries as `manifest.json`."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tilewright_runtime.costs import MemoryPlan, Work
from tilewright_runtime.errors import LoadError
from tilewright_runtime.gpus.description import GpuInfo
from tilewright_runtime.signature import Signature

FORMAT_VERSION = 5

CPU, GPU = "cpu", "gpu"

MOVES_DATA = "only moves data"
"""How the reason starts, for a dispatch that only packs, transposes, pads or copies."""


@dataclass(frozen=True)
class TargetInfo:
    """The CPU that the code was built for, and the LLVM features that it may use."""

    cpu: str
    architecture: str
    features: list[str]


@dataclass(frozen=True)
class Variant:
    """The code for one of a program's several CPUs."""

    target: TargetInfo
    schedules: dict[str, list[str]]
    """Of our kernels, by name."""
    scratch_bytes: dict[str, int]
    library: int | None = None
    """The CRC-32 of the member with its code, if there is any."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Variant":
        return replace(Variant(**data), target=TargetInfo(**data["target"]))


@dataclass(frozen=True)
class DispatchInfo:
    """One launch of a kernel, in program order."""

    name: str
    generator: str
    """`tilewright` or `iree`."""
    reason: str | None
    """Why IREE generated it, or why it exists although it only moves data."""
    source: str | None
    """The user's file and line."""
    layouts: list[str]
    schedule: list[str]
    device: str = CPU
    module: str = ""
    """The path of the submodule that `source` ran in."""
    work: Work | None = None
    scratch_bytes: int = 0
    """That each worker of the CPU keeps for it."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> "DispatchInfo":
        return replace(
            DispatchInfo(**data), work=Work(**data["work"]) if data.get("work") else None
        )

    @property
    def only_moves_data(self) -> bool:
        return (self.reason or "").startswith(MOVES_DATA)


@dataclass(frozen=True)
class WeightInfo:
    """One stored constant."""

    name: str
    type: str
    layout: str
    bytes: int
    device: str = CPU


@dataclass(frozen=True)
class Manifest:
    name: str
    signature: Signature
    target: TargetInfo | None
    """None if all of the program is for its GPU."""
    dispatches: list[DispatchInfo]
    weights: list[WeightInfo]
    borrowed: list[int] = field(default_factory=list)
    """The entry point's results that may share memory with something else, and must be copied."""
    members: list[list[str | int]] = field(default_factory=list)
    """The name, offset, size and CRC-32 of each other member of the file."""
    gpu: GpuInfo | None = None
    cpu_operands: list[int] = field(default_factory=list)
    """In a program with a GPU: the entry point's operands that lie in the host's memory."""
    cpu_results: list[int] = field(default_factory=list)
    memory: MemoryPlan | None = None
    """None before version 4, as is each dispatch's `work`."""
    variants: list[Variant] = field(default_factory=list)
    """With several CPUs: the best first. `target` and `dispatches` describe one of them."""

    def of_variant(self, variant: Variant) -> "Manifest":
        def described(dispatch: DispatchInfo) -> DispatchInfo:
            if (name := dispatch.name) not in variant.schedules:
                return dispatch
            schedule, scratch = variant.schedules[name], variant.scratch_bytes[name]
            return replace(dispatch, schedule=schedule, scratch_bytes=scratch)

        return replace(
            self, target=variant.target, dispatches=list(map(described, self.dispatches))
        )

    @property
    def devices(self) -> list[str]:
        return [name for name, used in ((GPU, self.gpu), (CPU, self.target)) if used]

    def device_of_operand(self, position: int) -> str:
        return GPU if self.gpu and position not in self.cpu_operands else CPU

    def device_of_result(self, position: int) -> str:
        return GPU if self.gpu and position not in self.cpu_results else CPU

    def to_json(self) -> str:
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "name": self.name,
                "signature": self.signature.to_json(),
                "target": self.target and asdict(self.target),
                "variants": list(map(asdict, self.variants)),
                "gpu": self.gpu and asdict(self.gpu),
                "cpu_operands": self.cpu_operands,
                "cpu_results": self.cpu_results,
                "dispatches": [asdict(dispatch) for dispatch in self.dispatches],
                "weights": [asdict(weight) for weight in self.weights],
                "memory": self.memory and asdict(self.memory),
                "borrowed": self.borrowed,
                "members": self.members,
            },
            indent=2,
        )

    @staticmethod
    def from_json(text: str | bytes) -> "Manifest":
        try:
            data = json.loads(text)
            if data["format_version"] > FORMAT_VERSION:
                raise LoadError(
                    f"it has format version {data['format_version']}, and this runtime reads up "
                    f"to {FORMAT_VERSION}; upgrade Tilewright"
                )
            return Manifest(
                name=data["name"],
                signature=Signature.from_json(data["signature"]),
                target=data["target"] and TargetInfo(**data["target"]),
                gpu=data.get("gpu") and GpuInfo(**data["gpu"]),
                cpu_operands=data.get("cpu_operands", []),
                cpu_results=data.get("cpu_results", []),
                dispatches=list(map(DispatchInfo.from_json, data["dispatches"])),
                weights=[WeightInfo(**weight) for weight in data["weights"]],
                memory=data.get("memory") and MemoryPlan.from_json(data["memory"]),
                borrowed=data["borrowed"],
                members=data["members"],
                variants=list(map(Variant.from_json, data.get("variants", []))),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise LoadError(f"its manifest is malformed ({error!r})") from error
