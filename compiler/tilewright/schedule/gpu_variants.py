"""The ways in which a GPU can block a contraction or attention."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from tilewright.mlir import ir
from tilewright.schedule.schedules import Blocking, Schedule, recorded
from tilewright.targets.gpus import QUAD, THREADS


@dataclass(frozen=True)
class _OnGpu(Blocking):
    form: ClassVar[str]
    """The name of the kind of variant in the IR."""
    occupancy: int = 1
    """The number of workgroups that must fit one core's registers together."""

    def to_fields(self) -> dict[str, Any]:
        return {"form": self.form} | asdict(self)

    @property
    def _block(self) -> str:
        return f"{self.mc}x{self.nc}x{self.kc} block in shared memory{self.sharing}"

    @property
    def sharing(self) -> str:
        """The end of a description, if a core is meant to run several workgroups."""
        return f", {self.occupancy} workgroups to a core" * (self.occupancy > 1)


@dataclass(frozen=True)
class Sliced(_OnGpu):
    """A variant for a few rows. Threads split K, and read operands straight from global memory."""

    form = "sliced"

    def __str__(self) -> str:
        threads = THREADS * QUAD // self.nc
        return f"{self.condition}: {self.nc} columns to a workgroup, K over {threads} threads"


@dataclass(frozen=True)
class Tiled(_OnGpu):
    """A variant whose blocks pass through shared memory, with a register tile in each thread."""

    form = "outer"

    def __str__(self) -> str:
        return f"{self.condition}: {self.mr}x{self.nr} tile in registers, {self._block}"


@dataclass(frozen=True, kw_only=True)
class OnMatrixUnits(_OnGpu):
    """A variant for matrix units, whose register tile belongs to a subgroup.

    If a workgroup has more subgroups than register tiles, those with the same tile share out K.
    """

    form = "matrix"
    unit: str
    """The matrix unit's name in `MATRIX_UNITS`."""
    stages: int
    """The number of blocks of K in shared memory. One is multiplied while the others arrive."""

    def __str__(self) -> str:
        tile = f"{self.mr}x{self.nr} tile for each subgroup on {self.unit}"
        return f"{self.condition}: {tile}, {self.stages} stages of a {self._block}"


GpuVariant = Sliced | Tiled | OnMatrixUnits
GpuSchedule = Schedule[GpuVariant]

_KINDS: dict[str, type[GpuVariant]] = {x.form: x for x in (Sliced, Tiled, OnMatrixUnits)}


def gpu_schedule(op: ir.Operation) -> GpuSchedule:
    return Schedule(tuple(map(_from_fields, recorded(op)[0])))


def _from_fields(given: Mapping[str, Any]) -> GpuVariant:
    kind = _KINDS[given["form"]]
    return kind(**{each.name: given[each.name] for each in fields(kind) if each.name in given})
