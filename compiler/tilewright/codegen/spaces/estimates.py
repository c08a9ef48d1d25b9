"""A model of a contraction's time, which need only tell hopeless schedules from the rest."""

import math
from collections.abc import Sequence

from tilewright.schedule.cpu_heuristics import F32_BYTES
from tilewright.schedule.cpu_variants import Access, CpuVariant, Fetch
from tilewright.targets import Cpu

# The bytes that a core gets in a cycle from beyond its L2 cache.
_FAR_BYTES = 8
# The share of the time for loading from memory that multiplying does not hide.
_EXPOSED = 0.25
_WORKGROUP_CYCLES, _PACKING_CYCLES = 1000, 3
# Workers finish this share of a workgroup's time apart, on average.
_STRAGGLING = 0.1


def contraction_cycles(
    variant: CpuVariant, sizes: Sequence[int], workgroups: Sequence[int], workers: int, cpu: Cpu
) -> float:
    """Estimates a call. `sizes` are the batch, M, N and K; `workgroups` split the first three."""
    batch, rows, columns, depth = sizes
    _, along_m, along_n = workgroups
    lanes, count = cpu.vectors.lanes, math.prod(workgroups)
    cycles = tile_cycles(variant, rows, columns, depth, lanes)
    for access, extent, reads in ((variant.lhs, rows, along_n), (variant.rhs, columns, along_m)):
        size = extent * depth * F32_BYTES
        trips = min(reads, workers) if size <= cpu.l2_bytes // 2 else reads
        cycles += _EXPOSED * trips * size / _FAR_BYTES
        if access in (Access.PACKED_PER_BLOCK, Access.PACKED_ONCE):
            cycles += _PACKING_CYCLES * reads * extent * depth / lanes
    # The operand that the inner loop over tiles reads is loaded again unless it stays in L2.
    by_columns = variant.columns_first or variant.fetch is Fetch.NEXT_PANEL
    passed = rows / along_m if by_columns else columns / along_n
    if passed * min(variant.kc, depth) * F32_BYTES > cpu.l2_bytes * 3 // 4:
        rounds = rows * columns / (variant.nr if by_columns else variant.mr)
        cycles += _EXPOSED * rounds * depth * F32_BYTES / _FAR_BYTES
    one_workgroup = batch * cycles / count + _WORKGROUP_CYCLES
    return one_workgroup * (math.ceil(count / workers) + _STRAGGLING * (workers > 1))


def tile_cycles(variant: CpuVariant, rows: int, columns: int, depth: int, lanes: int) -> float:
    """Adds up the cycles of all the register tiles, including the smaller ones at the edges."""
    heights = _tile_counts(rows, variant.mr)
    widths = _tile_counts(math.ceil(columns / lanes), variant.nr // lanes)
    return sum(
        m * n * variant.tile_cycles(height, width, depth, lanes)
        for height, m in heights
        for width, n in widths
    )


def _tile_counts(extent: int, tile: int) -> list[tuple[int, int]]:
    """Returns the size of the full tiles and of the one at the edge, each with their count."""
    return [(tile, extent // tile), (extent % tile, extent % tile > 0)]
