"""The table of GPUs. Tile sizes are computed from these numbers; see `tiling.gpu_heuristics`."""

from dataclasses import dataclass, fields, replace

from tilewright.targets.table import KIB
from tilewright_runtime.gpus.description import CUDA, HIP, VULKAN, GpuInfo

THREADS = 256
"""In a workgroup of any of our kernels."""
QUAD = 4
"""The elements that a thread moves at a time: 16 bytes of f32."""
WORKGROUP_BYTES = 32 * KIB
"""No kernel of ours needs more."""


@dataclass(frozen=True)
class MatrixUnit:
    instruction: str
    layouts: tuple[str, ...]
    """IREE's names for its shapes that multiply f16 or bf16 and sum in f32."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layouts", tuple(self.layouts))  # an attribute gives a list


@dataclass(frozen=True)
class Gpu(GpuInfo):
    cores: int = 32
    """Multiprocessors or compute units, of a family's common member. Vulkan does not tell."""
    is_software: bool = False
    """Such a device takes far longer to load a long kernel than to run a short one."""
    matrix_unit: MatrixUnit | None = None
    isa: str = "spirv:v1.6,cap:Shader"
    """The version of the instruction set, in IREE's spelling."""

    @property
    def info(self) -> GpuInfo:
        """What a device must offer."""
        return GpuInfo(**{each.name: getattr(self, each.name) for each in fields(GpuInfo)})


def _shapes(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}_{element}" for name in names for element in ("F16", "BF16"))


MMA_SYNC = MatrixUnit("mma.sync", _shapes("NV_MMA_SYNC_F32_16x8x16"))
MFMA = MatrixUnit("MFMA", _shapes("MFMA_F32_16x16x16", "MFMA_F32_32x32x8"))
WMMA = MatrixUnit("WMMA", _shapes("WMMAR3_F32_16x16x16"))


def _cuda(architecture: str, cores: int, ptx: int) -> Gpu:
    """With the least workgroup memory of them all, so that a file runs on every later GPU."""
    return Gpu(
        CUDA, architecture, 32, 99 * KIB, cores=cores, matrix_unit=MMA_SYNC, isa=f"+ptx{ptx}"
    )


def _hip(architecture: str, subgroup_size: int, cores: int, unit: MatrixUnit) -> Gpu:
    return Gpu(HIP, architecture, subgroup_size, 64 * KIB, cores=cores, matrix_unit=unit, isa="")


def _vulkan(architecture: str, subgroup_size: int, kib: int) -> Gpu:
    """Drivers allow a buffer of 1 GiB or more. Vulkan grants less workgroup memory than CUDA."""
    return Gpu(VULKAN, architecture, subgroup_size, kib * KIB, buffer_bytes=1 << 30)


GPUS = {
    gpu.name: gpu
    for gpu in (
        _cuda("sm_80", 108, ptx=76),
        _cuda("sm_86", 68, ptx=76),
        _cuda("sm_89", 76, ptx=78),
        _cuda("sm_90", 132, ptx=80),
        _hip("gfx942", 64, 304, MFMA),
        _hip("gfx1100", 32, 96, WMMA),
        *(_vulkan(each, 32, 48) for each in ("turing", "ampere", "ada")),
        *(_vulkan(each, 64, 32) for each in ("rdna2", "rdna3", "rdna4")),
        # As Mesa 22.3 has it on a CPU with AVX2. Such a file runs on later releases too.
        replace(
            _vulkan("lavapipe", 8, 32), buffer_bytes=128 << 20, loop_rounds=65535, is_software=True
        ),
    )
}
"""By the name that `--target` takes."""
