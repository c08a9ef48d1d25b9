"""How a kernel is blocked, and how the IR records that."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from tilewright.mlir import attributes, ir, tags

PANEL = 16
"""The columns in a panel of packed weights: a cache line of f32, and whole vectors everywhere."""

WORKGROUPS_PER_WORKER = 8
"""The default number of workgroups for each worker, so that others can make up for a slow one."""


@dataclass(frozen=True)
class Blocking:
    """The blocking for a range of M. Sizes are in elements, and have the names that BLIS uses."""

    mr: int
    """The rows of the register tile, whose accumulators stay in registers for a block of K."""
    nr: int
    """The columns of the register tile."""
    mc: int
    """The most rows in a workgroup's block of the result. It is a multiple of `mr`."""
    nc: int
    """The most columns in a workgroup's block of the result. It is a multiple of `nr`."""
    kc: int
    """The steps of K that are accumulated in registers at a time."""
    max_rows: int | None = None
    """The largest M that this variant serves, or None for any."""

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
    """The variants by ascending `max_rows`. A call takes the first that fits its M."""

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
    """The number of f32 registers that an iteration of the lanes' loop fills."""
    block: int = 0
    """The size of the innermost loop's blocks, whose loop goes outside the lanes' loop, or 0."""
    jammed: tuple[Hashable, ...] = ()
    """The axis, if any, that is unrolled and jammed, so that several indices share their loads."""
    rows: int = 1
    """The number of the jammed axis's indices in an iteration: the rows of a register tile."""
    keeps: bool = False
    """Whether costly rows that several passes read are computed once, into the scratch."""
    jobs_per_worker: int = WORKGROUPS_PER_WORKER

    @property
    def copies(self) -> "FusionSchedule":
        """The schedule reduced to the fields that decide how often the body is copied."""
        return FusionSchedule(
            unrolled=self.unrolled, jammed=self.jammed, rows=self.rows, keeps=self.keeps
        )

    @staticmethod
    def of(function: ir.Operation, position: int) -> "FusionSchedule | None":
        """Reads the schedule for the CPU at this position among the targets, if there is one."""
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
    """Writes an operation's schedules: one for its processor, and one for each fallback CPU."""
    first, *others = ([x.to_fields() for x in each.variants] for each in schedules)
    attributes.put(op, tags.SCHEDULE, first)
    if others:
        attributes.put(op, tags.FALLBACK_SCHEDULES, others)


def recorded(op: ir.Operation) -> list[list[dict[str, Any]]]:
    """Reads an operation's schedules, each as a list of its variants' fields."""
    return [attributes.get(op, tags.SCHEDULE), *(attributes.get(op, tags.FALLBACK_SCHEDULES) or [])]
