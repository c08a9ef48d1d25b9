"""What the heuristics know of a contraction on a CPU, and the register tile that follows."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from tilewright.schedule.padded_images import PaddedImage
from tilewright.schedule.roles import THIN
from tilewright.schedule.schedules import PANEL
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import FMA, Microkernel
from tilewright.weights.quantization import Quantization

# Two multiply-add pipes with a latency of four cycles need this many independent accumulators.
CHAINS = 8
# Rows a multiple of 4 KiB apart share a set of L1, so no more than this many are read in place.
MAX_TILE_ROWS = L1_WAYS = 8


class Order(Enum):
    """The direction in which an operand is contiguous in memory, unless it is packed in panels."""

    PACKED = auto()
    ALONG_K = auto()
    ACROSS_K = auto()


@dataclass(frozen=True)
class Side:
    extent: int | None
    """The operand's size along M or N, or None if that is dynamic."""
    order: Order
    is_word: bool
    """Whether a tile can multiply its elements as they are: f32, packed words, or Arm's f16."""
    is_float8: bool = False
    """Whether the elements are float8, which widens slowly and so is packed for many rows."""

    @property
    def is_ready(self) -> bool:
        return self.order is Order.PACKED and self.is_word


@dataclass(frozen=True)
class Traits:
    lhs: Side
    rhs: Side
    depth: int | None
    """The size K, or None if it is dynamic."""
    run: int | None = None
    """The steps of K at each tap of a convolution, or None for a matmul."""
    quantization: Quantization | None = None
    """The quantization of the right-hand side, if it is stored as quantized weights."""
    in_words: bool = False
    """Whether a step of K is a word with two bf16 or four bytes."""
    is_f16: bool = False
    """Whether both operands are f16, which some Arm CPUs multiply without widening them."""
    narrow_terms: int | None = None
    """The number of products that can be added in 16 bits, or None unless both sides are bytes."""
    image: PaddedImage | None = None
    """The padded image as which a convolution of stride 1 can read its input."""
    is_f64: bool = False

    def tile(self, vectors: VectorUnit, whole_lines: bool = False) -> tuple[int, int]:
        """Chooses MR and NR. Results of bytes or bf16 mostly narrow, several vectors into one.

        With `whole_lines`, a row of the tile has a multiple of that many, so that the epilogue
        stores whole cache lines. With few rows, such a tile wastes more at the edge than it saves.
        """
        row = self.microkernel(vectors).on_vectors
        return register_tile(vectors, self.rhs.extent, row, row.steps if whole_lines else 1)

    def microkernel(self, vectors: VectorUnit) -> Microkernel:
        if self.narrow_terms is not None:
            return vectors.for_bytes(self.narrow_terms)
        return vectors.for_pairs() if self.in_words else FMA


def register_tile(
    vectors: VectorUnit, columns: int | None, row: Microkernel = FMA, multiple: int = 1
) -> tuple[int, int]:
    """Chooses MR and NR with the fewest cycles for each result, in loads and multiply-adds.

    The vectors in a row are a `multiple` of this number, if the registers allow that.
    """

    def rows(width: int) -> int:
        # Besides the accumulators, registers hold one step's vectors and two broadcasts.
        operands = row.words * width + 2 if row.narrow_terms else width + 2
        return min(L1_WAYS, (vectors.registers - operands - row.temporaries) // width)

    def cycles_per_row(width: int) -> float:
        def tile(used: int) -> float:
            return max(rows(width) * used, rows(width) + used, CHAINS) if used else 0

        needed = math.ceil((columns or 0) / vectors.lanes) or CHAINS * width
        whole, rest = divmod(needed, width)
        return (whole * tile(width) + tile(rest)) / (rows(width) * needed)

    per_panel = PANEL // vectors.lanes
    widths = [width for width in range(per_panel, 5, per_panel) if rows(width) >= THIN]
    widths = widths or [per_panel // 2]  # a panel of f64 is too wide for 16 registers
    widths = [width for width in widths if width % multiple == 0] or widths
    best = min(widths, key=lambda w: (round(cycles_per_row(w), 2), -w * rows(w), -rows(w)))
    return rows(best), best * vectors.lanes


def fit(block: int, extent: int | None, unit: int) -> int:
    """Evens out blocks: the least multiple of `unit` that needs no more of them than `block`."""
    if extent is None:
        return block
    parts = max(1, math.ceil(extent / block))
    return max(1, math.ceil(extent / parts / unit)) * unit
