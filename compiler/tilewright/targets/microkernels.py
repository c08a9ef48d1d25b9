"""The table of the CPUs' multiplying instructions.

The heuristics, the cost model and the kernel generator all read these rows. To add an instruction,
add its row here, list it in the vector units that have it, and if its `emitter` is new, add that
function to `codegen.cpu.multipliers`, or for a matrix unit a module to `matrix_tiles`.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Microkernel:
    """An instruction that adds a broadcast word of a row, times columns, to accumulators."""

    emitter: str
    lhs: str
    rhs: tuple[str, ...]
    """The types of weights that it serves. Narrower integers are first unpacked to its own type."""
    accumulator: str
    steps: int
    """The steps of K that a lane covers, which both operands must have packed into each word."""
    products: int
    """The throughput, as multiply-adds in a lane for each multiplying instruction."""
    intrinsic: str | None = None
    """The name of LLVM's intrinsic, or None for plain arithmetic that any CPU can run."""
    widening: str | None = None
    """A second intrinsic, which adds up the pairs of i16 that the first leaves."""
    is_unsigned: bool = False
    """Whether the instruction reads integer weights as unsigned."""
    may_saturate: bool = False
    """Whether two neighbours in a row must sum to 128 at most: 255 times that fits 16 bits."""
    temporaries: int = 0
    """The number of registers that it needs beside its operands and accumulators."""
    narrow_terms: int = 0
    """The number of byte products that it adds in 16 bits. The weights must keep that in range."""
    words: int = 1
    """The number of consecutive words along K that it takes at once."""
    single: "Microkernel | None" = None
    """The microkernel that takes one word, for what is too small for several `words`."""
    is_on_matrix_unit: bool = False
    """Whether the instruction takes registers of `TILE_ROWS` rows, such as AMX tiles."""

    @property
    def on_vectors(self) -> "Microkernel":
        """This microkernel if it works on vectors, or else the vector instruction for its types."""
        return self.single if self.single and self.is_on_matrix_unit else self


NARROW_TERMS = 4
"""The largest `narrow_terms` of any microkernel."""

TILE_ROWS = 16
"""The rows in a register of a matrix unit, such as an AMX tile, and the words in each row."""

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
    """Returns x86's rows for unsigned activations and signed weights, the best first."""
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
    """Derives the row of an Arm instruction that takes two words of two rows and two columns."""
    doubled = replace(single, products=2 * single.products, words=2, single=single)
    return replace(doubled, emitter="two_by_two", intrinsic=intrinsic)


def _amx(single: Microkernel, intrinsic: str) -> Microkernel:
    """Derives an AMX row. It takes 16 words of 16 rows in the time of 32 vector instructions."""
    whole = replace(single, products=TILE_ROWS // 2 * single.products, words=TILE_ROWS)
    return replace(whole, emitter="amx", intrinsic=intrinsic, single=single, is_on_matrix_unit=True)


def _x86_integers(bits: int) -> list[Microkernel]:
    """Returns x86's rows for signed activations and unsigned weights, the best first."""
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
    _amx(replace(_BF16_DOT, intrinsic=VDPBF16PS), TDPBF16PS),
    replace(_BF16_DOT, intrinsic=VDPBF16PS),
    _two_by_two(replace(_BF16_DOT, intrinsic=BFDOT), BFMMLA),
    replace(_BF16_DOT, intrinsic=BFDOT),
    Microkernel("halves", "f16", ("f16",), "f32", steps=1, products=1, intrinsic=FMLAL),
    _amx(_x86_bytes(512)[0], TDPBUSD),
    *_x86_bytes(512),
    *_x86_bytes(256),
    *_x86_integers(512),
    *_x86_integers(256),
    _two_by_two(replace(_BYTE_DOT, intrinsic=SDOT), SMMLA),
    replace(_BYTE_DOT, intrinsic=SDOT),
    replace(_BYTE_DOT, emitter="shifts", products=1, temporaries=2),
)
"""All the microkernels. Among those for the same types, the first that a CPU has is its best."""
