"""The table of GPUs. Tile sizes are computed from these numbers; see `schedule.gpu_heuristics`."""

from dataclasses import dataclass, fields, replace

from tilewright.targets.matrix_units import (
    MATRIX_UNITS,
    MFMA,
    MFMA_CDNA2,
    MMA,
    MMA_K8,
    WGMMA,
    WMMA_RDNA3,
    WMMA_RDNA4,
    MatrixUnit,
)
from tilewright.targets.table import KIB
from tilewright_runtime.format.gpu_info import CUDA, HIP, VULKAN, GpuInfo

THREADS = 256
"""The number of threads in a workgroup of any of our kernels."""
QUAD = 4
"""The number of elements that a thread moves at a time: 16 bytes of f32."""
WORKGROUP_BYTES = 32 * KIB
"""The most shared memory that a kernel of ours needs, unless it is for matrix units."""


@dataclass(frozen=True)
class Gpu(GpuInfo):
    cores: int = 32
    """The multiprocessors or compute units of a common chip of the family. Vulkan does not tell."""
    is_software: bool = False
    """Whether a CPU emulates it. Loading a long kernel then takes longer than running it."""
    matrix_units: tuple[str, ...] = ()
    """The names of its `MATRIX_UNITS`. The first takes any tile, and the last is the fastest."""
    isa: str = "spirv:v1.6,cap:Shader"
    """The version of the instruction set, in IREE's spelling."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "matrix_units", tuple(self.matrix_units))  # the IR gives a list

    def units_for(self, element: str) -> list[MatrixUnit]:
        """Lists the matrix units that multiply operands of this type."""
        return [x for x in map(MATRIX_UNITS.__getitem__, self.matrix_units) if element in x.types]

    @property
    def info(self) -> GpuInfo:
        """The requirements that a device must meet to run code for this GPU."""
        return GpuInfo(**{each.name: getattr(self, each.name) for each in fields(GpuInfo)})


def _cuda(architecture: str, cores: int, ptx: int, *units: MatrixUnit, kib: int = 99) -> Gpu:
    """Makes a row for CUDA. Every GPU from sm_80 on has 99 KiB of workgroup memory or more."""
    names = tuple(unit.name for unit in units)
    return Gpu(CUDA, architecture, 32, kib * KIB, cores=cores, matrix_units=names, isa=f"+ptx{ptx}")


def _hip(architecture: str, cores: int, unit: MatrixUnit) -> Gpu:
    lanes = 1 << len(unit.accumulator.lane_steps)
    return Gpu(HIP, architecture, lanes, 64 * KIB, cores=cores, matrix_units=(unit.name,), isa="")


def _vulkan(architecture: str, subgroup_size: int, kib: int) -> Gpu:
    """Makes a row for Vulkan, whose drivers allow buffers of 1 GiB, but less workgroup memory."""
    return Gpu(VULKAN, architecture, subgroup_size, kib * KIB, buffer_bytes=1 << 30)


# AMD's chips, each with its compute units.
_CDNA = {942: 304, 950: 256}
_RDNA3 = {1100: 96, 1101: 60, 1102: 32, 1103: 12, 1150: 16, 1151: 40, 1152: 8, 1153: 4}
_RDNA4 = {1200: 32, 1201: 64}

GPUS = {
    gpu.name: gpu
    for gpu in (
        _cuda("sm_75", 40, 76, MMA_K8, kib=64),
        _cuda("sm_80", 108, 76, MMA),
        _cuda("sm_86", 68, 76, MMA),
        _cuda("sm_89", 76, 78, MMA),
        _cuda("sm_90", 132, 80, MMA),
        _cuda("sm_90a", 132, 80, MMA, WGMMA, kib=227),
        _cuda("sm_100", 148, 86, MMA),
        _cuda("sm_120", 84, 87, MMA),
        _hip("gfx90a", 104, MFMA_CDNA2),
        *(_hip(f"gfx{chip}", cores, MFMA) for chip, cores in _CDNA.items()),
        *(_hip(f"gfx{chip}", cores, WMMA_RDNA3) for chip, cores in _RDNA3.items()),
        *(_hip(f"gfx{chip}", cores, WMMA_RDNA4) for chip, cores in _RDNA4.items()),
        *(_vulkan(each, 32, 48) for each in ("turing", "ampere", "ada")),
        *(_vulkan(each, 64, 32) for each in ("rdna2", "rdna3", "rdna4")),
        # These are the limits of Mesa 22.3 on a CPU with AVX2. Later releases run such a file too.
        replace(
            _vulkan("lavapipe", 8, 32), buffer_bytes=128 << 20, loop_rounds=65535, is_software=True
        ),
    )
}
"""The GPUs, by the name that `--target` takes."""
