"""How a kernel is blocked, and how the IR records that."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from tilewright.mlir import attributes, ir, tags

PANEL = 16
"""Columns in a panel of packed weights: a cache line of f32, and whole vectors on every target."""

WORKGROUPS_PER_WORKER = 8
"""With this many, the others make up for a worker that wakes late or shares its core."""


@dataclass(frozen=True)
class Blocking:
    """The blocking for a range of M. Sizes are in elements, and have the names that BLIS uses."""

    mr: int
    """Rows of the register tile."""
    nr: int
    """Columns of the register tile."""
    mc: int
    """Rows of one workgroup, at most."""
    nc: int
    """Columns of one workgroup, at most."""
    kc: int
    """The part of K that is accumulated in registers at a time."""
    max_rows: int | None = None
    """It serves up to this many rows; None is any number."""

    def __post_init__(self) -> None:
        if min(self.mc, self.nc, self.kc) < 1 or self.mc % self.mr or self.nc % self.nr:
            raise ValueError(f"blocks must hold whole tiles: {self!r}")

    @property
    def condition(self) -> str:
        return "any rows" if self.max_rows is None else f"rows <= {self.max_rows}"

    def to_fields(self) -> dict[str, Any]:
        return asdict(self)


AnyVariant = TypeVar("AnyVariant", bound=Blocking, covariant=True)


@dataclass(frozen=True)
class Schedule(Generic[AnyVariant]):
    variants: tuple[AnyVariant, ...]
    """By ascending `max_rows`. The kernel takes the first that fits; the last takes the rest."""

    def for_rows(self, rows: int) -> AnyVariant:
        return next(x for x in self.variants if x.max_rows is None or rows <= x.max_rows)


@dataclass(frozen=True)
class FusionSchedule:
    """The loops of a fusion, which its function has as an attribute.

    Axes are numbered as in the first result. Neighbours in `order` become one loop if they can.
    """

    order: tuple[Hashable, ...] = ()
    """The axes that have loops, outermost first."""
    unrolled: tuple[Hashable, ...] = ()
    lanes: tuple[Hashable, ...] = ()
    """The axes along which vectors run. A reduction outside their loop chooses its own."""
    vectors: int = 0
    """The registers of f32 that an iteration of that loop fills."""
    block: int = 0
    """If not 0, the innermost loop is cut into blocks, whose loop goes outside the lanes' loop."""
    jammed: tuple[Hashable, ...] = ()
    """Holds the axis, if any, of which an iteration takes several indices that share loads."""
    rows: int = 1
    """The number of those indices. With the vectors, they make a register tile."""
    keeps: bool = False
    """Whether costly rows that several passes read are computed once, into the scratch."""
    jobs_per_worker: int = WORKGROUPS_PER_WORKER

    @property
    def copies(self) -> "FusionSchedule":
        """Has only the fields that decide the body's expressions, and their copies."""
        return FusionSchedule(
            unrolled=self.unrolled, jammed=self.jammed, rows=self.rows, keeps=self.keeps
        )

    @staticmethod
    def of(function: ir.Operation, position: int) -> "FusionSchedule | None":
        """For the CPU at this position among the targets."""
        fields = (attributes.get(function, tags.FUSION) or {}).get(f"cpu{position}")
        return None if fields is None else FusionSchedule.from_fields(fields)

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "FusionSchedule":
        tuples = {name: tuple(x) for name, x in fields.items() if isinstance(x, list)}
        return FusionSchedule(**{**fields, **tuples})

    def to_fields(self) -> dict[str, Any]:
        return {k: list(x) if isinstance(x, tuple) else x for k, x in asdict(self).items()}

    def record(self, function: ir.Operation, position: int) -> None:
        others = attributes.get(function, tags.FUSION) or {}
        attributes.put(function, tags.FUSION, others | {f"cpu{position}": self.to_fields()})


def is_scheduled(op: ir.Operation) -> bool:
    return tags.SCHEDULE in op.attributes


def record_schedules(op: ir.Operation, schedules: Sequence[Schedule[Blocking]]) -> None:
    """One for the operation's processor, and one for each fallback."""
    first, *others = ([x.to_fields() for x in each.variants] for each in schedules)
    attributes.put(op, tags.SCHEDULE, first)
    if others:
        attributes.put(op, tags.FALLBACK_SCHEDULES, others)


def recorded(op: ir.Operation) -> list[list[dict[str, Any]]]:
    """For each schedule, the fields of each variant."""
    return [attributes.get(op, tags.SCHEDULE), *(attributes.get(op, tags.FALLBACK_SCHEDULES) or [])]
