"""The default schedule of a contraction, computed from the target table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from tilewright.core.storage.quantization import Quantization
from tilewright.schedule.cpu_variants import (
    Access,
    CpuSchedule,
    CpuVariant,
    Dot,
    Fetch,
    Outer,
)
from tilewright.schedule.resident import ResidentRows, integer_rows, integer_tile
from tilewright.schedule.roles import THIN
from tilewright.schedule.schedules import JOBS_PER_WORKER, PANEL, Schedule
from tilewright.targets import Cpu, VectorUnit

F32_BYTES = 4
# Two multiply-add pipes with a latency of four cycles need this many independent sums.
CHAINS = 8
# Rows a multiple of 4 KiB apart share a set of L1, so no more than this many are read in place.
MAX_TILE_ROWS = _L1_WAYS = 8
# Up to this many tiles of rows, a call is paced by streaming the right-hand side, and widening
# it at each use (half a cycle a vector) costs less than staging it once (four cycles).
_FEW_TILES = 8
# Scratch is capped by what stock IREE gives a worker, which is the size of its L2. Beyond this
# size the blocks gain nothing, and a program would only run on fewer machines.
MAX_SCRATCH_BYTES = 1 << 20
# Short rows of a right-hand side that is contiguous along N are followed this many at a time,
# which is about what hardware prefetchers track.
_STREAMS = 16
# A block's depth over its width. Depth means long streams and few visits to the partial sums;
# width means fewer passes over the left-hand side, which matters once that outgrows L2.
_ASPECT = 10
# A right-hand side that is contiguous along N is read in pieces as long as the block is wide.
_ASPECT_ACROSS_K = 4
_HALF_L1_BYTES = 16 << 10
# With few rows, the first block of a job is the one that nothing fetches ahead, so blocks are
# shallow. This depth still hides a tile's start and end; this width gives whole pages to stream.
_FEW_DEPTH, _FEW_WIDTH = 320, 512
# With a short K, wider jobs than this would be too few to share out.
_MAX_COLUMNS = 1024
# With more columns than this, the arithmetic on a line of the left-hand side takes several times
# as long as memory does to deliver it, and prefetching it only adds instructions.
_NARROW_COLUMNS = 256
# Hardware prefetchers get going within half a page, and follow a longer row by themselves.
_SHORT_ROW = 512
# With up to this many rows, waiting for weights from memory would show.
# Each panel is then fetched while the one before is in use. A job has several: its first is cold.
_FEW_ROWS, _PANELS_WIDTH, _PANELS_DEPTH = 128, 96, 512
# So few weights stay in L2 whole, as do any that take up to this part of it. Each row of the
# left-hand side is then read only once, and each row of the result written in one piece.
_SMALL_WEIGHTS, _SMALL_SHARE = 32 << 10, 4
# With no more K than this, writing the result sets the pace, and that wants long pieces of rows.
_SHALLOW = 64
# A left-hand side of this size is still in the last cache after the kernel that wrote it.
_CACHED_ELEMENTS = 1 << 20
# A block of weights has repaid its trip from memory after this many rows.
_SMALL_JOB_ROWS = 288
# A lower tile loads the right-hand side more often, which a smaller saving would not repay.
_WORTH_A_ROW = 0.97
# The elements of a quarter of the smallest L2 cache.
_SHARED_SUMS = 16 << 10
# The scores of a tile of queries for this many keys take a quarter of L1.
_MAX_ATTENTION_BLOCK = 256


class Order(Enum):
    """Where an operand's neighbouring elements lie."""

    PACKED = auto()
    ALONG_K = auto()
    ACROSS_K = auto()


@dataclass(frozen=True)
class Side:
    extent: int | None
    """M or N, if static."""
    order: Order
    is_word: bool
    """Whether a tile can multiply its elements as they are: f32, pairs of bf16, or Arm's f16."""
    is_float8: bool = False
    """Widening one takes so long that only a single row should do it in its tile."""

    @property
    def is_ready(self) -> bool:
        return self.order is Order.PACKED and self.is_word


@dataclass(frozen=True)
class Problem:
    lhs: Side
    rhs: Side
    depth: int | None
    """K, if static."""
    run: int | None = None
    """In a convolution: the part of K that one tap has."""
    quantization: Quantization | None = None
    """Of the right-hand side."""
    in_pairs: bool = False
    is_f16: bool = False
    """Whether both operands are."""


