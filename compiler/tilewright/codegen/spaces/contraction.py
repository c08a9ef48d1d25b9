"""The schedules of a contraction, which may be a convolution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tilewright.analysis.contraction import scheduled_ops
from tilewright.codegen.cpu.contraction import ContractionKernel
from tilewright.codegen.cpu.taps import POSITIONS
from tilewright.codegen.spaces.estimates import contraction_cycles
from tilewright.codegen.spaces.space import (
    WORKGROUPS,
    Setting,
    VariantSpace,
    name_of,
    whole,
    workgroup_counts,
)
from tilewright.mlir import ir, tensors
from tilewright.patterns.views import argument_of
from tilewright.schedule.cpu_variants import Access, CpuVariant, Dot, Fetch, Outer, from_fields
from tilewright.schedule.schedules import PANEL, WORKGROUPS_PER_WORKER, Schedule
from tilewright.targets import Cpu
from tilewright.targets.microkernels import FMA
from tilewright.targets.table import MAX_SCRATCH_BYTES

_UNROLLS, _LINES_AHEAD = (1, 2, 4, 8), (0, 4, 8, 16, 32)
_DEPTHS = (64, 128, 256, 512, 1024)
_PARTS = (1, 2, 3, 4, 6, 8, 16, 32, 64)
# Each row of a tile takes a general register for its address.
_MAX_ROWS = 14
_SCALES = (0.25, 0.5, 2, 4)
_TILES_IN_TURN, _PACKED_ONCE_ROWS = (1, 2, 4), 256
_WHOLE_K = Access.PACKED_ONCE, Access.PADDED_IMAGE


@dataclass
class ContractionSpace(VariantSpace):
    kernel: ContractionKernel
    cpu: Cpu
    has_prologue: bool
    """Whether the left-hand side is computed, and so cannot be read from memory."""

    def allows(self, plan: CpuVariant) -> bool:
        own = self.default
        if (plan.form, plan.max_rows) != (own.form, own.max_rows):
            return False
        if (plan.lhs, plan.rhs) not in self._accesses or (plan.mr, plan.nr) not in self._tiles:
            return False
        if plan.unroll not in _UNROLLS or plan.lines_ahead not in _LINES_AHEAD:
            return False
        order = plan.columns_first, plan.fetch
        if plan.jobs_per_worker not in WORKGROUPS or order not in self._orders(plan.lhs):
            return False
        has_whole_k = plan.lhs in _WHOLE_K
        if plan.kc != self._depth if has_whole_k else plan.kc % self._k_unit(plan):
            return False
        width = tensors.byte_width(self.kernel.scratch_type)
        return self.kernel.scratch_elements(plan) * width <= MAX_SCRATCH_BYTES

    def changes(self, plan: CpuVariant, setting: Setting) -> Iterator[tuple[str, CpuVariant]]:
        _, rows, columns = setting.sizes

        def changed(name: str, **fields: Any) -> tuple[str, CpuVariant]:
            return name, self._fitted(plan, fields)

        for mr, nr in self._tiles:
            if mr <= rows and nr < columns + PANEL:
                mc = plan.mc // plan.mr * mr if plan.takes_rows_in_turn else plan.mc
                yield changed(f"tile {mr}x{nr}", mr=mr, nr=nr, mc=mc)
        if plan.takes_rows_in_turn:
            yield from (changed(f"{x} workgroups", jobs_per_worker=x) for x in WORKGROUPS)
            yield from (changed(f"{x} tiles", mc=x * plan.mr) for x in _TILES_IN_TURN)
        for down, across in [] if plan.takes_rows_in_turn else product(_PARTS, _PARTS):
            parts = down * across
            workgroups = max(x for x in WORKGROUPS if x <= max(1, parts // setting.workers))
            if parts % setting.workers == 0 and parts <= WORKGROUPS[-1] * setting.workers:
                blocks = {"mc": rows / down, "nc": columns / across}
                yield changed(f"split {down}x{across}", **blocks, jobs_per_worker=workgroups)
        for scale in [] if plan.takes_rows_in_turn else _SCALES:
            yield changed(f"rows times {scale}", mc=min(plan.mc, rows) * scale)
            yield changed(f"columns times {scale}", nc=min(plan.nc, columns) * scale)
        for lhs, rhs in self._accesses:
            order = {"columns_first": False, "fetch": self._orders(lhs)[0][1]}
            yield changed(f"lhs {lhs}, rhs {rhs}", lhs=lhs, rhs=rhs, **order)
        for depth in [*_DEPTHS, self._depth or _DEPTHS[-1]]:
            parts = math.ceil((self._depth or depth) / depth)
            yield changed(f"depth {depth}", kc=(self._depth or depth) / parts)
        for first, fetch in self._orders(plan.lhs):
            name, ordered = changed(f"order {first}, {fetch}", columns_first=first, fetch=fetch)
            if ordered.takes_rows_in_turn:
                ordered = replace(ordered, mc=ordered.mr, jobs_per_worker=WORKGROUPS_PER_WORKER)
            elif plan.takes_rows_in_turn:
                ordered = self._fitted(
                    ordered, {"mc": min(rows, _PACKED_ONCE_ROWS), "jobs_per_worker": 1}
                )
            yield name, ordered
        if plan.form == Outer.form:
            yield from (changed(f"unroll {x}", unroll=x) for x in _UNROLLS)
        if plan.form in (Outer.form, Dot.form):
            yield from (changed(f"ahead {x}", lines_ahead=x) for x in _LINES_AHEAD)

    def estimate(self, plan: CpuVariant, setting: Setting) -> float:
        sizes = *setting.sizes, self._depth or plan.kc
        cpu = replace(self.cpu, l2_bytes=setting.l2_bytes or self.cpu.l2_bytes)
        return contraction_cycles(
            plan, sizes, self._workgroups(plan, setting), setting.workers, cpu
        )

    def essence(self, plan: CpuVariant, setting: Setting) -> object:
        """Identifies a plan by the split that its blocks and workgroups lead to, not by those."""
        mc = plan.mc if plan.takes_rows_in_turn else plan.mr
        return replace(plan, mc=mc, nc=plan.nr, jobs_per_worker=1), self._workgroups(plan, setting)

    def family(self, plan: CpuVariant, setting: Setting) -> object:
        return plan.lhs, plan.rhs, plan.fetch, self._workgroups(plan, setting)

    def _workgroups(self, plan: CpuVariant, setting: Setting) -> tuple[int, ...]:
        return workgroup_counts(replace(self.kernel, schedule=Schedule((plan,))), setting)

    def _fitted(self, plan: CpuVariant, changes: dict[str, Any]) -> CpuVariant:
        """Applies changes to a plan, and rounds its blocks up to whole tiles."""
        fields = plan.to_fields() | changes
        draft = from_fields(fields | {"mc": fields["mr"], "nc": fields["nr"], "kc": PANEL})
        has_whole_k = draft.lhs in _WHOLE_K
        return replace(
            draft,
            mc=whole(fields["mc"], draft.mr),
            nc=whole(fields["nc"], draft.nr),
            kc=self._depth or 0 if has_whole_k else whole(fields["kc"], self._k_unit(draft)),
        )

    @property
    def _depth(self) -> int | None:
        return self.kernel.problem.depth.static

    def _k_unit(self, plan: CpuVariant) -> int:
        """Returns what `kc` must be a multiple of. A block of a convolution holds whole taps."""
        return math.lcm(self.kernel.problem.run, plan.k_unit)

    @property
    def _tiles(self) -> list[tuple[int, int]]:
        own, unit, problem = self.default, self.cpu.vectors, self.kernel.problem
        if own.fixed_tiles:
            return own.fixed_tiles
        heights = range(1, (POSITIONS if problem.windows else _MAX_ROWS) + 1)
        widths = range(PANEL // unit.lanes, unit.registers // 2, PANEL // unit.lanes)
        # Registers also hold a step's vectors and a broadcast, twice over if they are unpacked.
        row = problem.microkernel(own) or FMA
        besides = row.words if own.form == Outer.form else 2
        fitting = [
            (mr, width * unit.lanes)
            for mr, width in product(heights, widths)
            if mr * width + besides * ((width if mr > 1 else 1) + 1)
            <= unit.registers - row.temporaries
            and (mr == own.mr or not problem.lhs.layout.rows.is_tiled)
        ]
        return list(dict.fromkeys([(own.mr, own.nr), *fitting]))

    @property
    def _accesses(self) -> list[tuple[Access, Access]]:
        """The ways in which the left-hand side and the right-hand side can be read."""
        own, problem = self.default, self.kernel.problem
        rhs, *_ = problem.contractions.values()
        is_packed = rhs.layout.rows.is_tiled and not tensors.is_float8(rhs.element)
        if own.form != Outer.form or self.has_prologue or rhs.int_format or problem.in_words:
            return [(own.lhs, own.rhs)]
        lefts = [own.lhs] if own.lhs is Access.INDIRECT else [own.lhs, Access.PACKED_PER_BLOCK]
        rights = [own.rhs, Access.PACKED_PER_BLOCK, *([Access.IN_PLACE] if is_packed else [])]
        found = [x for x in product(lefts, rights) if x[0] is not Access.PACKED_ONCE]
        has_plain_rows = not problem.windows and not problem.lhs.layout.rows.is_tiled
        if is_packed and self._depth and has_plain_rows:
            found.append((Access.PACKED_ONCE, Access.IN_PLACE))
        return list(dict.fromkeys([(own.lhs, own.rhs), *found]))

    def _orders(self, lhs: Access) -> list[tuple[bool, Fetch]]:
        """Lists the pairs of `columns_first` and `fetch` that the tuner may try."""
        if lhs is Access.PACKED_ONCE:
            return [(False, x) for x in (Fetch.NEXT_PANEL, Fetch.NOTHING, Fetch.NEXT_ROWS)]
        orders = [(False, Fetch.NOTHING), (True, Fetch.NOTHING)]
        is_quantized = any(x.int_format for x in self.kernel.problem.contractions.values())
        return orders if is_quantized else orders + self.default.prefetching_orders(lhs)


def contraction_spaces(function: ir.Operation, cpu: Cpu, position: int) -> list[ContractionSpace]:
    kernel, holders = ContractionKernel.read(function, cpu, position), scheduled_ops(function)
    cpu = cpu.for_accumulators(str(kernel.scratch_type))
    is_computed = not argument_of(kernel.problem.lhs.tensor)
    common = holders, position, kernel, cpu, is_computed
    return [ContractionSpace(name_of(function, x), x, *common) for x in kernel.schedule.variants]
