"""The ways in which a CPU can block a contraction or attention."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, ClassVar, Literal

from tilewright.mlir import ir
from tilewright.schedule.schedules import PANEL, WORKGROUPS_PER_WORKER, Blocking, Schedule, recorded
from tilewright.targets.microkernels import TILE_ROWS

UNROLL = 4
"""Steps of K in a round of a full tile's loop. So many hide the loop's own instructions."""

LINES_AHEAD = 16
"""The prefetch distance in each of a tile's panels. Together they cover the latency of memory."""

SQUARES = 2 * TILE_ROWS
"""The rows and the columns that the accumulators of a matrix unit cover."""

RowType = Literal["f32", "i16", "i8"]

# How the IR and a tuning log spell the kind of variant.
_OUTER, _DOT, _SQUARES = "outer", "dot", "squares"
_FORMS: dict[RowType, str] = {"f32": _OUTER, "i16": "16-bit", "i8": "8-bit"}


class Access(StrEnum):
    """How the register tile reads an operand. The values are those of a tuning log."""

    IN_PLACE = "in-place"
    PACKED_PER_BLOCK = "staged"
    """From a copy of one block in the worker's scratch, which is packed and widened to f32."""
    INDIRECT = "indirect"
    """In place, through a table with the address of each tap of a convolution."""
    PADDED_IMAGE = "padded-image"
    """From a copy of a convolution's image in the scratch, which all its taps share."""
    PACKED_ONCE = "resident"
    """From whole rows that a workgroup computes once, and keeps in the worker's scratch."""

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Fetch(StrEnum):
    """The operand that tiles prefetch for later tiles, where it is reused too little to hide a
    miss.
    """

    NOTHING = "nothing"
    NEXT_ROWS = "next-rows"
    """The left-hand side of the next tile of rows."""
    NEXT_BLOCK = "next-block"
    """The right-hand side of the next block of K."""
    NEXT_PANEL = "next-panel"
    """The right-hand side of the next tile of columns. Their loop is then the outer one."""


@dataclass(frozen=True)
class _OnCpu(Blocking):
    jobs_per_worker: int = WORKGROUPS_PER_WORKER
    """The workgroups to aim at for each worker. Tuning logs store it by this name."""
    lines_ahead: int = LINES_AHEAD
    """How far ahead a tile prefetches its own right-hand side. 0 leaves that to the hardware."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kc % self.k_unit:
            raise ValueError(f"a block's depth must be whole vectors: {self!r}")

    @property
    def k_unit(self) -> int:
        """What `kc` is a multiple of."""
        return 1

    @property
    def takes_rows_in_turn(self) -> bool:
        """Whether a workgroup has many blocks of rows, while the weights stay in L2."""
        return False

    def to_fields(self) -> dict[str, Any]:
        """As the IR and a tuning log store it. All kinds have the same fields, for the tuner."""
        return {name: getattr(self, name) for name in _FIELDS}

    def __str__(self) -> str:
        own = self.to_fields()
        details = {
            "rows in turn": self.takes_rows_in_turn,
            "columns first": own["columns_first"],
            f"unrolled by {own['unroll']}": own["unroll"] != UNROLL,
            f"{self.lines_ahead} lines ahead": self.lines_ahead != LINES_AHEAD,
        }
        return (
            f"{self.condition}: {self.mr}x{self.nr} {own['form']} tile, "
            f"{self.mc}x{self.nc}x{self.kc} block, lhs {own['lhs'].words}, rhs {own['rhs'].words}"
        ) + "".join(f", {text}" for text, is_set in details.items() if is_set)


@dataclass(frozen=True, kw_only=True)
class Outer(_OnCpu):
    """An accumulator holds neighbouring columns, and each step of K adds an outer product."""

    form: ClassVar = _OUTER
    lhs_choices: ClassVar = (Access.IN_PLACE, Access.PACKED_PER_BLOCK, Access.INDIRECT)
    lhs: Access
    rhs: Access
    fetch: Fetch = Fetch.NOTHING
    unroll: int = UNROLL
    columns_first: bool = False
    """Whether the loop over the tiles of columns is the outer one, whatever is prefetched."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.lhs, *self.lhs_choices)
        _require(self.rhs, Access.IN_PLACE, Access.PACKED_PER_BLOCK)

    @property
    def k_unit(self) -> int:
        return PANEL if Access.PACKED_PER_BLOCK in (self.lhs, self.rhs) else 1


