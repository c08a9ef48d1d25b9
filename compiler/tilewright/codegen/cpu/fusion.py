"""The fusion kernel: elementwise work, gathers, norms, pooling, other reductions, and scatters.

Its schedule gives the loops. A workgroup runs them on its own part of up to three of them.
A kept row is a costly value that several passes over a row need, which is stored in the scratch.
If a scatter accumulates, each thread may own some rows of its target, and add only to those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings, allocate_scratch, stored_type
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.points import Point, Staged
from tilewright.codegen.cpu.nests import NestEmitter
from tilewright.codegen.cpu.next_rows import next_rows
from tilewright.codegen.cpu.owners import Owner
from tilewright.codegen.cpu.transposing import Transposer
from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import Loop, estimate, extent_of, subscript_of
from tilewright.loops.expressions import KeptRow, Node
from tilewright.loops.fusion import Fusion
from tilewright.loops.nests import CHAINS, Level, all_bundles
from tilewright.loops.scheduling import SHARED_LOOPS, Scheduler
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, shape_of
from tilewright.mlir.locations import located
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets import Cpu
from tilewright.targets.costs import costs_of
from tilewright_runtime import CompileError

# With less work than this, a workgroup takes no longer than handing it to a worker.
_CYCLES_PER_WORKGROUP = 2000


@dataclass(frozen=True)
class FusionKernel:
    scheduler: Scheduler
    schedule: FusionSchedule

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> FusionKernel:
        return FusionKernel.of(Fusion.read(function), function, cpu, position)

    @staticmethod
    def of(fusion: Fusion, holder: ir.Operation, cpu: Cpu, position: int) -> FusionKernel:
        """Takes the schedule that `holder` records for the CPU at `position`, or else the best."""
        scheduler = Scheduler(fusion, costs_of(cpu))
        schedule = FusionSchedule.of(holder, position) or scheduler.best()
        if problem := scheduler.problem(schedule):
            raise CompileError(
                located(f"a fusion's schedule is invalid: {problem}", holder.location)
            )
        return FusionKernel(scheduler, schedule)

    @cached_property
    def workload(self) -> list[Extent]:
        """The sizes of the results' axes, a scatter's target rows, and the iteration count."""
        fusion = self.scheduler.fusion
        targets = [shape_of(each.target)[0] for each in fusion.scatters[:1]]
        return [*fusion.sizes.values(), *targets, fusion.iterations]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        sizes = dict(zip(self.scheduler.fusion.sizes, workload, strict=False))
        lengths = [_product(sizes[axis] for axis in loop) for loop in self._shared]
        worthwhile = workload[-1].ceildiv(self._iterations_per_workgroup)
        jobs = self.schedule.jobs_per_worker
        if self._has_owners:  # each owner reads all the indices, so more jobs would only cost
            lengths, jobs = [workload[-2], Index(1), Index(1)], 1
        return partition.count_shares(lengths, self._tiles, workers, worthwhile, jobs)

    def describe(self) -> list[str]:
        parts = [", ".join(self._describe(self._levels)) or "no loop"]
        if unrolled := self.schedule.unrolled:
            parts.append(f"{self._extent(unrolled)} unrolled")
        for bundle in all_bundles(self._levels):
            names = Counter(
                "kept row" if isinstance(x, KeptRow) else "reduction" for x in bundle.reductions
            )
            counts = (f"{count} {name}{'s' * (count > 1)}" for name, count in names.items())
            parts.append(f"{' and '.join(counts)} over {', '.join(self._describe(bundle.levels))}")
        return ["; ".join(parts)]

    def emit(self, bindings: Bindings) -> None:
        emitter, index_list = self.emitter(), Owner.scratch() if self._has_owners else None
        for _ in emit.when(partition.has_work()):
            lengths = [self._extent(each).evaluate(bindings.size) for each in self._shared]
            lengths[0] = self.workload[-2].evaluate(bindings.size) if index_list else lengths[0]
            spans = partition.current_workgroup(lengths, self._tiles)
            owner = index_list and Owner(
                self.scheduler.fusion.in_order, self._target_row, spans[0], index_list
            )
            shares = {loop: span for loop, span in zip(self._shared, spans, strict=True) if loop}
            self.run(bindings, replace(emitter, owner=owner), shares, {})

    def emitter(self) -> NestEmitter:
        """Makes the emitter. This allocates its scratch, and so must run outside the loops."""
        width, last = self.schedule.vectors * self._lanes, self._levels[-1]
        # Interleaved elements, such as x, y and z, are loaded in whole groups of under SHORT, and
        # the last group may pass the end of a row.
        kept = {
            row: allocate_scratch(elements + SHORT, stored_type(row.type))
            for row, elements in self.scheduler.kept_rows(self.schedule).items()
        }
        transposer = Transposer(last, self.schedule.block, width, self._lanes)
        prefetched = next_rows(self._levels, self.scheduler.fusion.sizes)
        return NestEmitter(self._lanes, transposer=transposer, kept=kept, ahead=prefetched)

    def run(
        self, bindings: Bindings, emitter: NestEmitter, spans: Mapping[Loop, Span], staged: Staged
    ) -> None:
        """Emits the loop nest. The loops in `spans` run only over those ranges.

        `staged` has the tensors that an earlier stage of a chain has left in the scratch.
        """
        fusion = self.scheduler.fusion
        readers, staged = {frozenset[ir.Value](): fusion.reader}, {**staged, **emitter.kept}
        origin = Point(bindings, fusion.sizes, readers=readers, staged=staged)
        replace(emitter, spans=spans).run(origin, self._levels)

    @cached_property
    def _has_owners(self) -> bool:
        """Whether each thread owns rows of a scatter's target, which pays if they are long."""
        # The outermost loop is the second level, since the first has what is outside all loops.
        fusion, first = self.scheduler.fusion, self._levels[:2][-1]
        if len(fusion.scatters) != 1 or not fusion.scatters[0].accumulates or first.vectors:
            return False
        row = self.scheduler.model.length(axis for axis in fusion.axes if axis not in first.loop)
        return bool(first.loop) and first.loop == fusion.in_order and row >= self._lanes

    @property
    def _target_row(self) -> Node:
        fusion = self.scheduler.fusion
        (scatter,) = fusion.scatters
        axes = fusion.results[scatter.op.result]
        return fusion.reader.element(scatter.rows, subscript_of(axes[: scatter.rows.type.rank]))

    @cached_property
    def _levels(self) -> tuple[Level, ...]:
        return self.scheduler.levels(self.schedule)

    @property
    def _lanes(self) -> int:
        return self.scheduler.model.costs.lanes

    @cached_property
    def _shared(self) -> list[Loop]:
        """The loops that workgroups divide, padded at the front with empty ones."""
        loops = [] if self._has_owners else self.scheduler.shared_loops(self._levels)
        return [*[()] * (SHARED_LOOPS - len(loops)), *loops]

    @property
    def _tiles(self) -> list[int]:
        """The unit in which each shared loop is divided: whole blocks, and whole cache lines."""
        tiles = {each.loop: each.block or each.rows for each in reversed(self._levels)}
        tiles[self.schedule.lanes] = max(CHAINS, self.schedule.vectors) * self._lanes
        return [tiles.get(loop, 1) if loop else 1 for loop in self._shared]

    @cached_property
    def _iterations_per_workgroup(self) -> int:
        iterations = estimate(self.workload[-1])
        cycles = self.scheduler.model.nest(self._levels, (), ())
        return max(1, round(_CYCLES_PER_WORKGROUP * iterations / max(cycles, 1)))

    def _extent(self, loop: Loop) -> Extent:
        return extent_of(loop, self.scheduler.fusion.sizes)

    def _describe(self, levels: Sequence[Level]) -> Iterator[str]:
        blocks = {each.loop: each.block for each in levels if each.block}
        for level in (each for each in levels if each.loop):
            extent = self._extent(level.loop)
            if level.block:
                yield f"{extent} in blocks of {level.block}"
            elif level.vectors:
                yield f"{extent} in {level.vectors}x{self._lanes} lanes"
            elif level.rows > 1:
                yield f"{extent} in tiles of {level.rows}"
            else:
                yield f"{blocks.get(level.loop, extent)}{' transposed' * bool(level.transposed)}"


def _product(factors: Iterable[Index]) -> Index:
    return reduce(Index.__mul__, factors, Index(1))
