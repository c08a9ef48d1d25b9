"""The target table. Every tile size is computed from these numbers; see `schedule/`."""

from dataclasses import dataclass, replace

from tilewright.targets.microkernels import (
    BFDOT,
    BFMMLA,
    FMA,
    FMA_OF_DOUBLES,
    FMLAL,
    MICROKERNELS,
    NARROW_TERMS,
    SDOT,
    SMMLA,
    TDPBF16PS,
    TDPBUSD,
    VDPBF16PS,
    VPDPBUSD,
    VPMADDUBSW,
    VPMADDWD,
    Microkernel,
)

KIB = 1024
CACHE_LINE = 64
LINE_OF_F32 = CACHE_LINE // 4

MAX_SCRATCH_BYTES = 1 << 20
"""The most scratch for a worker. Stock IREE grants only the size of the machine's L2, so larger
blocks, which gain nothing, would only make a program run on fewer machines."""


@dataclass(frozen=True)
class VectorUnit:
    name: str
    lanes: int
    """The number of f32 elements in a register."""
    registers: int
    instructions: tuple[str, ...] = ()
    """LLVM's intrinsics for the unit's microkernels, beside plain multiply-adds."""

    def __post_init__(self) -> None:
        if self.lanes not in (4, 8, 16) or self.registers < 16:
            raise ValueError(f"no kernel fits {self}")

    @property
    def microkernels(self) -> list[Microkernel]:
        return [x for x in MICROKERNELS if x.intrinsic in (None, *self.instructions)]

    def microkernel(self, lhs: str, rhs: str | None = None) -> Microkernel | None:
        """Returns the best microkernel for one word of these types. `rhs` defaults to `lhs`."""
        rows = (x for x in self.microkernels if x.words == 1)
        return next((x for x in rows if x.lhs == lhs and (rhs or lhs) in x.rhs), None)

    def for_pairs(self) -> Microkernel:
        """Returns the best microkernel for operands whose words hold two bf16."""
        return next((x for x in self.microkernels if x.lhs == "bf16"), FMA)

    def for_bytes(self, narrow_terms: int = NARROW_TERMS) -> Microkernel:
        """Returns the best one for int8 weights, `narrow_terms` of whose products fit 16 bits."""
        rows = (x for x in self.microkernels if "i8" in x.rhs and not x.is_unsigned)
        return next(x for x in rows if x.narrow_terms <= narrow_terms)

    def adding(self, *instructions: str) -> "VectorUnit":
        return replace(self, instructions=(*self.instructions, *instructions))


AVX512 = VectorUnit("AVX-512", lanes=16, registers=32).adding(VPMADDUBSW[512], VPMADDWD[512])
AVX2 = VectorUnit("AVX2", lanes=8, registers=16).adding(VPMADDUBSW[256], VPMADDWD[256])
NEON = VectorUnit("NEON", lanes=4, registers=32)
AVX2_VNNI = AVX2.adding(VPDPBUSD[256])
AVX512_VNNI = AVX512.adding(VPDPBUSD[512])
AVX512_BF16 = AVX512_VNNI.adding(VDPBF16PS)
AMX = AVX512_BF16.adding(TDPBF16PS, TDPBUSD)
NEON_DOT = NEON.adding(SDOT)
NEON_FML = NEON_DOT.adding(FMLAL)
NEON_BF16 = NEON_FML.adding(BFDOT)
NEON_MMLA = NEON_BF16.adding(BFMMLA, SMMLA)


@dataclass(frozen=True)
class Cpu:
    architecture: str
    vectors: VectorUnit
    l2_bytes: int
    """The size of one core's L2 cache. A family takes that of its smallest common member."""
    widening_stalls_fma: bool = True
    """Whether converting f16 to f32 occupies a pipe that the multiply-adds need."""
    prefetch_fills_l1: bool = False
    """Whether a prefetch that aims at L2 takes room in L1 as well."""
    subnormals_stall_fma: bool = False
    """Whether a multiply-add with a subnormal operand or result needs a microcode assist."""
    has_fast_gathers: bool = True
    """Whether a gather takes about a cycle for each lane, as opposed to running from microcode."""

    def __post_init__(self) -> None:
        if self.l2_bytes < 32 * KIB:
            raise ValueError(f"an L2 cache of {self.l2_bytes} bytes is too small to block for")

    def for_accumulators(self, of: str) -> "Cpu":
        """Counts lanes and caches in this type's elements, as if those had four bytes.

        So the schedules and the generators for f32 serve f64. Two registers of NEON act as one.
        """
        if of != FMA_OF_DOUBLES.accumulator:
            return self
        lanes = max(4, self.vectors.lanes // 2)
        registers = self.vectors.registers * self.vectors.lanes // (2 * lanes)
        unit = replace(self.vectors, lanes=lanes, registers=registers)
        l2_bytes = max(32 * KIB, min(self.l2_bytes, MAX_SCRATCH_BYTES) // 2)
        return replace(self, vectors=unit, l2_bytes=l2_bytes, subnormals_stall_fma=False)


def _intel(vectors: VectorUnit, l2_kib: int) -> Cpu:
    return Cpu("x86_64", vectors, l2_kib * KIB, subnormals_stall_fma=True)


def _amd(vectors: VectorUnit, l2_kib: int) -> Cpu:
    return Cpu(
        "x86_64",
        vectors,
        l2_kib * KIB,
        widening_stalls_fma=False,
        prefetch_fills_l1=True,
        has_fast_gathers=False,
    )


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
    "sapphirerapids": _intel(AMX, 2048),
    "emeraldrapids": _intel(AMX, 2048),
    "graniterapids": _intel(AMX, 2048),
    "znver1": _amd(AVX2, 512),
    "znver2": _amd(AVX2, 512),
    "znver3": _amd(AVX2, 512),
    "znver4": _amd(AVX512_BF16, 1024),
    "znver5": _amd(AVX512_BF16, 1024),
    "cortex-a72": _arm(256),
    "cortex-a76": _arm(256, NEON_DOT),
    "neoverse-n1": _arm(512, NEON_DOT),
    "neoverse-n2": _arm(512, NEON_MMLA),
    "neoverse-v1": _arm(1024, NEON_MMLA),
    "neoverse-v2": _arm(1024, NEON_MMLA),
}
"""The CPUs, by LLVM's name for each."""
