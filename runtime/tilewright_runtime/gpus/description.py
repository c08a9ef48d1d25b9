"""What code needs of a GPU, or what a GPU offers."""

from __future__ import annotations

from dataclasses import dataclass

CUDA, HIP, VULKAN = "cuda", "hip", "vulkan"
TITLES = {CUDA: "CUDA", HIP: "HIP", VULKAN: "Vulkan"}

FEATURES = (
    *("fp64", "fp16", "int64", "int16", "int8"),
    *("storage16", "storage8", "subgroup_shuffle", "subgroup_arithmetic"),
)
"""What Vulkan leaves optional. CUDA and HIP have them all."""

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
    """Such as `sm_86` or `gfx942`. For Vulkan it is only a name: the other fields decide."""
    subgroup_size: int
    workgroup_bytes: int
    workgroup_threads: int = 1024
    features: tuple[str, ...] = FEATURES
    buffer_bytes: int = UNLIMITED
    loop_rounds: int = UNLIMITED
    """After so many, an old lavapipe leaves any loop, and says nothing."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))  # JSON gives a list

    @property
    def name(self) -> str:
        return f"{self.api}:{self.architecture}"

    def shortcomings(self, needed: GpuInfo) -> list[str]:
        """Why this device cannot run code that was built for `needed`."""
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
        """CUDA's driver compiles PTX for any later GPU. HIP gets machine code."""
        if self.api == CUDA:
            return int(self.architecture[3:]) >= int(architecture[3:])
        return self.api == VULKAN or self.architecture == architecture


@dataclass(frozen=True)
class Present:
    """A GPU of this machine."""

    name: str
    """As its driver spells it."""
    info: GpuInfo
    is_software: bool = False
