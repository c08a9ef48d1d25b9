"""The schedules of attention for many queries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tilewright.codegen.cpu.attention import AttentionKernel
from tilewright.codegen.spaces.estimates import tile_cycles
from tilewright.codegen.spaces.space import WORKGROUPS, Setting, VariantSpace, name_of, whole
from tilewright.mlir import ir
from tilewright.schedule.cpu_heuristics import F32_BYTES
from tilewright.schedule.cpu_variants import CpuVariant, Outer
from tilewright.schedule.roles import THIN
from tilewright.schedule.schedules import PANEL
from tilewright.schedule.traits import MAX_TILE_ROWS
from tilewright.targets import Cpu
from tilewright.targets.table import MAX_SCRATCH_BYTES

_BLOCKS = (32, 64, 128, 256, 512)


@dataclass
class AttentionSpace(VariantSpace):
    kernel: AttentionKernel

    def allows(self, plan: CpuVariant) -> bool:
        free = {x: getattr(plan, x) for x in ("mr", "nr", "mc", "nc", "jobs_per_worker")}
        capacity = sum(self.kernel.scratch_plan(plan).parts)
        return (
            plan == replace(self.default, **free)
            and (plan.mr, plan.nr) in self._tiles
            and plan.nc % self._keys_unit(plan.nr) == 0
            and plan.jobs_per_worker in WORKGROUPS
            and capacity * F32_BYTES <= MAX_SCRATCH_BYTES
        )

    def changes(self, plan: CpuVariant, setting: Setting) -> Iterator[tuple[str, CpuVariant]]:
        queries, keys = setting.sizes[1], self._keys or _BLOCKS[-1]
        for mr, nr in self._tiles:
            mc, nc = whole(plan.mc, mr), whole(min(plan.nc, keys), self._keys_unit(nr))
            yield f"tile {mr}x{nr}", replace(plan, mr=mr, nr=nr, mc=mc, nc=nc)
        for size in _BLOCKS:
            yield f"{size} queries", replace(plan, mc=whole(min(size, queries), plan.mr))
            yield f"{size} keys", replace(plan, nc=whole(min(size, keys), self._keys_unit(plan.nr)))
        yield from ((f"{x} workgroups", replace(plan, jobs_per_worker=x)) for x in WORKGROUPS)

    def estimate(self, plan: CpuVariant, setting: Setting) -> float:
        """Estimates the cycles of the two contractions, and leaves the softmax out."""
        (depth, width), keys = self._features, self._keys or plan.nc
        queries, lanes = setting.sizes[1], self.kernel.unit.lanes
        scores = tile_cycles(plan, queries, keys, depth, lanes)
        return scores + tile_cycles(replace(plan, kc=plan.nc), queries, width, keys, lanes)

    def _keys_unit(self, nr: int) -> int:
        return math.lcm(nr, 2 * PANEL) if self.kernel.scratch_plan(self.default).in_pairs else nr

    @property
    def _keys(self) -> int | None:
        return self.kernel.op.extent(self.kernel.op.keys).static

    @property
    def _features(self) -> tuple[int, int]:
        """The number of elements in a key, and in a value."""
        op = self.kernel.op
        return op.extent(op.depth).factor, op.extent(op.features).factor

    @property
    def _tiles(self) -> list[tuple[int, int]]:
        unit = self.kernel.unit
        if self.default.fixed_tiles:
            return [(self.default.mr, self.default.nr)]
        sizes = product(range(THIN, MAX_TILE_ROWS + 1), range(PANEL, 5 * PANEL, PANEL))
        fitting = [
            (mr, nr) for mr, nr in sizes if (mr + 1) * nr // unit.lanes + 2 <= unit.registers
        ]
        return list(dict.fromkeys([(self.default.mr, self.default.nr), *fitting]))


def attention_spaces(function: ir.Operation, cpu: Cpu, position: int) -> list[AttentionSpace]:
    kernel = AttentionKernel.read(function, cpu, position)
    holders = [kernel.op.value_product.op]
    tunable = (each for each in kernel.schedule.variants if isinstance(each, Outer))
    return [AttentionSpace(name_of(function, x), x, holders, position, kernel) for x in tunable]
