"""A model of a contraction's time, which need only tell hopeless schedules from the rest."""

import math
from collections.abc import Sequence

from tilewright.schedule.cpu_heuristics import F32_BYTES
from tilewright.schedule.cpu_variants import Access, CpuVariant, Fetch, OnMatrixUnit
from tilewright.schedule.traits import CHAINS
from tilewright.targets import Cpu

# A core starts two multiply-adds and two loads in a cycle.
_PIPES = 2
# What a core gets from its L2 cache in a cycle, and from beyond it.
_L2_BYTES, _FAR_BYTES = 32, 8
# The share of the time for loading from memory that multiplying does not hide.
_EXPOSED = 0.25
_TILE_CYCLES, _WORKGROUP_CYCLES, _PACKING_CYCLES = 30, 1000, 3
# Workers finish this much of a workgroup apart, on average.
_STRAGGLING = 0.1


def contraction_cycles(
    variant: CpuVariant, sizes: Sequence[int], workgroups: Sequence[int], workers: int, cpu: Cpu
) -> float:
    """`sizes` are the batch, M, N and K, and `workgroups` the parts of the first three."""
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
    # The operand that the inner loop over tiles reads must stay in L2, or each outer round reloads
    # it.
    by_columns = variant.columns_first or variant.fetch is Fetch.NEXT_PANEL
    passed = rows / along_m if by_columns else columns / along_n
    if passed * min(variant.kc, depth) * F32_BYTES > cpu.l2_bytes * 3 // 4:
        rounds = rows * columns / (variant.nr if by_columns else variant.mr)
        cycles += _EXPOSED * rounds * depth * F32_BYTES / _FAR_BYTES
    one_workgroup = batch * cycles / count + _WORKGROUP_CYCLES
    return one_workgroup * (math.ceil(count / workers) + _STRAGGLING * (workers > 1))


def tile_cycles(variant: CpuVariant, rows: int, columns: int, depth: int, lanes: int) -> float:
    """Of all the register tiles, those at the edges included."""

    def tile(height: int, width: int) -> float:
        if isinstance(variant, OnMatrixUnit):  # a square of each operand takes a cycle for a step
            height = math.ceil(height / lanes)
            stores = math.ceil(depth / variant.kc) * height * width * lanes
            return depth * max(height * width, height + width) + stores
        step = max(height * width, height + width, CHAINS) / _PIPES
        step = max(step, width * lanes * F32_BYTES / _L2_BYTES) + (height + width) / 16
        return depth * step + math.ceil(depth / variant.kc) * (_TILE_CYCLES + height * width)

    heights = _pieces(rows, variant.mr)
    widths = _pieces(math.ceil(columns / lanes), variant.nr // lanes)
    return sum(m * n * tile(height, width) for height, m in heights for width, n in widths)


def _pieces(extent: int, tile: int) -> list[tuple[int, int]]:
    """Each size, and how often it occurs."""
    return [(tile, extent // tile), (extent % tile, extent % tile > 0)]
