"""The description of a program that its file carries as `manifest.json`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import msgspec

from tilewright_runtime.format.costs import MemoryPlan, Work
from tilewright_runtime.format.gpu_info import TITLES, GpuInfo
from tilewright_runtime.format.signature import ENTRY, Signature, as_json, require_positions

FORMAT_VERSION = 10

CPU, GPU = "cpu", "gpu"

MOVES_DATA = "only moves data"
"""The start of the `reason` of a dispatch that only packs, transposes, pads or copies."""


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
    """The description of each of our kernels' schedules, by the kernel's name."""
    scratch_bytes: dict[str, int]
    library: int | None = None
    """The CRC-32 of the member with its code, if there is any."""


@dataclass(frozen=True)
class DispatchInfo:
    """One launch of a kernel, in program order."""

    name: str
    generator: str
    """The compiler that generated the kernel: `tilewright` or `iree`."""
    reason: str | None
    """The reason why IREE generated the kernel, or why it exists although it only moves data."""
    source: str | None
    """The user's file and line."""
    layouts: list[str]
    schedule: list[str]
    device: str = CPU
    module: str = ""
    """The path of the submodule that `source` ran in."""
    work: Work = field(default_factory=Work)
    scratch_bytes: int = 0
    """The bytes of scratch memory that each CPU worker needs for the kernel."""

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
class LayerInfo:
    """A matmul or a convolution with a weight, in a program that quantizes some."""

    module: str
    source: str | None
    type: str
    """A description of the type that the layer multiplies, with its scaling or why it has none."""
    error: float | None = None
    """The error of the layer's output on the calibration examples, relative to its deviation."""


@dataclass(frozen=True)
class CudaKernel:
    """The facts that the runtime needs to load and launch a kernel without IREE."""

    name: str
    module: int
    """The offset in the file of its PTX, which ends with a zero byte."""
    workgroup_size: tuple[int, int, int]
    workgroup_bytes: int
    parameters: int
    """The number of its bindings and constants."""


@dataclass(frozen=True)
class EntryPoint:
    """The fields of a `Manifest` that each entry point has of its own."""

    entry: str
    signature: Signature
    dispatches: list[DispatchInfo]
    memory: MemoryPlan
    borrowed: list[int]
    cpu_operands: list[int]
    cpu_results: list[int]
    copied_state: list[int]
    alignments: list[int]

    @staticmethod
    def of(manifest: "Manifest") -> "EntryPoint":
        return EntryPoint(*(getattr(manifest, each.name) for each in fields(EntryPoint)))


