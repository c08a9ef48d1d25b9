"""Schedules in which a workgroup keeps whole rows in its scratch, and constant weights stream past.

The rows are computed once for all of K, so a norm or a rounding to integers can be part of that.
"""

import math
from dataclasses import dataclass

from tilewright.schedule.cpu_variants import Fetch, PackedOnce, RowType
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Cpu, VectorUnit
from tilewright.weights.integer_formats import GROUP
from tilewright.weights.quantization import Quantization

# The tile of a single row has at most 8 vectors of accumulators, and each of its panels is a stream
# from memory. Four streams are best for weights that stay in L2, and more for those that cannot.
_VECTORS_IN_A_ROW, _STREAMS, _CACHED_WEIGHTS = 8, 4, 1 << 18
# The largest NC for a single row, whose accumulators must stay in L1 until the epilogue.
_ROW_COLUMNS = 4096
# The weights for one workgroup of a single row: enough to make its start negligible, and few enough
# that the others do not wait long for a slow worker.
_ROW_WORKGROUP_WEIGHTS = 1 << 20
# The smallest useful MC. With fewer rows, each weight is loaded from memory too often.
LEAST_ROWS = 24
_MAX_ROWS = 288


def group_words(per_word: int) -> int:
    """Counts the words of one group of rounded values, with its scale and its offset."""
    return GROUP // per_word + 2


@dataclass(frozen=True)
class PackedRows:
    row_type: RowType
    depth: int

    @property
    def words(self) -> int:
        if self.row_type == "f32":
            return self.depth
        return math.ceil(self.depth / GROUP) * group_words(4 if self.row_type == "i8" else 2)

    def fitting(self, scratch_bytes: int) -> int:
        """Returns MC: the rows in half of the scratch, or if too few, in three quarters."""
        capacity = scratch_bytes // (4 * (self.words + PANEL))
        return min(_MAX_ROWS, max(capacity // 2, min(LEAST_ROWS, capacity * 3 // 4)))

    def one_row_variant(self, vectors: VectorUnit, columns: int | None) -> PackedOnce:
        """Blocks a single row. Each workgroup computes it again, so small weights get few."""
        widest, depth = _VECTORS_IN_A_ROW * vectors.lanes, self.depth
        width = min(widest, _STREAMS * PANEL)
        if columns and columns * depth > _CACHED_WEIGHTS:
            # Take the widest tile among those that two workers can share most evenly.
            width = min(range(widest, width - 1, -2 * PANEL), key=lambda x: -columns % (2 * x))
        block = max(1, min(_ROW_COLUMNS, _ROW_WORKGROUP_WEIGHTS // depth) // width) * width
        return PackedOnce(1, width, 1, block, depth, 1, jobs_per_worker=1, row_type=self.row_type)

    def many_rows_variant(self, mr: int, nr: int, columns: int, scratch_bytes: int) -> PackedOnce:
        mc, nc = self.fitting(scratch_bytes) // mr * mr, math.ceil(columns / nr) * nr
        blocks, fetch = (mr, nr, mc, nc, self.depth), Fetch.NEXT_PANEL
        return PackedOnce(*blocks, jobs_per_worker=2, row_type=self.row_type, fetch=fetch)


def integer_rows(weights: Quantization, cpu: Cpu) -> RowType:
    return "i16" if weights.is_sensitive and cpu.vectors.microkernel("i16", "i8") else "i8"


def integer_tile(vectors: VectorUnit) -> tuple[int, int]:
    """Chooses MR and NR, leaving registers for a step's words as loaded and as unpacked."""
    microkernel = vectors.microkernel("i8")
    assert microkernel is not None
    spare = 2 + microkernel.temporaries  # the two are a mask and a broadcast
    width = max(2, PANEL // vectors.lanes, vectors.registers // 10)
    return (vectors.registers - 2 * width - spare) // width, width * vectors.lanes
