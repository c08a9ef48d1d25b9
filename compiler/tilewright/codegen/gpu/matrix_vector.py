"""A few rows times a panel of columns. Each weight is read once, straight into a register.

A team of threads shares out K, so that a narrow matrix still keeps many loads in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.gpu.quads import add_outer_products, zero_quad
from tilewright.codegen.gpu.sources import Elements, QuantizedSource
from tilewright.codegen.gpu.workgroups import Team, Workgroup
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.gpu_variants import GpuVariant
from tilewright.targets.gpus import QUAD, THREADS

# With this unrolling, a thread has 128 bytes of 16-bit weights in flight.
_UNROLL = 4


@dataclass(frozen=True)
class Slices:
    """A team's slices of K. A thread's accumulators are quads, by contraction and then by row."""

    team: Team
    rows: int
    column: Index
    accumulator: ir.Type

    @staticmethod
    def of(
        group: Workgroup, variant: GpuVariant, column: Index, along_k: bool, accumulator: ir.Type
    ) -> "Slices":
        """Forms the teams so that neighbouring threads read neighbouring weights."""
        teams = variant.nc // QUAD
        team = Team(group, THREADS // teams, 1 if along_k else teams)
        return Slices(team, variant.mr, column + team.number * QUAD, accumulator)

    def zeros(self, contractions: int) -> list[ir.Value]:
        return [zero_quad(self.accumulator)] * (contractions * self.rows)

    def multiply(
        self,
        lhs: Elements,
        rhs: Sequence[Elements | QuantizedSource],
        depth: Extent,
        acc: Sequence[ir.Value],
    ) -> list[ir.Value]:
        vector, step = replace(lhs, along_k=True), max(each.step for each in rhs)
        is_even, firsts = depth.factor % step == 0, range(0, step, QUAD)

        def advance(number: Index, totals: list[ir.Value]) -> list[ir.Value]:
            k = number * step
            rows = [
                [vector.fetch(Index(row), k + first, is_even)() for first in firsts]
                for row in range(self.rows)
            ]
            remaining, added = iter(totals), []
            for source in rhs:
                starts = range(0, step, source.step)
                weights = [x for at in starts for x in source.steps(self.column, k + at, is_even)]
                for row in rows:
                    added.append(next(remaining))
                    for first, left in zip(firsts, row, strict=True):
                        added[-1] = add_outer_products(
                            added[-1], left, weights[first : first + QUAD]
                        )
            return added

        count = depth.evaluate(self.team.group.bindings.size).ceildiv(step)
        return self.team.share(count, _UNROLL, list(acc), advance)

    def finished(self, acc: Sequence[ir.Value]) -> Iterator[tuple[Index, Index, list[ir.Value]]]:
        """Sums over the team, and yields one row's quads in each of its first members."""
        starts = range(0, len(acc), self.rows)
        totals = [self.team.own_sum(acc[at : at + self.rows]) for at in starts]
        for _ in emit.when(self.team.member < self.rows):
            yield self.team.member, self.column, totals
