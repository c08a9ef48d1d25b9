"""What the tuner may choose for one kernel, or for one of its variants."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Generic, TypeVar

from tilewright.analysis.dispatches import workload_name
from tilewright.codegen.common.executable import CpuKernel
from tilewright.codegen.common.partition import SPACING
from tilewright.codegen.cpu.fusion import FusionKernel
from tilewright.codegen.cpu.winograd import InputTransform, OutputTransform
from tilewright.codegen.cpu.winograd_chain import WinogradChain, read_winograd
from tilewright.loops.scheduling import ALLOWED_VECTORS, Scheduler
from tilewright.mlir import ir, ops
from tilewright.mlir.emit import Index
from tilewright.patterns.scatters import SCATTER
from tilewright.schedule.cpu_variants import CpuVariant, cpu_schedules, from_fields
from tilewright.schedule.schedules import FusionSchedule, Schedule, record_schedules
from tilewright.schedule.tuning_log import Fields
from tilewright.targets import Cpu

Plan = TypeVar("Plan", CpuVariant, FusionSchedule)

WORKGROUPS = (1, 2, 4, 8, 16, 32)
"""The numbers of workgroups for each worker that the tuner tries."""


@dataclass(frozen=True)
class Setting:
    """The call for which a kernel is tuned."""

    sizes: Sequence[int]
    """The kernel's workload."""
    workers: int
    l2_bytes: int | None = None
    """The L2 cache of this machine, which may have more than the target promises."""


@dataclass
class Space(ABC, Generic[Plan]):
    workload: str
    """The name of the kernel or variant in a tuning log."""
    default: Plan

    def parse(self, fields: Fields) -> Plan | None:
        """Reads a log's schedule, which may be edited. Returns None unless it is allowed."""
        own = self.default.to_fields()
        try:
            plan = self._from_fields(own | {x: _like(own[x], value) for x, value in fields.items()})
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return None
        return plan if plan == self.default or self.allows(plan) else None

    def serves(self, setting: Setting) -> bool:
        return True

    def estimate(self, plan: Plan, setting: Setting) -> float:
        """Estimates the plan's time by the target's model, in any unit."""
        return 1

    def essence(self, plan: Plan, setting: Setting) -> object:
        """Returns a key that is equal for plans that would run alike."""
        return plan

    def family(self, plan: Plan, setting: Setting) -> object:
        """Returns a key that plans share if they move data alike, and so cost the same."""
        return self.essence(plan, setting)

    @abstractmethod
    def _from_fields(self, fields: Fields) -> Plan: ...

    @abstractmethod
    def allows(self, plan: Plan) -> bool: ...

    @abstractmethod
    def changes(self, plan: Plan, setting: Setting) -> Iterator[tuple[str, Plan]]:
        """Yields named plans that differ from `plan` in one respect. Not all are allowed."""

    @abstractmethod
    def record(self, plan: Plan) -> None:
        """Records the plan in the kernel's function."""

    def record_alone(self, plan: Plan) -> None:
        """Records the plan and drops the other variants, which would only take time to compile."""
        self.record(plan)


@dataclass
class VariantSpace(Space[CpuVariant]):
    """The space of a kernel that has a variant for each range of row counts."""

    holders: list[ir.Operation]
    """The operations that carry the schedule as an attribute."""
    position: int
    """The CPU's position among the targets."""

    def _from_fields(self, fields: Fields) -> CpuVariant:
        return from_fields(fields)

    def serves(self, setting: Setting) -> bool:
        taken = cpu_schedules(self.holders[0])[self.position].for_rows(setting.sizes[1])
        return taken.max_rows == self.default.max_rows

    def record(self, plan: CpuVariant) -> None:
        for op in self.holders:
            schedules = cpu_schedules(op)
            old = schedules[self.position].variants
            variants = (plan if x.max_rows == plan.max_rows else x for x in old)
            schedules[self.position] = Schedule(tuple(variants))
            record_schedules(op, schedules)

    def record_alone(self, plan: CpuVariant) -> None:
        for op in self.holders:
            record_schedules(op, [Schedule((replace(plan, max_rows=None),))])