def choose_schedules(problem: Problem, cpus: Sequence[Cpu]) -> list[CpuSchedule]:
    """For each CPU. Constant rows are packed once, in panels as high as the lowest tile."""
    schedules = [choose_schedule(problem, cpu) for cpu in cpus]
    if problem.lhs.order is not Order.PACKED or len(cpus) == 1:
        return schedules
    paths = [path for each in schedules for path in each.paths]
    mr = min(path.mr for path in paths)
    return [Schedule((replace(x, mr=mr, mc=x.mc // mr * mr),)) for x in paths]


def choose_schedule(problem: Problem, cpu: Cpu) -> CpuSchedule:
    if problem.is_f16 and cpu.vectors.microkernel("f16"):
        lhs, rhs = (replace(each, is_word=True) for each in (problem.lhs, problem.rhs))
        problem = replace(problem, lhs=lhs, rhs=rhs)
    if (
        problem.quantization
        and problem.depth
        and not problem.run
        and problem.lhs.order is not Order.PACKED
    ):
        rows = ResidentRows(integer_rows(problem.quantization, cpu), problem.depth)
        tile = integer_tile(cpu.vectors)
        # Rows that spill out of a small cache still beat decoding the weights to floats.
        for roomy in (cpu, replace(cpu, l2_bytes=MAX_SCRATCH_BYTES)):
            if rows.fitting(_scratch(roomy)) >= tile[0]:
                return _resident_schedule(problem, rows, tile, roomy)
    paths = [_few_rows_path(problem, cpu), _many_rows_path(problem, cpu)]
    if problem.quantization:  # packing decodes the weights, and prefetches by itself
        return _fitted([replace(each, fetch=Fetch.NOTHING) for each in paths], problem, cpu)
    return _fitted([*([] if problem.run else _streaming_paths(problem, cpu)), *paths], problem, cpu)


def prologue_pays(rows: int | None, columns: int, depth: int, cpu: Cpu) -> bool:
    """For float weights: whether to compute the rows in the same kernel."""
    is_low = (rows or 0) <= _FEW_TILES * register_tile(cpu.vectors, columns)[0]
    return is_low and ResidentRows("f32", depth).can_share_weights(_scratch(cpu))


def prologue_schedule(rows: int | None, columns: int, depth: int, cpu: Cpu) -> CpuSchedule:
    resident, tile = ResidentRows("f32", depth), register_tile(cpu.vectors, columns)
    if not resident.can_share_weights(_scratch(cpu)):  # a fallback, with a smaller cache
        cpu = replace(cpu, l2_bytes=MAX_SCRATCH_BYTES)
    sides = Side(rows, Order.ALONG_K, True), Side(columns, Order.PACKED, True)
    return _resident_schedule(Problem(*sides, depth), resident, tile, cpu)


def depthwise_schedule(rows: int | None, columns: int, depth: int, cpu: Cpu) -> CpuSchedule | None:
    """For a product that computes its rows by a depthwise convolution, if they can be resident.

    Small weights stay in L2, so each tile of rows is computed into L1 and used at once. Larger ones
    stream past one block of rows for each worker, so that none is computed twice.
    """
    resident, (mr, nr) = ResidentRows("f32", depth), register_tile(cpu.vectors, columns)
    if not resident.can_share_weights(MAX_SCRATCH_BYTES):
        return None
    room = _scratch(cpu) if resident.can_share_weights(_scratch(cpu)) else MAX_SCRATCH_BYTES
    path = replace(resident.many_rows_path(mr, nr, columns, room), jobs_per_worker=1)
    if columns * depth * F32_BYTES <= cpu.l2_bytes // 2:
        path = replace(path, fetch=Fetch.NEXT_ROWS, jobs_per_worker=JOBS_PER_WORKER)
    sides = Side(rows, Order.ALONG_K, True), Side(columns, Order.PACKED, True)
    (fitted,) = _fitted([path], Problem(*sides, depth), cpu).paths
    return Schedule((replace(fitted, mc=fitted.mr) if path.takes_rows_in_turn else fitted,))


def _resident_schedule(
    problem: Problem, rows: ResidentRows, tile: tuple[int, int], cpu: Cpu
) -> CpuSchedule:
    many = rows.many_rows_path(*tile, problem.rhs.extent or 1, _scratch(cpu))
    return _fitted([rows.one_row_path(cpu.vectors), many], problem, cpu)


def _fitted(paths: Sequence[CpuVariant], problem: Problem, cpu: Cpu) -> CpuSchedule:
    rows = problem.lhs.extent
    if rows is not None:
        paths = [replace(Schedule(tuple(paths)).for_rows(rows), max_rows=None)]
    return Schedule(tuple(_shrink(path, problem, cpu.vectors.lanes) for path in paths))


def share_scratch(schedule: CpuSchedule, products: int) -> CpuSchedule:
    """For a kernel with several products, all of whose sums wait in the scratch."""

    def shared(path: CpuVariant) -> CpuVariant:
        if path.lhs is Access.PACKED_ONCE:
            return path
        rows = _SHARED_SUMS // (products * path.nc) // path.mr * path.mr
        return replace(path, mc=min(path.mc, max(rows, path.mr)))

    return Schedule(tuple(map(shared, schedule.paths)))


def attention_schedule(
    queries: int | None, keys: int | None, depth: int, width: int, heads: int | None, cpu: Cpu
) -> CpuSchedule:
    """The queries with their sums, and the keys with their values, get a quarter of L2 each.

    A single query reads them in place, for all the `heads` that share them at once. That is None
    unless they lie in rows: a key or a value after the other.
    """
    mr, nr = register_tile(cpu.vectors, width)
    rows = min(_MAX_ATTENTION_BLOCK, _scratch(cpu) // (4 * F32_BYTES * (depth + width)))
    mr = _fit(mr, queries, 1)
    mc, nc = (_fit(max(1, rows // x) * x, size, x) for x, size in ((mr, queries), (nr, keys)))
    staged, kc, lanes = Access.PACKED_PER_BLOCK, _fit(depth, depth, PANEL), cpu.vectors.lanes
    many = Outer(mr, nr, mc, nc, kc, lhs=staged, rhs=staged)
    if heads is None or width % lanes or queries not in (1, None):
        return Schedule((many,))
    mr = _fit(THIN, heads, 1)
    # Registers hold the sums, one step's vectors and two broadcasts.
    room = (cpu.vectors.registers - 2) // (mr + 1)
    together = CHAINS if mr == 1 else min(CHAINS, 1 << (room.bit_length() - 1))
    nc, mc = _fit(_MAX_ATTENTION_BLOCK, keys, CHAINS * lanes), _fit(heads, heads, mr)
    one = Dot(mr, together * lanes, mc, nc, kc, lhs=staged)
    return Schedule((one,) if queries else (replace(one, max_rows=1), many))


def register_tile(vectors: VectorUnit, columns: int | None) -> tuple[int, int]:
    """The tile that wastes least on loads: each step loads its rows and its vectors."""

    def rows(width: int) -> int:
        # Besides the sums, registers hold one step's vectors and two broadcasts.
        return min(_L1_WAYS, (vectors.registers - width - 2) // width)

    def cycles_per_row(width: int) -> float:
        def tile(used: int) -> float:
            return max(rows(width) * used, rows(width) + used, CHAINS) if used else 0

        needed = math.ceil((columns or 0) / vectors.lanes) or CHAINS * width
        whole, rest = divmod(needed, width)
        return (whole * tile(width) + tile(rest)) / (rows(width) * needed)

    per_panel = PANEL // vectors.lanes
    widths = [width for width in range(per_panel, 5, per_panel) if rows(width) >= THIN]
    best = min(widths, key=lambda w: (round(cycles_per_row(w), 2), -w * rows(w), -rows(w)))
    return rows(best), best * vectors.lanes


def _streaming_paths(problem: Problem, cpu: Cpu) -> list[CpuVariant]:
    """For so few rows that each element of the right-hand side is used by one tile only."""
    lanes, lhs = cpu.vectors.lanes, _lhs_access(problem)
    # The rows stay in L2 while the right-hand side streams past them.
    long_k = _scratch(cpu) // (4 * THIN * F32_BYTES) // PANEL * PANEL
    wide = CHAINS * lanes
    match problem.rhs.order:
        case Order.PACKED:
            is_short = problem.in_pairs or (problem.is_f16 and problem.lhs.is_word)
            is_plain = not is_short and problem.lhs.order is not Order.PACKED
            if is_plain and problem.depth and problem.depth <= long_k:
                return [ResidentRows("f32", problem.depth).one_row_path(cpu.vectors)]
            return [Outer(1, wide, 1, 8 * wide, long_k, 1, lhs=lhs, rhs=Access.IN_PLACE)]
        case Order.ALONG_K:
            if problem.lhs.order is not Order.ALONG_K:
                lhs = Access.PACKED_PER_BLOCK
            return [Dot(THIN, PANEL, THIN, 512, long_k, THIN, lhs=lhs)]
    columns = problem.rhs.extent
    whole_vectors = columns is not None and columns % lanes == 0
    rhs = Access.IN_PLACE if whole_vectors else Access.PACKED_PER_BLOCK
    # Few and wide jobs, since each reads only its own piece of every row.
    nc = _scratch(cpu) // (4 * _STREAMS * F32_BYTES)
    kc, fetch = _STREAMS, Fetch.NEXT_BLOCK
    if cpu.prefetch_fills_l1:  # all the rows of a block, and of the next, may share one set
        kc, fetch = _STREAMS if Access.PACKED_PER_BLOCK in (lhs, rhs) else _L1_WAYS, Fetch.NOTHING
    return [
        Outer(mr, nr, mr, nc // nr * nr, kc, mr, jobs_per_worker=2, lhs=lhs, rhs=rhs, fetch=fetch)
        for mr, nr in [(1, wide), register_tile(cpu.vectors, columns)]
    ]


def _few_rows_path(problem: Problem, cpu: Cpu) -> Outer:
    """Tiles of rows pass over a small block of the right-hand side while the next one arrives."""
    mr, nr = register_tile(cpu.vectors, problem.rhs.extent)
    lhs, rhs = _lhs_access(problem), _rhs_access(problem, cpu, reuse_widened=False)
    if problem.rhs.is_ready and lhs is Access.IN_PLACE:
        rows = math.ceil(_FEW_ROWS / mr) * mr
        nc = max(1, _PANELS_WIDTH // nr) * nr
        return Outer(
            mr, nr, rows, nc, _PANELS_DEPTH, rows, lhs=lhs, rhs=rhs, fetch=Fetch.NEXT_PANEL
        )
    is_shallow = problem.depth is not None and problem.depth <= _FEW_DEPTH
    # Only width repays staging the rows, reading pieces of rows, or starting a job of one block.
    wide = lhs is Access.PACKED_PER_BLOCK or problem.rhs.order is Order.ACROSS_K or is_shallow
    nc = _fit(_FEW_WIDTH // nr * nr, problem.rhs.extent, nr) if wide else nr
    # This block, the next and the sums get at most a quarter of the scratch each.
    kc = min(_FEW_DEPTH, _scratch(cpu) // (4 * F32_BYTES * nc) // PANEL * PANEL)
    rows = _FEW_TILES * mr
    return Outer(mr, nr, rows, nc, kc, rows, lhs=lhs, rhs=rhs, fetch=Fetch.NEXT_BLOCK)


def _many_rows_path(problem: Problem, cpu: Cpu) -> Outer:
    """A block of the right-hand side stays in L2 while tiles of rows pass over it."""
    mr, nr = register_tile(cpu.vectors, problem.rhs.extent)
    lhs, rhs = _lhs_access(problem), _rhs_access(problem, cpu, reuse_widened=True)
    # The block and the partial sums get 3/8 of the scratch each, which leaves the cache room for
    # the rows that pass through. A staged left-hand side makes it three parts of a quarter.
    part = _scratch(cpu) // F32_BYTES * (2 if lhs is Access.PACKED_PER_BLOCK else 3) // 8
    block = part if rhs is Access.PACKED_PER_BLOCK or problem.rhs.is_word else 2 * part
    aspect = _ASPECT_ACROSS_K if problem.rhs.order is Order.ACROSS_K else _ASPECT
    width = math.sqrt(block / (1 if lhs is Access.PACKED_PER_BLOCK else aspect))
    nc = _fit(max(1, round(width / nr)) * nr, problem.rhs.extent, nr)
    # If one block covers K, no sums outlive their tile, and the block may take some of their room.
    is_one_pass = problem.depth is not None and problem.depth * nc <= block * 4 // 3
    kc = _fit((2 if is_one_pass else 1) * block // nc // PANEL * PANEL, problem.depth, PANEL)
    mc = part // max(nc, kc if lhs is Access.PACKED_PER_BLOCK else 0)
    if is_one_pass:
        nc = max(nc, min(block // kc, _MAX_COLUMNS) // nr * nr)
    is_ready, depth = problem.rhs.is_ready, problem.depth
    if (
        is_ready
        and depth
        and 2 * nr * depth <= block * 4 // 3
        and lhs is not Access.PACKED_PER_BLOCK
    ):
        # With no staging to repay, small blocks that cover K share the work out best.
        columns = problem.rhs.extent
        small = max(_SMALL_WEIGHTS, _scratch(cpu) // (_SMALL_SHARE * F32_BYTES))
        is_small = columns and columns <= min(small // depth, _MAX_COLUMNS)
        is_wide = is_small or depth <= _SHALLOW
        nc = _fit(_MAX_COLUMNS // nr * nr if is_wide else 2 * nr, columns, nr)
        mc, kc = min(mc, _SMALL_JOB_ROWS), _fit(depth, depth, PANEL)
    narrow = problem.rhs.extent is not None and problem.rhs.extent <= _NARROW_COLUMNS
    cold = narrow and lhs is Access.IN_PLACE and problem.lhs.order is Order.ALONG_K
    is_cached = is_ready and (problem.lhs.extent or math.inf) * (depth or 0) <= _CACHED_ELEMENTS
    helps = (kc <= _SHORT_ROW and not is_cached) or not cpu.prefetch_fills_l1
    fetch = Fetch.NEXT_ROWS if cold and helps else Fetch.NOTHING
    return Outer(mr, nr, max(1, mc // mr) * mr, nc, kc, lhs=lhs, rhs=rhs, fetch=fetch)


def _rhs_access(problem: Problem, cpu: Cpu, reuse_widened: bool) -> Access:
    """Panels are read where they lie, and so is a matrix that is small enough to stay in L1."""
    rhs = problem.rhs
    if problem.quantization or rhs.is_float8:
        in_place = False
    elif rhs.order is Order.PACKED:
        in_place = rhs.is_word or not (reuse_widened and cpu.widening_stalls_fma)
    elif (
        rhs.order is Order.ALONG_K
        or rhs.extent is None
        or problem.depth is None
        or problem.in_pairs
    ):
        in_place = False
    else:
        is_small = rhs.extent * problem.depth * F32_BYTES <= _HALF_L1_BYTES
        in_place = is_small and rhs.is_word and rhs.extent % cpu.vectors.lanes == 0
    return Access.IN_PLACE if in_place else Access.PACKED_PER_BLOCK


def _lhs_access(problem: Problem) -> Access:
    """A tile broadcasts f32 straight from memory, as long as each line is used up."""
    if problem.run:
        return Access.INDIRECT
    readable = problem.lhs.is_word and problem.lhs.order is not Order.ACROSS_K
    return Access.IN_PLACE if readable else Access.PACKED_PER_BLOCK


def _scratch(cpu: Cpu) -> int:
    return min(cpu.l2_bytes, MAX_SCRATCH_BYTES)


def _shrink(path: CpuVariant, problem: Problem, lanes: int) -> CpuVariant:
    mr, unit = _fit(path.mr, problem.lhs.extent, 1), min(PANEL, path.kc)
    if path.form == Outer.form and problem.lhs.extent:
        mr = _even_rows(mr, path.nr // lanes, problem.lhs.extent)
    if problem.run:  # a block holds whole taps
        unit = math.lcm(problem.run, path.k_unit)
    kc = _fit(max(1, path.kc // unit) * unit, problem.depth, unit)
    return replace(
        path,
        mr=mr,
        mc=_fit(math.ceil(path.mc / mr) * mr, problem.lhs.extent, mr),
        nc=_fit(path.nc, problem.rhs.extent, path.nr),
        kc=path.kc if path.lhs is Access.PACKED_ONCE else kc,
    )


def _even_rows(mr: int, width: int, rows: int) -> int:
    """One row less, if that spares a last tile too low to keep the multiply-adds busy."""

    def cycles(height: int) -> int:
        whole, rest = divmod(rows, height)
        return whole * max(height * width, CHAINS) + (rest and max(rest * width, CHAINS))

    return mr - 1 if mr > 1 and cycles(mr - 1) < _WORTH_A_ROW * cycles(mr) else mr


def _fit(block: int, extent: int | None, unit: int) -> int:
    """The smallest multiple of `unit` that covers a static extent in as few blocks as `block`."""
    if extent is None:
        return block
    parts = max(1, math.ceil(extent / block))
    return max(1, math.ceil(extent / parts / unit)) * unit
