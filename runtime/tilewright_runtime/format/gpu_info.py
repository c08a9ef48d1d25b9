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

CUDA_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120")
HIP_ARCHITECTURES = (
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102", "gfx1103"),
    *("gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1200", "gfx1201"),
)
"""The compiler's targets, from the oldest. A refusal advises one, with no compiler to ask."""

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

    @property
    def best_target(self) -> str | None:
        """The newest target that this device runs, if there is any."""
        if self.api == VULKAN:
            return VULKAN
        known = CUDA_ARCHITECTURES if self.api == CUDA else HIP_ARCHITECTURES
        return next((f"{self.api}:{x}" for x in reversed(known) if self._runs(x)), None)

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
        """CUDA's driver compiles PTX for any later GPU, unless its name ends in `a`.

        HIP gets machine code.
        """
        if self.api == CUDA and not architecture.endswith("a"):
            return int(self.architecture[3:]) >= int(architecture[3:])
        own = f"{self.architecture}a" if self.api == CUDA else self.architecture
        return self.api == VULKAN or own == architecture


@dataclass(frozen=True)
class Present:
    """A GPU of this machine."""

    name: str
    """As its driver spells it."""
    info: GpuInfo
    is_software: bool = False
    number: int = 0
    """Among CUDA's or HIP's devices, as in PyTorch's `cuda:1`."""