@dataclass(frozen=True)
class Manifest:
    """The description of a program and of one entry point. `by_entry` describes the others."""

    name: str
    signature: Signature
    target: TargetInfo | None
    """The CPU that the code is for, or None if all of the program is for its GPU."""
    dispatches: list[DispatchInfo]
    weights: list[WeightInfo]
    borrowed: list[int] = field(default_factory=list)
    """The entry point's results that may share memory with something else, and must be copied."""
    members: list[list[str | int]] = field(default_factory=list)
    """The name, offset, size and CRC-32 of each other member of the file."""
    gpu: GpuInfo | None = None
    cpu_operands: list[int] = field(default_factory=list)
    """The entry point's operands that lie in the host's memory although the program has a GPU."""
    cpu_results: list[int] = field(default_factory=list)
    memory: MemoryPlan = field(default_factory=MemoryPlan)
    variants: list[Variant] = field(default_factory=list)
    """The code for each of several CPUs, best first. `target` and `dispatches` describe one."""
    copied_state: list[int] = field(default_factory=list)
    """The parts of `signature.in_place` that IREE copies all the same, to keep their old values."""
    constants: list[tuple[int, int]] = field(default_factory=list)
    """The offset in the file and the length of each constant that the native code reads."""
    alignments: list[int] = field(default_factory=list)
    """The alignment of each argument, without which the native code copies it."""
    cuda_kernels: list[CudaKernel] = field(default_factory=list)
    """The kernels for CUDA, in the order in which native host code numbers them."""
    layers: list[LayerInfo] = field(default_factory=list)
    task: str | None = None
    """The name of the program's row in the table of tasks, if it has a task."""
    state_is_cache: bool = False
    """True if the state is only a cache, which a call may write to before a check fails."""
    query_positions: list[str] = field(default_factory=list)
    """The names of the inputs that hold the positions of queries under a causal mask."""
    entry: str = ENTRY
    other_entries: list[EntryPoint] = field(default_factory=list)
    """The other entry points, in the file's order. Only the first one's manifest lists them."""

    # These describe what an old file lacks. `upgrade` sets them, and no file stores them.
    has_unguarded_library: bool = False
    """True if the native library leaves it to Python to guard gradients, locks and the state."""
    costs_notice: str = ""
    """The reason why `memory` and each dispatch's `work` are unknown, to be shown to the user."""

    @staticmethod
    def joined(views: Sequence["Manifest"]) -> "Manifest":
        """Merges the manifests of single entry points into one, which undoes `by_entry`."""
        return replace(views[0], other_entries=list(map(EntryPoint.of, views[1:])))

    def by_entry(self) -> dict[str, "Manifest"]:
        """Returns a manifest for each entry point, which describes it as if it were alone."""
        points = EntryPoint.of(self), *self.other_entries
        return {each.entry: replace(self, other_entries=[], **vars(each)) for each in points}

    @property
    def all_dispatches(self) -> list[DispatchInfo]:
        """The dispatches of all the entry points."""
        return [*self.dispatches, *(x for each in self.other_entries for x in each.dispatches)]

    @property
    def title(self) -> str:
        return self.name if self.entry == ENTRY else f"{self.name}.{self.entry}"

    @property
    def state_in_place(self) -> list[int]:
        return [at for at in self.signature.in_place if at not in self.copied_state]

    def of_variant(self, variant: Variant) -> "Manifest":
        def described(dispatch: DispatchInfo) -> DispatchInfo:
            if (name := dispatch.name) not in variant.schedules:
                return dispatch
            schedule, scratch = variant.schedules[name], variant.scratch_bytes[name]
            return replace(dispatch, schedule=schedule, scratch_bytes=scratch)

        return Manifest.joined(
            [
                replace(x, target=variant.target, dispatches=list(map(described, x.dispatches)))
                for x in self.by_entry().values()
            ]
        )

    @property
    def devices(self) -> list[str]:
        return [name for name, used in ((GPU, self.gpu), (CPU, self.target)) if used]

    def device_of_operand(self, position: int) -> str:
        return GPU if self.gpu and position not in self.cpu_operands else CPU

    def device_of_result(self, position: int) -> str:
        return GPU if self.gpu and position not in self.cpu_results else CPU

    def to_json(self) -> str:
        stored = {"format_version": FORMAT_VERSION, **as_json(self)}
        del stored["has_unguarded_library"], stored["costs_notice"]
        return json.dumps(stored, indent=2, default=as_json)

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Manifest":
        """Converts the parsed JSON of a current manifest, or raises one of `MALFORMED`."""
        for each in (data, *data.get("other_entries", [])):
            each["signature"] = Signature.from_json(each["signature"])
        manifest = msgspec.convert(data, Manifest)
        views = manifest.by_entry().values()
        for view in views:
            view._validate()
        if len(views) <= len(manifest.other_entries):
            raise ValueError("two entry points have one name")
        if any(each.signature.state != manifest.signature.state for each in views):
            raise ValueError("the entry points differ in their state")
        return manifest

    def _validate(self) -> None:
        signature = self.signature
        if not self.devices or (self.gpu and self.gpu.api not in TITLES):
            raise ValueError("it names no device that is known")
        require_positions("results", [*self.borrowed, *self.cpu_results], len(signature.results))
        require_positions("operands", self.cpu_operands, len(signature.inputs + signature.state))
        if self.alignments and (
            len(self.alignments) != len(signature.inputs) or 0 in self.alignments
        ):
            raise ValueError("its alignments do not fit its arguments")
        users = (at for each in self.memory.intermediates for at in (each.writer, *each.readers))
        require_positions("memory", [*self.memory.launches, *users], len(self.dispatches))
        if any(each.schedules.keys() != each.scratch_bytes.keys() for each in self.variants):
            raise ValueError("a variant lacks a kernel's scratch")
