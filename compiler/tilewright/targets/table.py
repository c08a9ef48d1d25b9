"""The target table. Every tile size is computed from these numbers; see `tiling.heuristics`."""

from dataclasses import dataclass, replace

KIB = 1024
CACHE_LINE = 64
LINE_OF_F32 = CACHE_LINE // 4


@dataclass(frozen=True)
class VectorUnit:
    name: str
    lanes: int
    """f32 elements in a register."""
    registers: int
    bf16_dot: str | None = None
    """LLVM's intrinsic that adds two products of bf16 to each f32 lane."""
    byte_dot: str | None = None
    """The one that adds four products of bytes to each i32 lane."""
    byte_pairs: str | None = None
    """The one that sums two products of bytes in each i16 lane."""
    half_pairs: str | None = None
    """The one that sums two products of i16 in each i32 lane."""
    f16_fma: str | None = None
    """The one that adds products of f16 to f32 lanes. With a 2, it takes the upper half."""

    def __post_init__(self) -> None:
        if self.lanes not in (4, 8, 16) or self.registers < 16:
            raise ValueError(f"no kernel fits {self}")


AVX512 = VectorUnit(
    "AVX-512",
    lanes=16,
    registers=32,
    byte_pairs="llvm.x86.avx512.pmaddubs.w.512",
    half_pairs="llvm.x86.avx512.pmaddw.d.512",
)
AVX2 = VectorUnit(
    "AVX2",
    lanes=8,
    registers=16,
    byte_pairs="llvm.x86.avx2.pmadd.ub.sw",
    half_pairs="llvm.x86.avx2.pmadd.wd",
)
NEON = VectorUnit("NEON", lanes=4, registers=32)
AVX2_VNNI = replace(AVX2, byte_dot="llvm.x86.avx512.vpdpbusd.256")
AVX512_VNNI = replace(AVX512, byte_dot="llvm.x86.avx512.vpdpbusd.512")
AVX512_BF16 = replace(AVX512_VNNI, bf16_dot="llvm.x86.avx512bf16.dpbf16ps.512")
NEON_DOT = replace(NEON, byte_dot="llvm.aarch64.neon.sdot")
NEON_FML = replace(NEON_DOT, f16_fma="llvm.aarch64.neon.fmlal")
NEON_BF16 = replace(NEON_FML, bf16_dot="llvm.aarch64.neon.bfdot")


@dataclass(frozen=True)
class Cpu:
    architecture: str
    vectors: VectorUnit
    l2_bytes: int
    """Of one core. A family takes the size of its smallest common member."""
    widening_stalls_fma: bool = True
    """Whether converting f16 to f32 occupies a pipe that the multiply-adds need."""
    prefetch_fills_l1: bool = False
    """Whether a prefetch that aims at L2 takes room in L1 as well."""

    def __post_init__(self) -> None:
        if self.l2_bytes < 32 * KIB:
            raise ValueError(f"an L2 cache of {self.l2_bytes} bytes is too small to block for")


def _intel(vectors: VectorUnit, l2_kib: int) -> Cpu:
    return Cpu("x86_64", vectors, l2_kib * KIB)


def _amd(vectors: VectorUnit, l2_kib: int) -> Cpu:
    return Cpu("x86_64", vectors, l2_kib * KIB, widening_stalls_fma=False, prefetch_fills_l1=True)


def _arm(l2_kib: int, vectors: VectorUnit = NEON) -> Cpu:
    return Cpu("aarch64", vectors, l2_kib * KIB)


CPUS = {
    "x86-64-v3": _intel(AVX2, 256),
    "x86-64-v4": _intel(AVX512, 1024),
    "haswell": _intel(AVX2, 256),
    "broadwell": _intel(AVX2, 256),
    "skylake": _intel(AVX2, 256),
    "alderlake": _intel(AVX2_VNNI, 1280),
    "raptorlake": _intel(AVX2_VNNI, 1280),
    "skylake-avx512": _intel(AVX512, 1024),
    "cascadelake": _intel(AVX512_VNNI, 1024),
    "cooperlake": _intel(AVX512_BF16, 1024),
    "icelake-client": _intel(AVX512_VNNI, 512),
    "icelake-server": _intel(AVX512_VNNI, 1280),
    "tigerlake": _intel(AVX512_VNNI, 1280),
    "sapphirerapids": _intel(AVX512_BF16, 2048),
    "emeraldrapids": _intel(AVX512_BF16, 2048),
    "graniterapids": _intel(AVX512_BF16, 2048),
    "znver1": _amd(AVX2, 512),
    "znver2": _amd(AVX2, 512),
    "znver3": _amd(AVX2, 512),
    "znver4": _amd(AVX512_BF16, 1024),
    "znver5": _amd(AVX512_BF16, 1024),
    "cortex-a72": _arm(256),
    "cortex-a76": _arm(256, NEON_DOT),
    "neoverse-n1": _arm(512, NEON_DOT),
    "neoverse-n2": _arm(512, NEON_BF16),
    "neoverse-v1": _arm(1024, NEON_BF16),
    "neoverse-v2": _arm(1024, NEON_BF16),
}
"""By LLVM's name."""