@dataclass
class PassSpace(Space[FusionSchedule]):
    """The space of a kernel that passes over memory in fixed loops. Only its workgroups vary."""

    function: ir.Operation
    position: int
    kernel: FusionKernel | InputTransform | OutputTransform | WinogradChain

    def _from_fields(self, fields: Fields) -> FusionSchedule:
        """Reads a schedule from a record, in which `vectors` of 0 means the default."""
        return FusionSchedule.from_fields(
            {**fields, "vectors": fields["vectors"] or self.default.vectors}
        )

    def allows(self, plan: FusionSchedule) -> bool:
        is_same = replace(plan, jobs_per_worker=self.default.jobs_per_worker) == self.default
        return is_same and plan.jobs_per_worker in WORKGROUPS

    def changes(
        self, plan: FusionSchedule, setting: Setting
    ) -> Iterator[tuple[str, FusionSchedule]]:
        yield from ((f"{x} workgroups", replace(plan, jobs_per_worker=x)) for x in WORKGROUPS)

    def essence(self, plan: FusionSchedule, setting: Setting) -> object:
        counts = workgroup_counts(replace(self.kernel, schedule=plan), setting)
        return replace(plan, jobs_per_worker=0), counts

    def record(self, plan: FusionSchedule) -> None:
        plan.record(self.function, self.position)


@dataclass
class FusionSpace(PassSpace):
    """The space of a fusion, which also has the scheduler's candidate loops, at each width."""

    scheduler: Scheduler

    def allows(self, plan: FusionSchedule) -> bool:
        return plan.jobs_per_worker in WORKGROUPS and not self.scheduler.problem(plan)

    def estimate(self, plan: FusionSchedule, setting: Setting) -> float:
        return self.scheduler.cycles(plan)

    def changes(
        self, plan: FusionSchedule, setting: Setting
    ) -> Iterator[tuple[str, FusionSchedule]]:
        yield from super().changes(plan, setting)
        model = self.scheduler.model
        length = model.length(plan.lanes) if plan.lanes else 0
        widths = (x for x in ALLOWED_VECTORS if x * model.costs.lanes <= length)
        yield from ((f"{x} vectors", replace(plan, vectors=x)) for x in widths)
        if self.scheduler.fusion.keepable:
            yield f"keeps {not plan.keeps}", replace(plan, keeps=not plan.keeps)
        for _, each in self.scheduler.candidates():
            name = f"loops {[*each.order]}, lanes {[*each.lanes]}, tile {each.block or each.rows}"
            yield name, replace(each, jobs_per_worker=plan.jobs_per_worker)


def fusion_spaces(function: ir.Operation, cpu: Cpu, position: int) -> list[FusionSpace]:
    if ops.walk(function, SCATTER):
        return []
    kernel = FusionKernel.read(function, cpu, position)
    name = workload_name(function)
    return [FusionSpace(name, kernel.schedule, function, position, kernel, kernel.scheduler)]


def transform_spaces(function: ir.Operation, cpu: Cpu, position: int) -> list[PassSpace]:
    kernel = read_winograd(function, cpu, position)
    return [PassSpace(workload_name(function), kernel.schedule, function, position, kernel)]


def name_of(function: ir.Operation, variant: CpuVariant) -> str:
    name = workload_name(function)
    return name if variant.max_rows is None else f"{name}, {variant.condition}"


def workgroup_counts(kernel: CpuKernel, setting: Setting) -> tuple[int, ...]:
    """Counts a kernel's workgroups along the batch, the rows and the columns."""
    counts = kernel.count_workgroups(list(map(Index, setting.sizes)), Index(setting.workers))
    along_n, along_m, along_batch = (each.static or 0 for each in counts)
    return along_batch, along_m, along_n // SPACING


def whole(size: float, unit: int) -> int:
    """Rounds a size up to a positive multiple of `unit`."""
    return max(1, math.ceil(size / unit)) * unit


def _like(model: Any, value: Any) -> Any:
    if isinstance(model, StrEnum):
        return type(model)(value)
    if type(value) is not type(model):
        raise TypeError(value)
    return value
