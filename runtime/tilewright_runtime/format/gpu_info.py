"""Describes a GPU: both the one that code was built for, and the ones that a machine has."""

from __future__ import annotations

from dataclasses import dataclass

CUDA, HIP, VULKAN = "cuda", "hip", "vulkan"
TITLES = {CUDA: "CUDA", HIP: "HIP", VULKAN: "Vulkan"}

FEATURES = (
    *("fp64", "fp16", "int64", "int16", "int8"),
    *("storage16", "storage8", "subgroup_shuffle", "subgroup_arithmetic"),
)
"""The features that are optional in Vulkan. CUDA and HIP have them all."""

CUDA_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120")
HIP_ARCHITECTURES = (
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102", "gfx1103"),
    *("gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1200", "gfx1201"),
)
"""The compiler's targets, oldest first, from which the runtime advises one when it refuses a file.
"""

UNLIMITED = 2**63 - 1

_LIMITS = {
    "workgroup_threads": "threads in a workgroup",
    "workgroup_bytes": "bytes of workgroup memory",
    "buffer_bytes": "bytes in a buffer",
    "loop_rounds": "rounds of loops in a thread",
}


@dataclass(frozen=True)
class GpuInfo:
    api: str
    architecture: str
    """A name such as `sm_86` or `gfx942`. For Vulkan, only the other fields decide what runs."""
    subgroup_size: int
    workgroup_bytes: int
    workgroup_threads: int = 1024
    features: tuple[str, ...] = FEATURES
    buffer_bytes: int = UNLIMITED
    loop_rounds: int = UNLIMITED
    """The most rounds of loops in a thread. An old lavapipe then leaves any loop in silence."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))  # JSON gives a list

    @property
    def name(self) -> str:
        return f"{self.api}:{self.architecture}"

    @property
    def best_target(self) -> str | None:
        """The newest target that this device runs, if there is any."""
        if self.api == VULKAN:
            return VULKAN
        known = CUDA_ARCHITECTURES if self.api == CUDA else HIP_ARCHITECTURES
        return next((f"{self.api}:{x}" for x in reversed(known) if self._runs(x)), None)

    def shortcomings(self, needed: GpuInfo) -> list[str]:
        """Lists the reasons why this device cannot run code that was built for `needed`."""
        found = []
        if not self._runs(needed.architecture):
            found.append(f"is {self.architecture}")
        if self.subgroup_size != needed.subgroup_size:
            found.append(f"has a subgroup size of {self.subgroup_size}, not {needed.subgroup_size}")
        if missing := [each for each in needed.features if each not in self.features]:
            found.append(f"lacks the features {', '.join(missing)}")
        for limit, words in _LIMITS.items():
            if (own := getattr(self, limit)) < (wanted := getattr(needed, limit)):
                instead = "any number" if wanted == UNLIMITED else f"{wanted:,}"
                found.append(f"has a limit of {own:,} {words}, not {instead}")
        return found

    def _runs(self, architecture: str) -> bool:
        """Tells whether this device runs code for an architecture.

        CUDA's driver compiles PTX for any later GPU, unless the architecture's name ends in `a`.
        HIP gets machine code, which needs an exact match.
        """
        if self.api == CUDA and not architecture.endswith("a"):
            return int(self.architecture[3:]) >= int(architecture[3:])
        own = f"{self.architecture}a" if self.api == CUDA else self.architecture
        return self.api == VULKAN or own == architecture


@dataclass(frozen=True)
class Present:
    """A GPU of this machine."""

    name: str
    """The name as the driver spells it."""
    info: GpuInfo
    is_software: bool = False
    number: int = 0
    """The position among CUDA's or HIP's devices, as in PyTorch's `cuda:1`."""
