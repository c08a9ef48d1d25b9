"""Schedules in which a job keeps whole rows in its scratch, and constant weights stream past.

The rows are computed once for all of K, so a norm or a rounding to integers can be part of that.
"""

import math
from dataclasses import dataclass

from tilewright.core.storage.codes import GROUP
from tilewright.core.storage.quantization import Quantization
from tilewright.schedule.schedules import PANEL, Access, Fetch, Form, Path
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


@dataclass(frozen=True)
class ResidentRows:
    form: Form
    depth: int

    @property
    def groups(self) -> int:
        return math.ceil(self.depth / GROUP)

    @property
    def per_word(self) -> int:
        return {Form.BYTES: 4, Form.HALVES: 2}.get(self.form, 1)

    @property
    def words(self) -> int:
        """A row of integers is followed by two words for each group: its scale and its offset."""
        return self.depth if self.form is Form.OUTER else self.groups * (GROUP // self.per_word + 2)

    def fitting(self, scratch_bytes: int) -> int:
        """Rows get half of the scratch, or three quarters if they would be too few."""
        room = scratch_bytes // (4 * (self.words + PANEL))
        return min(_MAX_ROWS, max(room // 2, min(_LEAST_ROWS, room * 3 // 4)))

    def one_row_path(self, vectors: VectorUnit) -> Path:
        """Memory sets the pace. Each job computes the row again, so a small product has few."""
        width, depth = min(_VECTORS_IN_A_ROW * vectors.lanes, _STREAMS * PANEL), self.depth
        tile = self.form, Access.RESIDENT, Access.IN_PLACE, 1, width
        columns = max(1, min(_ROW_COLUMNS, _ROW_JOB_WEIGHTS // depth) // width) * width
        return Path(*tile, 1, columns, depth, 1, jobs_per_worker=1)

    def many_rows_path(self, mr: int, nr: int, columns: int, scratch_bytes: int) -> Path:
        mc, nc = self.fitting(scratch_bytes) // mr * mr, math.ceil(columns / nr) * nr
        tile = self.form, Access.RESIDENT, Access.IN_PLACE, mr, nr
        return Path(*tile, mc, nc, self.depth, fetch=Fetch.NEXT_PANEL, jobs_per_worker=2)

    def can_share_weights(self, scratch_bytes: int) -> bool:
        return self.fitting(scratch_bytes) >= _LEAST_ROWS


def integer_form(weights: Quantization, cpu: Cpu) -> Form:
    return Form.HALVES if weights.is_sensitive and cpu.vectors.half_pairs else Form.BYTES


def integer_tile(vectors: VectorUnit) -> tuple[int, int]:
    """Beside the sums, registers hold a step's words, their codes, a mask and a broadcast."""
    spare = 2 if vectors.byte_dot else 4  # a product, and the ones that widen it
    width = max(2, PANEL // vectors.lanes, vectors.registers // 10)
    return (vectors.registers - 2 * width - spare) // width, width * vectors.lanes
