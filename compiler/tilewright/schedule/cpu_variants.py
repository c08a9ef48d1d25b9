"""The ways in which a CPU can block a contraction or attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, ClassVar, Literal

from tilewright.mlir import ir
from tilewright.schedule.schedules import PANEL, WORKGROUPS_PER_WORKER, Blocking, Schedule, recorded
from tilewright.schedule.traits import CHAINS
from tilewright.targets.microkernels import TILE_ROWS, Microkernel
from tilewright_runtime.system.cpu import TILES

UNROLL = 4
"""The steps of K in a round of a full tile's loop: enough to hide the loop's own instructions."""

LINES_AHEAD = 16
"""The prefetch distance in each of a tile's panels, in cache lines. It covers memory's latency."""

MATRIX_SIDE = 2 * TILE_ROWS
"""The rows, and the columns, that a matrix unit's two by two accumulator registers cover."""

RowType = Literal["f32", "i16", "i8"]

# A core starts two multiply-adds and two loads in a cycle, and gets 32 bytes from its L2 cache.
_PIPES, _L2_BYTES = 2, 32
# The cycles that it takes to enter and leave a register tile's loop.
_TILE_CYCLES = 30
# How the IR and stored tuning logs spell the kind of variant. The last is for AMX tiles.
_OUTER, _DOT, _MATRIX = "outer", "dot", "squares"
_FORMS: dict[RowType, str] = {"f32": _OUTER, "i16": "16-bit", "i8": "8-bit"}
_TITLES = {_MATRIX: "matrix-unit"}


class Access(StrEnum):
    """The way in which the register tile reads an operand. Tuning logs store the values."""

    IN_PLACE = "in-place"
    PACKED_PER_BLOCK = "staged"
    """The tile reads a copy of one block in the worker's scratch, packed and widened to f32."""
    INDIRECT = "indirect"
    """The tile reads in place, through a table with the address of each tap of a convolution."""
    PADDED_IMAGE = "padded-image"
    """The tile reads a copy of a convolution's image in the scratch, which all taps share."""
    PACKED_ONCE = "resident"
    """The tile reads whole rows that a workgroup computes once, and keeps in the scratch."""

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Fetch(StrEnum):
    """The block that tiles prefetch for later ones, if it is reused too little to hide a miss."""

    NOTHING = "nothing"
    NEXT_ROWS = "next-rows"
    """The left-hand side of the next tile of rows."""
    NEXT_BLOCK = "next-block"
    """The right-hand side of the next block of K."""
    NEXT_PANEL = "next-panel"
    """The right-hand side of the next tile of columns. Their loop is then the outer one."""


