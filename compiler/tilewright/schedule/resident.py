"""Schedules in which a job keeps whole rows in its scratch, and constant weights stream past.

The rows are computed once for all of K, so a norm or a rounding to integers can be part of that.
"""

import math
from dataclasses import dataclass

from tilewright.core.storage.codes import GROUP
from tilewright.core.storage.quantization import Quantization
from tilewright.schedule.cpu_variants import Fetch, PackedOnce, RowType
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Cpu, VectorUnit

# One row has at most this many vectors of sums. This many panels at once get all that memory
# gives, and each takes a register for its address.
_VECTORS_IN_A_ROW, _STREAMS = 8, 4
# One row's sums wait in L1 until the whole job's are done.
_ROW_COLUMNS = 4096
# In jobs of this size, a worker that falls behind costs little, and so does each job's start.
_ROW_JOB_WEIGHTS = 1 << 20
# A weight that serves fewer rows than this comes from memory too often.
_LEAST_ROWS = 24
_MAX_ROWS = 288


def group_words(per_word: int) -> int:
    """A group of rounded values is followed by two words: its scale and its offset."""
    return GROUP // per_word + 2


@dataclass(frozen=True)
class ResidentRows:
    row_type: RowType
    depth: int

    @property
    def words(self) -> int:
        if self.row_type == "f32":
            return self.depth
        return math.ceil(self.depth / GROUP) * group_words(4 if self.row_type == "i8" else 2)

    def fitting(self, scratch_bytes: int) -> int:
        """Rows get half of the scratch, or three quarters if they would be too few."""
        room = scratch_bytes // (4 * (self.words + PANEL))
        return min(_MAX_ROWS, max(room // 2, min(_LEAST_ROWS, room * 3 // 4)))

    def one_row_path(self, vectors: VectorUnit) -> PackedOnce:
        """Memory sets the pace. Each job computes the row again, so a small product has few."""
        width, depth = min(_VECTORS_IN_A_ROW * vectors.lanes, _STREAMS * PANEL), self.depth
        columns = max(1, min(_ROW_COLUMNS, _ROW_JOB_WEIGHTS // depth) // width) * width
        return PackedOnce(1, width, 1, columns, depth, 1, jobs_per_worker=1, row_type=self.row_type)

    def many_rows_path(self, mr: int, nr: int, columns: int, scratch_bytes: int) -> PackedOnce:
        mc, nc = self.fitting(scratch_bytes) // mr * mr, math.ceil(columns / nr) * nr
        return PackedOnce(
            mr,
            nr,
            mc,
            nc,
            self.depth,
            jobs_per_worker=2,
            row_type=self.row_type,
            fetch=Fetch.NEXT_PANEL,
        )

    def can_share_weights(self, scratch_bytes: int) -> bool:
        return self.fitting(scratch_bytes) >= _LEAST_ROWS


def integer_rows(weights: Quantization, cpu: Cpu) -> RowType:
    return "i16" if weights.is_sensitive and cpu.vectors.microkernel("i16", "i8") else "i8"


def integer_tile(vectors: VectorUnit) -> tuple[int, int]:
    """Beside the accumulators, registers hold a step's words, as loaded and as unpacked."""
    microkernel = vectors.microkernel("i8")
    assert microkernel is not None
    spare = 2 + microkernel.temporaries  # the two are a mask and a broadcast
    width = max(2, PANEL // vectors.lanes, vectors.registers // 10)
    return (vectors.registers - 2 * width - spare) // width, width * vectors.lanes
