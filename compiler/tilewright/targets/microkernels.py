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
    narrow_terms: int = 0
    """The products of bytes that it adds in 16 bits. The weights must keep that sum in range."""
    words: int = 1
    """The consecutive words along K that it takes at once."""
    single: "Microkernel | None" = None
    """With several `words`: the microkernel for what is too small for them."""

    @property
    def on_vectors(self) -> "Microkernel":
        """Itself, or what stands in for a matrix unit."""
        return self.single if self.single and self.emitter == "squares" else self


NARROW_TERMS = 4
"""The most that any row has."""

TILE_ROWS = 16
"""In a register of a matrix unit. A row has as many words."""

FMA = Microkernel("fma", "f32", ("f32",), "f32", steps=1, products=1)
FMA_OF_DOUBLES = Microkernel("fma", "f64", ("f64",), "f64", steps=1, products=1)
_BF16_DOT = Microkernel("dot", "bf16", ("bf16",), "f32", steps=2, products=2)
_BYTE_DOT = Microkernel("dot", "i8", ("i8", "i4"), "i32", steps=4, products=4)

VDPBF16PS, BFDOT = "llvm.x86.avx512bf16.dpbf16ps.512", "llvm.aarch64.neon.bfdot"
FMLAL, SDOT = "llvm.aarch64.neon.fmlal", "llvm.aarch64.neon.sdot"
BFMMLA, SMMLA = "llvm.aarch64.neon.bfmmla", "llvm.aarch64.neon.smmla"
TDPBF16PS, TDPBUSD = "llvm.x86.tdpbf16ps", "llvm.x86.tdpbusd"
VPDPBUSD = {bits: f"llvm.x86.avx512.vpdpbusd.{bits}" for bits in (256, 512)}
VPMADDUBSW = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}
VPMADDWD = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}


def _x86_bytes(bits: int) -> list[Microkernel]:
    """For activations without a sign, and weights with one."""
    dot = replace(_BYTE_DOT, lhs="u8", rhs=("i8",), intrinsic=VPDPBUSD[bits])
    pairs = replace(dot, emitter="pairs", intrinsic=VPMADDUBSW[bits], widening=VPMADDWD[bits])
    pairs = replace(pairs, products=2, narrow_terms=2, temporaries=2)
    return [
        dot,
        # Two words share one widening, so three multiplying instructions do the work of four.
        replace(pairs, emitter="quads", products=3, narrow_terms=4, words=2, single=pairs),
        pairs,
        Microkernel("pairs", "u8", ("i8",), "i32", 2, 2, VPMADDWD[bits], temporaries=2),
    ]


def _two_by_two(single: Microkernel, intrinsic: str) -> Microkernel:
    """Arm's matrix instructions take two words of two rows and of two columns."""
    doubled = replace(single, products=2 * single.products, words=2, single=single)
    return replace(doubled, emitter="two_by_two", intrinsic=intrinsic)


def _squares(single: Microkernel, intrinsic: str) -> Microkernel:
    """AMX takes 16 words of 16 rows in 16 cycles, in which two pipes run 32 vector instructions."""
    whole = replace(single, products=TILE_ROWS // 2 * single.products, words=TILE_ROWS)
    return replace(whole, emitter="squares", intrinsic=intrinsic, single=single)


def _x86_integers(bits: int) -> list[Microkernel]:
    """For activations with a sign, and weights without one."""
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
    FMA_OF_DOUBLES,
    _squares(replace(_BF16_DOT, intrinsic=VDPBF16PS), TDPBF16PS),
    replace(_BF16_DOT, intrinsic=VDPBF16PS),
    _two_by_two(replace(_BF16_DOT, intrinsic=BFDOT), BFMMLA),
    replace(_BF16_DOT, intrinsic=BFDOT),
    Microkernel("halves", "f16", ("f16",), "f32", steps=1, products=1, intrinsic=FMLAL),
    _squares(_x86_bytes(512)[0], TDPBUSD),
    *_x86_bytes(512),
    *_x86_bytes(256),
    *_x86_integers(512),
    *_x86_integers(256),
    _two_by_two(replace(_BYTE_DOT, intrinsic=SDOT), SMMLA),
    replace(_BYTE_DOT, intrinsic=SDOT),
    replace(_BYTE_DOT, emitter="shifts", products=1, temporaries=2),
)
"""Of those for the same types, the first that a CPU has is its best."""