@dataclass(frozen=True)
class _OnCpu(Blocking):
    """The base of all kinds of variant. The defaults describe a tile in vector registers."""

    k_step: ClassVar = 1
    """The steps of K that a tile loads at once. Zeros pad its operands to a multiple of this."""
    packs_windows: ClassVar = False
    """Whether a convolution's windows are copied, since the tile needs evenly spaced rows."""
    least_fill: ClassVar = 0.5
    """The least share of its `mc` rows that a workgroup is likely to get."""
    features: ClassVar[tuple[str, ...]] = ()
    """The CPU features that its kernels need, beyond those that LLVM may use for the target."""

    jobs_per_worker: int = WORKGROUPS_PER_WORKER
    """The number of workgroups to aim at for each worker. Tuning logs store it by this name."""
    lines_ahead: int = LINES_AHEAD
    """The cache lines by which a tile prefetches its right-hand side. 0 leaves it to hardware."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kc % self.k_unit:
            raise ValueError(f"a block's depth must be whole vectors: {self!r}")

    @property
    def k_unit(self) -> int:
        """The number of which `kc` must be a multiple."""
        return 1

    @property
    def takes_rows_in_turn(self) -> bool:
        """Whether a workgroup has many blocks of rows, while the weights stay in L2."""
        return False

    @property
    def fixed_tiles(self) -> list[tuple[int, int]]:
        """The only MR and NR that the tuner may try. If empty, any that fit the registers."""
        return []

    def prefetching_orders(self, lhs: Access) -> list[tuple[bool, Fetch]]:
        """Lists the pairs of `columns_first` and a prefetching `fetch` that the tuner may try."""
        fetches = [Fetch.NEXT_BLOCK, Fetch.NEXT_PANEL]
        return [(False, x) for x in fetches + [Fetch.NEXT_ROWS] * (lhs is Access.IN_PLACE)]

    def microkernel(self, best: Microkernel, is_one_block: bool = True) -> Microkernel:
        """Returns the instruction that the tile uses, given the CPU's best for the operands.

        One that takes several words at once will not do if a block of K can begin between them.
        """
        row = best.on_vectors
        return row.single if row.single and self.kc % row.words and not is_one_block else row

    def tile_cycles(self, height: int, width: int, depth: int, lanes: int) -> float:
        """Estimates the time of one tile of `height` rows by `width` vectors, for all of K."""
        step = max(height * width, height + width, CHAINS) / _PIPES
        step = max(step, width * lanes * 4 / _L2_BYTES) + (height + width) / 16
        return depth * step + math.ceil(depth / self.kc) * (_TILE_CYCLES + height * width)

    def to_fields(self) -> dict[str, Any]:
        """Returns the fields that the IR and a tuning log store, which all kinds have."""
        return {name: getattr(self, name) for name in _FIELDS}

    def __str__(self) -> str:
        own = self.to_fields()
        form = _TITLES.get(own["form"], own["form"])
        details = {
            "rows in turn": self.takes_rows_in_turn,
            "columns first": own["columns_first"],
            f"unrolled by {own['unroll']}": own["unroll"] != UNROLL,
            f"{self.lines_ahead} lines ahead": self.lines_ahead != LINES_AHEAD,
        }
        return (
            f"{self.condition}: {self.mr}x{self.nr} {form} tile, "
            f"{self.mc}x{self.nc}x{self.kc} block, lhs {own['lhs'].words}, rhs {own['rhs'].words}"
        ) + "".join(f", {text}" for text, is_set in details.items() if is_set)


@dataclass(frozen=True, kw_only=True)
class Outer(_OnCpu):
    """A tile whose accumulators hold neighbouring columns. A step of K adds an outer product."""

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
    """A tile in a matrix unit's registers, such as AMX tiles. Its rows are always packed."""

    form: ClassVar = _MATRIX
    lhs_choices: ClassVar = (Access.PACKED_PER_BLOCK, Access.INDIRECT, Access.PADDED_IMAGE)
    k_step: ClassVar = TILE_ROWS
    packs_windows: ClassVar = True
    least_fill: ClassVar = 1.0
    features: ClassVar = (TILES,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mr != MATRIX_SIDE or self.nr % MATRIX_SIDE:
            raise ValueError(f"a matrix unit takes {MATRIX_SIDE} by {MATRIX_SIDE}: {self!r}")

    @property
    def takes_rows_in_turn(self) -> bool:
        return self.fetch is Fetch.NEXT_ROWS

    @property
    def fixed_tiles(self) -> list[tuple[int, int]]:
        return [(MATRIX_SIDE, MATRIX_SIDE * count) for count in (1, 2, 4)]

    def prefetching_orders(self, lhs: Access) -> list[tuple[bool, Fetch]]:
        return [(True, Fetch.NEXT_PANEL), (False, Fetch.NEXT_ROWS)]

    def microkernel(self, best: Microkernel, is_one_block: bool = True) -> Microkernel:
        return best

    def tile_cycles(self, height: int, width: int, depth: int, lanes: int) -> float:
        """Counts a cycle for each step of K, for each product of two registers or load of one."""
        height = math.ceil(height / lanes)
        stores = math.ceil(depth / self.kc) * height * width * lanes
        return depth * max(height * width, height + width) + stores


@dataclass(frozen=True, kw_only=True)
class Dot(_OnCpu):
    """A tile whose accumulators each hold one dot product. The right-hand side lies along K."""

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

    @property
    def fixed_tiles(self) -> list[tuple[int, int]]:
        return [(self.mr, self.nr)]

    def prefetching_orders(self, lhs: Access) -> list[tuple[bool, Fetch]]:
        return []


@dataclass(frozen=True, kw_only=True)
class PackedOnce(_OnCpu):
    """A tile of outer products whose rows stay in the scratch while packed weights stream past.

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

_KINDS: dict[str, type[CpuVariant]] = {_DOT: Dot, _MATRIX: OnMatrixUnit}
_FIELDS = (
    *("form", "lhs", "rhs", "mr", "nr", "mc", "nc", "kc", "max_rows", "fetch"),
    *("jobs_per_worker", "unroll", "lines_ahead", "columns_first"),
)


def from_fields(given: Mapping[str, Any]) -> CpuVariant:
    """Builds a variant from stored fields. Raises ValueError if no variant has them."""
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


def features_of(given: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the `features` of the variant with these fields. A GPU's variant has none."""
    return _KINDS.get(given["form"], Outer).features


def cpu_schedules(op: ir.Operation) -> list[CpuSchedule]:
    """Reads an operation's schedules, one for each CPU among the targets."""
    return [Schedule(tuple(map(from_fields, each))) for each in recorded(op)]


def _require(choice: StrEnum, *allowed: StrEnum) -> None:
    if choice not in allowed:
        raise ValueError(f"expected one of {', '.join(allowed)}, got {choice}")