@dataclass(frozen=True, kw_only=True)
class OnMatrixUnit(Outer):
    """The registers hold squares of words. The rows are always packed, through a table or not."""

    form: ClassVar = _SQUARES
    lhs_choices: ClassVar = (Access.PACKED_PER_BLOCK, Access.INDIRECT, Access.PADDED_IMAGE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mr != SQUARES or self.nr % SQUARES:
            raise ValueError(f"a matrix unit takes {SQUARES} by {SQUARES}: {self!r}")

    @property
    def takes_rows_in_turn(self) -> bool:
        return self.fetch is Fetch.NEXT_ROWS


@dataclass(frozen=True, kw_only=True)
class Dot(_OnCpu):
    """An accumulator holds parts of one dot product. The right-hand side must lie along K."""

    form: ClassVar = _DOT
    rhs: ClassVar = Access.IN_PLACE
    fetch: ClassVar = Fetch.NOTHING
    unroll: ClassVar = UNROLL
    lhs: Access
    columns_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.lhs, Access.IN_PLACE, Access.PACKED_PER_BLOCK)

    @property
    def k_unit(self) -> int:
        return PANEL


@dataclass(frozen=True, kw_only=True)
class PackedOnce(_OnCpu):
    """Outer products of whole rows, which stay in the scratch while packed weights stream past.

    `kc` is all of K, so computing the rows can include a norm, or a rounding to integers.
    """

    lhs: ClassVar = Access.PACKED_ONCE
    rhs: ClassVar = Access.IN_PLACE
    columns_first: ClassVar = False
    row_type: RowType = "f32"
    fetch: Fetch = Fetch.NOTHING
    unroll: int = UNROLL

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.fetch, Fetch.NOTHING, Fetch.NEXT_ROWS, Fetch.NEXT_PANEL)

    @property
    def form(self) -> str:
        return _FORMS[self.row_type]

    @property
    def takes_rows_in_turn(self) -> bool:
        return self.fetch is Fetch.NEXT_ROWS


CpuVariant = Outer | Dot | PackedOnce
CpuSchedule = Schedule[CpuVariant]

_KINDS: dict[str, type[CpuVariant]] = {_DOT: Dot, _SQUARES: OnMatrixUnit}
_FIELDS = (
    *("form", "lhs", "rhs", "mr", "nr", "mc", "nc", "kc", "max_rows", "fetch"),
    *("jobs_per_worker", "unroll", "lines_ahead", "columns_first"),
)


def from_fields(given: Mapping[str, Any]) -> CpuVariant:
    """Raises ValueError for a combination that no variant has."""
    enums: dict[str, Any] = {"lhs": Access, "rhs": Access, "fetch": Fetch}
    typed = {name: enums[name](x) if name in enums else x for name, x in given.items()}
    kind: type[CpuVariant] = _KINDS.get(typed["form"], Outer)
    if typed["lhs"] is Access.PACKED_ONCE:
        row_types = {form: row_type for row_type, form in _FORMS.items()}
        kind, typed["row_type"] = PackedOnce, row_types.get(typed["form"], "f32")
    variant = kind(**{each.name: typed[each.name] for each in fields(kind) if each.name in typed})
    if any(getattr(variant, name) != value for name, value in typed.items()):
        raise ValueError(f"no variant has the fields {dict(given)}")
    return variant


def cpu_schedules(op: ir.Operation) -> list[CpuSchedule]:
    """One for each CPU among the targets."""
    return [Schedule(tuple(map(from_fields, each))) for each in recorded(op)]


def _require(choice: StrEnum, *allowed: StrEnum) -> None:
    if choice not in allowed:
        raise ValueError(f"expected one of {', '.join(allowed)}, got {choice}")
