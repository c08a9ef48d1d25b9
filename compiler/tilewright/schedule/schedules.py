"""How a contraction is blocked. A schedule says nothing about what is computed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from tilewright.mlir import attributes, ir

PANEL = 16
"""Columns in a panel of packed weights: a cache line of f32, and whole vectors on every target."""

JOBS_PER_WORKER = 8
"""With this many, a worker that wakes late or shares its core costs little."""

UNROLL = 4
"""Steps of K in a round of a full tile's loop. So many hide the loop's own instructions."""

LINES_AHEAD = 16
"""For each of a tile's panels. All together are about what the latency of memory needs."""

_ATTRIBUTE, _FALLBACKS = "tilewright.schedule", "tilewright.fallback_schedules"
_SWEEPS = "tilewright.sweeps"


class Access(StrEnum):
    """How the register tile reads an operand."""

    IN_PLACE = "in-place"
    STAGED = "staged"
    """From a block that is packed and widened to f32 in the worker's cache."""
    INDIRECT = "indirect"
    """In place, through a table with the address of each tap of a convolution."""
    RESIDENT = "resident"
    """From whole rows that the job computes once, and keeps in the worker's cache."""


class Form(StrEnum):
    """What the lanes of an accumulator hold."""

    OUTER = "outer"
    """Neighbouring columns. Each step adds an outer product."""
    DOT = "dot"
    """Partial sums of one element, for a right-hand side that is contiguous along K."""
    BYTES = "8-bit"
    """Neighbouring columns of quantized weights, times rows that are rounded to 8 bits."""
    HALVES = "16-bit"
    """The same, with rows of 16 bits."""
    SLICED = "sliced"
    """Neighbouring columns, over one GPU thread's share of K."""
    MATRIX = "matrix"
    """A GPU thread's fragment of a tile, as a matrix unit has it."""


class Fetch(StrEnum):
    """What is reused so little that waiting for it would show, so that tiles fetch it ahead."""

    NOTHING = "nothing"
    NEXT_ROWS = "next-rows"
    """The left-hand side of the next tile of rows."""
    NEXT_BLOCK = "next-block"
    """The right-hand side of the next block of K."""
    NEXT_PANEL = "next-panel"
    """The right-hand side of the next tile of columns. Their loop is then the outer one."""


@dataclass(frozen=True)
class Path:
    """The blocking for a range of row counts. Sizes are in elements and have BLIS's names."""

    form: Form
    lhs: Access
    rhs: Access
    mr: int
    """Rows of the register tile."""
    nr: int
    """Columns of the register tile."""
    mc: int
    """Rows of one job, at most."""
    nc: int
    """Columns of one job, at most."""
    kc: int
    """The part of K that is summed in registers at a time."""
    max_rows: int | None = None
    """The path serves up to this many rows; None is any number."""
    fetch: Fetch = Fetch.NOTHING
    jobs_per_worker: int = JOBS_PER_WORKER
    unroll: int = UNROLL
    lines_ahead: int = LINES_AHEAD
    """How far ahead a tile fetches its own right-hand side. 0 leaves that to the hardware."""
    columns_first: bool = False
    """Whether the loop over the tiles of columns is the outer one, whatever is fetched."""

    def __post_init__(self) -> None:
        sizes = (self.mc, self.mr), (self.nc, self.nr), (self.kc, self.k_unit)
        if any(block < 1 or block % unit for block, unit in sizes):
            raise ValueError(f"blocks must hold whole tiles: {self!r}")

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Path":
        kinds: dict[str, Any] = {"form": Form, "lhs": Access, "rhs": Access, "fetch": Fetch}
        typed = {key: kinds[key](x) for key, x in fields.items() if key in kinds}
        return (MatrixPath if typed["form"] is Form.MATRIX else Path)(**{**fields, **typed})

    @property
    def k_unit(self) -> int:
        """What `kc` is a multiple of. Staging and dot products read whole vectors along K."""
        return (
            1 if self.form is not Form.DOT and Access.STAGED not in (self.lhs, self.rhs) else PANEL
        )

    @property
    def takes_rows_in_turn(self) -> bool:
        """For resident rows: whether a job has many blocks of them, as the weights stay in L2."""
        return self.lhs is Access.RESIDENT and self.fetch is Fetch.NEXT_ROWS

    @property
    def condition(self) -> str:
        return "any rows" if self.max_rows is None else f"rows <= {self.max_rows}"

    def __str__(self) -> str:
        return (
            f"{self.condition}: {self.mr}x{self.nr} {self.form} tile, "
            f"{self.mc}x{self.nc}x{self.kc} block, lhs {self.lhs}, rhs {self.rhs}"
        ) + self._details

    @property
    def _details(self) -> str:
        details = {
            "rows in turn": self.takes_rows_in_turn,
            "columns first": self.columns_first,
            f"unrolled by {self.unroll}": self.unroll != UNROLL,
            f"{self.lines_ahead} lines ahead": self.lines_ahead != LINES_AHEAD,
        }
        return "".join(f", {text}" for text, is_set in details.items() if is_set)


@dataclass(frozen=True, kw_only=True)
class MatrixPath(Path):
    """On a GPU's matrix units. The register tile is a subgroup's.

    If a job has more subgroups than register tiles, those with the same tile share out K.
    """

    unit: str
    """A name from `MATRIX_UNITS`."""
    stages: int
    """Blocks of K that shared memory holds: one is multiplied while the next ones arrive."""
    resident: int = 1
    """Workgroups that must fit one core's registers together."""


@dataclass(frozen=True)
class Schedule:
    paths: tuple[Path, ...]
    """By ascending `max_rows`. The kernel takes the first that fits; the last takes the rest."""

    def record(self, op: ir.Operation) -> None:
        attributes.put(op, _ATTRIBUTE, [asdict(path) for path in self.paths])

    @staticmethod
    def of(op: ir.Operation) -> "Schedule | None":
        if _ATTRIBUTE not in op.attributes:
            return None
        return Schedule(tuple(map(Path.from_fields, attributes.get(op, _ATTRIBUTE))))


@dataclass(frozen=True)
class Sweep:
    """The schedule of a kernel that makes one pass over memory. It is its function's attribute."""

    vectors: int = 0
    """That a round of the outer loop takes together. 0 chooses by the length of the loop."""
    jobs_per_worker: int = JOBS_PER_WORKER

    @staticmethod
    def of(function: ir.Operation, position: int) -> "Sweep":
        """For the CPU at this position among the targets."""
        return Sweep(**(attributes.get(function, _SWEEPS) or {}).get(f"cpu{position}", {}))

    def record(self, function: ir.Operation, position: int) -> None:
        others = attributes.get(function, _SWEEPS) or {}
        attributes.put(function, _SWEEPS, others | {f"cpu{position}": asdict(self)})


def record_schedules(op: ir.Operation, schedules: Sequence[Schedule]) -> None:
    """One for the operation's processor, and one for each fallback."""
    first, *others = schedules
    first.record(op)
    if others:
        attributes.put(op, _FALLBACKS, [list(map(asdict, each.paths)) for each in others])


def schedules_of(op: ir.Operation) -> list[Schedule]:
    first, others = Schedule.of(op), attributes.get(op, _FALLBACKS) or []
    assert first is not None
    return [first, *(Schedule(tuple(map(Path.from_fields, paths))) for paths in others)]
