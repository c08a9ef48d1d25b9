"""How a kernel is blocked, and how the IR records that."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from tilewright.mlir import attributes, ir

PANEL = 16
"""Columns in a panel of packed weights: a cache line of f32, and whole vectors on every target."""

WORKGROUPS_PER_WORKER = 8
"""With this many, the others make up for a worker that wakes late or shares its core."""

_ATTRIBUTE, _FALLBACKS = "tilewright.schedule", "tilewright.fallback_schedules"
_FUSIONS = "tilewright.sweeps"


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
    """The schedule of a kernel that makes one pass over memory. It is its function's attribute."""

    vectors: int = 0
    """The vectors that a round of the outer loop takes. 0 chooses by the length of the loop."""
    jobs_per_worker: int = WORKGROUPS_PER_WORKER

    @staticmethod
    def of(function: ir.Operation, position: int) -> "FusionSchedule":
        """For the CPU at this position among the targets."""
        return FusionSchedule(
            **(attributes.get(function, _FUSIONS) or {}).get(f"cpu{position}", {})
        )

    def to_fields(self) -> dict[str, Any]:
        return asdict(self)

    def record(self, function: ir.Operation, position: int) -> None:
        others = attributes.get(function, _FUSIONS) or {}
        attributes.put(function, _FUSIONS, others | {f"cpu{position}": self.to_fields()})


def is_scheduled(op: ir.Operation) -> bool:
    return _ATTRIBUTE in op.attributes


def record_schedules(op: ir.Operation, schedules: Sequence[Schedule[Blocking]]) -> None:
    """One for the operation's processor, and one for each fallback."""
    first, *others = ([x.to_fields() for x in each.variants] for each in schedules)
    attributes.put(op, _ATTRIBUTE, first)
    if others:
        attributes.put(op, _FALLBACKS, others)


def recorded(op: ir.Operation) -> list[list[dict[str, Any]]]:
    """For each schedule, the fields of each variant."""
    return [attributes.get(op, _ATTRIBUTE), *(attributes.get(op, _FALLBACKS) or [])]
