"""The table of the CPUs' multiplying instructions.

The heuristics, the cost model and the kernel generator all read these rows. To add an instruction,
add its row here, list it in the vector units that have it, and if its `emitter` is new, add that
function to `codegen.cpu.multipliers`.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Microkernel:
    """Adds one broadcast word of a row, times a vector of columns, to a vector of accumulators."""

    emitter: str
    lhs: str
    rhs: tuple[str, ...]
    """The types of weights that it serves. Narrower integers are unpacked to its own first."""
    accumulator: str
    steps: int
    """Of K that a lane covers. Both operands must have so many steps packed into each word."""
    products: int
    """Its throughput: the multiply-adds in a lane, per multiplying instruction."""
    intrinsic: str | None = None
    """LLVM's. Without one, any CPU can run it."""
    widening: str | None = None
    """The intrinsic that adds up the pairs of i16 that the first leaves."""
    is_unsigned: bool = False
    """Whether it reads integer weights without a sign."""
    may_saturate: bool = False
    """Whether two neighbours in a row must sum to 128 at most: 255 times that fits 16 bits."""
    temporaries: int = 0
    """The registers that it needs beside its operands and accumulators."""


FMA = Microkernel("fma", "f32", ("f32",), "f32", steps=1, products=1)
_BF16_DOT = Microkernel("dot", "bf16", ("bf16",), "f32", steps=2, products=2)
_BYTE_DOT = Microkernel("dot", "i8", ("i8", "i4"), "i32", steps=4, products=4)

VDPBF16PS, BFDOT = "llvm.x86.avx512bf16.dpbf16ps.512", "llvm.aarch64.neon.bfdot"
FMLAL, SDOT = "llvm.aarch64.neon.fmlal", "llvm.aarch64.neon.sdot"
VPDPBUSD = {bits: f"llvm.x86.avx512.vpdpbusd.{bits}" for bits in (256, 512)}
VPMADDUBSW = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}
VPMADDWD = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}


def _x86_integers(bits: int) -> list[Microkernel]:
    dot = replace(_BYTE_DOT, intrinsic=VPDPBUSD[bits], is_unsigned=True)
    pairs = replace(
        dot, emitter="pairs", intrinsic=VPMADDUBSW[bits], widening=VPMADDWD[bits], temporaries=2
    )
    return [
        dot,
        # A group of K puts 16 products of at most 15 and 127 in a lane, which 16 bits can hold.
        replace(pairs, rhs=("i4",), accumulator="i16"),
        replace(pairs, rhs=("i8",), products=2, may_saturate=True),
        Microkernel("pairs", "i16", ("i8",), "i32", 2, 2, VPMADDWD[bits], is_unsigned=True),
    ]


MICROKERNELS = (
    FMA,
    replace(_BF16_DOT, intrinsic=VDPBF16PS),
    replace(_BF16_DOT, intrinsic=BFDOT),
    Microkernel("halves", "f16", ("f16",), "f32", steps=1, products=1, intrinsic=FMLAL),
    *_x86_integers(512),
    *_x86_integers(256),
    replace(_BYTE_DOT, intrinsic=SDOT),
    replace(_BYTE_DOT, emitter="shifts", products=1, temporaries=2),
)
"""Of those for the same types, the first that a CPU has is its best."""
