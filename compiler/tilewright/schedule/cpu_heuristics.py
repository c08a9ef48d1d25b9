"""The default schedule of a contraction, computed from the target table."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.schedule.cpu_variants import (
    MATRIX_SIDE,
    Access,
    CpuSchedule,
    CpuVariant,
    Dot,
    Fetch,
    OnMatrixUnit,
    Outer,
)
from tilewright.schedule.matrix_unit import matrix_variant
from tilewright.schedule.packed_once import LEAST_ROWS, PackedRows, integer_rows, integer_tile
from tilewright.schedule.roles import THIN
from tilewright.schedule.schedules import PANEL, WORKGROUPS_PER_WORKER, Schedule
from tilewright.schedule.traits import CHAINS, L1_WAYS, Order, Side, Traits, fit, register_tile
from tilewright.targets import Cpu
from tilewright.targets.table import MAX_SCRATCH_BYTES

F32_BYTES = 4
# With up to this many tiles of rows, the time goes to reading the right-hand side. Widening a
# 16-bit weight at each use (half a cycle a vector) then costs less than packing it (four cycles).
_FEW_TILES = 8
# Short rows of a right-hand side that is contiguous along N are followed this many at a time,
# which is about what hardware prefetchers track.
_STREAMS = 16
# KC over NC. A deeper block is read in longer streams and updates the accumulators in the scratch
# less often. A wider one reads the left-hand side less often, which matters once that outgrows L2.
_ASPECT = 10
# KC over NC for a right-hand side that is contiguous along N, whose streams are NC long.
_ASPECT_ACROSS_K = 4
_HALF_L1_BYTES = 16 << 10
# KC and NC for few rows. Nothing prefetches a workgroup's first block, so blocks are shallow. At
# this depth a tile's setup is still negligible, and at this width a row of the block is a page.
_FEW_DEPTH, _FEW_WIDTH = 320, 512
# The largest NC. With a short K, wider blocks would be too few to share among the workers.
_MAX_COLUMNS = 1024
# With more columns than this, the arithmetic on a line of the left-hand side takes several times
# as long as memory does to deliver it, and prefetching it only adds instructions.
_NARROW_COLUMNS = 256
# Hardware prefetchers get going within half a page, and follow a longer row by themselves.
_SHORT_ROW = 512
# With up to this many rows and packed weights, each panel is prefetched while the one before is
# multiplied. A block is several panels wide, since nothing prefetches its first. The other two
# numbers are NC and KC.
_FEW_ROWS, _PANELS_WIDTH, _PANELS_DEPTH = 128, 96, 512
# Weights stay in L2 whole if they have at most this many elements, or take at most a quarter of it.
# One block then spans N, so the left-hand side is read once and result rows are written whole.
_SMALL_WEIGHTS, _SMALL_SHARE = 32 << 10, 4
# With a K up to this, the time goes to writing the result, which is fastest in wide blocks.
_SHALLOW = 64
# A left-hand side of this size is still in the last cache after the kernel that wrote it.
_CACHED_ELEMENTS = 1 << 20
# MC where one block covers K. Loading the weights from memory is negligible beside these rows.
_SMALL_WORKGROUP_ROWS = 288
# A tile with one row less loads the right-hand side more often, so it must save at least 3%.
_WORTH_A_ROW = 0.97
# The most f32 accumulators for a kernel with several contractions: a quarter of the smallest L2.
_SHARED_ACCUMULATORS = 16 << 10
# The scores of a tile of queries for this many keys take a quarter of L1.
_MAX_ATTENTION_BLOCK = 256


def choose_schedules(traits: Traits, cpus: Sequence[Cpu]) -> list[CpuSchedule]:
    """Chooses a schedule for each CPU. A packed left-hand side is stored once, so they share MR."""
    schedules = [choose_schedule(traits, cpu) for cpu in cpus]
    if traits.lhs.order is not Order.PACKED or len(cpus) == 1:
        return schedules
    variants = [variant for each in schedules for variant in each.variants]
    mr = min(variant.mr for variant in variants)
    return [Schedule((replace(x, mr=mr, mc=x.mc // mr * mr),)) for x in variants]


def choose_schedule(traits: Traits, cpu: Cpu) -> CpuSchedule:
    if traits.is_f16 and cpu.vectors.microkernel("f16"):
        lhs, rhs = (replace(each, is_word=True) for each in (traits.lhs, traits.rhs))
        traits = replace(traits, lhs=lhs, rhs=rhs)
    has_plain_rows = not traits.run and traits.lhs.order is not Order.PACKED
    if traits.quantization and traits.depth and has_plain_rows:
        rows = PackedRows(integer_rows(traits.quantization, cpu), traits.depth)
        tile = integer_tile(cpu.vectors)
        if scratch := _scratch_for(rows, tile[0], cpu):
            return _packed_once_schedule(traits, rows, tile, scratch, cpu)
    if traits.microkernel(cpu.vectors).is_on_matrix_unit:
        return _with_matrix_unit(traits, cpu)
    variants = [_few_rows_variant(traits, cpu), _many_rows_variant(traits, cpu)]
    if traits.quantization:  # packing decodes the weights, and prefetches by itself
        return _fitted([replace(each, fetch=Fetch.NOTHING) for each in variants], traits, cpu)
    return _fitted(
        [*([] if traits.run else _streaming_variants(traits, cpu)), *variants], traits, cpu
    )


def prologue_pays(rows: int | None, columns: int, depth: int, cpu: Cpu) -> bool:
    """Tells whether a kernel with float weights should compute its own rows, as by a norm."""
    is_low = (rows or 0) <= _FEW_TILES * register_tile(cpu.vectors, columns)[0]
    return is_low and PackedRows("f32", depth).fitting(_scratch(cpu)) >= LEAST_ROWS


def prologue_schedule(rows: int | None, columns: int, depth: int, cpu: Cpu) -> CpuSchedule:
    packed, tile = PackedRows("f32", depth), register_tile(cpu.vectors, columns)
    scratch = _scratch_for(packed, LEAST_ROWS, cpu) or MAX_SCRATCH_BYTES
    sides = Side(rows, Order.ALONG_K, True), Side(columns, Order.PACKED, True)
    return _packed_once_schedule(Traits(*sides, depth), packed, tile, scratch, cpu)


def depthwise_schedule(rows: int | None, columns: int, depth: int, cpu: Cpu) -> CpuSchedule | None:
    """Schedules a contraction after a depthwise convolution. Returns None if no rows fit.

    Small weights stay in L2, so each tile of rows is computed into L1 and used at once. Larger ones
    stream past one block of rows for each worker, so that no row is computed twice.
    """
    packed, (mr, nr) = PackedRows("f32", depth), register_tile(cpu.vectors, columns)
    if not (scratch := _scratch_for(packed, LEAST_ROWS, cpu)):
        return None
    variant = replace(packed.many_rows_variant(mr, nr, columns, scratch), jobs_per_worker=1)
    if columns * depth * F32_BYTES <= cpu.l2_bytes // 2:
        variant = replace(variant, fetch=Fetch.NEXT_ROWS, jobs_per_worker=WORKGROUPS_PER_WORKER)
    sides = Side(rows, Order.ALONG_K, True), Side(columns, Order.PACKED, True)
    (fitted,) = _fitted([variant], Traits(*sides, depth), cpu).variants
    return Schedule((replace(fitted, mc=fitted.mr) if variant.takes_rows_in_turn else fitted,))


def _with_matrix_unit(traits: Traits, cpu: Cpu) -> CpuSchedule:
    """Schedules on the matrix unit, but a row or two on vectors, which read weights as fast."""
    many, rows = matrix_variant(traits, _scratch(cpu) // F32_BYTES), traits.lhs.extent
    few = [] if traits.run else _streaming_variants(traits, cpu)
    if not few or (rows or 0) > (few[-1].max_rows or 0):
        return Schedule((many,))
    return Schedule((*_fitted(few, traits, cpu).variants, *([] if rows else [many])))


def _packed_once_schedule(
    traits: Traits, rows: PackedRows, tile: tuple[int, int], scratch: int, cpu: Cpu
) -> CpuSchedule:
    many = rows.many_rows_variant(*tile, traits.rhs.extent or 1, scratch)
    return _fitted([rows.one_row_variant(cpu.vectors, traits.rhs.extent), many], traits, cpu)


def _fitted(variants: Sequence[CpuVariant], traits: Traits, cpu: Cpu) -> CpuSchedule:
    rows = traits.lhs.extent
    if rows is not None:
        variants = [replace(Schedule(tuple(variants)).for_rows(rows), max_rows=None)]
    return Schedule(tuple(_shrink(variant, traits, cpu.vectors.lanes) for variant in variants))


def share_scratch(schedule: CpuSchedule, contractions: int) -> CpuSchedule:
    """Lowers MC for a kernel with several contractions, whose accumulators share the scratch."""

    def shared(variant: CpuVariant) -> CpuVariant:
        if variant.lhs is Access.PACKED_ONCE:
            return variant
        rows = _SHARED_ACCUMULATORS // (contractions * variant.nc) // variant.mr * variant.mr
        return replace(variant, mc=min(variant.mc, max(rows, variant.mr)))

    return Schedule(tuple(map(shared, schedule.variants)))


def attention_schedule(
    queries: int | None,
    keys: int | None,
    depth: int,
    width: int,
    heads: int | None,
    in_pairs: bool,
    cpu: Cpu,
) -> CpuSchedule:
    """Schedules attention: a quarter of L2 for queries and sums, and one for keys and values.

    A single query reads the keys and values in place, once for all the `heads` that share them.
    `heads` is None if that cannot be done, because a key or a value is not contiguous.
    """
    mr, nr = register_tile(cpu.vectors, width)
    rows = min(_MAX_ATTENTION_BLOCK, _scratch(cpu) // (4 * F32_BYTES * (depth + width)))
    kind, mr = Outer, fit(mr, queries, 1)
    if in_pairs and cpu.vectors.for_pairs().is_on_matrix_unit:
        kind, mr, nr = OnMatrixUnit, MATRIX_SIDE, MATRIX_SIDE
    step = math.lcm(nr, 2 * PANEL) if in_pairs else nr
    # MC is rounded up, or a power of two of queries would leave a few that pack all the keys again.
    mc = fit(math.ceil(rows / mr) * mr, queries, mr)
    nc = fit(max(1, rows // step) * step, keys, step)
    packed, kc, lanes = Access.PACKED_PER_BLOCK, fit(depth, depth, PANEL), cpu.vectors.lanes
    many = kind(mr, nr, mc, nc, kc, lhs=packed, rhs=packed)
    if heads is None or width % lanes or queries not in (1, None):
        return Schedule((many,))
    mr = fit(THIN, heads, 1)
    # Registers hold the accumulators, one step's vectors and two broadcasts.
    capacity = (cpu.vectors.registers - 2) // (mr + 1)
    together = CHAINS if mr == 1 else min(CHAINS, 1 << (capacity.bit_length() - 1))
    nc, mc = fit(_MAX_ATTENTION_BLOCK, keys, CHAINS * lanes), fit(heads, heads, mr)
    one = Dot(mr, together * lanes, mc, nc, kc, lhs=packed)
    return Schedule((one,) if queries else (replace(one, max_rows=1), many))


def _streaming_variants(traits: Traits, cpu: Cpu) -> list[CpuVariant]:
    """Returns the variants for so few rows that only one tile reads each right-hand element."""
    lanes, lhs = cpu.vectors.lanes, _lhs_access(traits)
    # The rows stay in L2 while the right-hand side streams past them.
    long_k = _scratch(cpu) // (4 * THIN * F32_BYTES) // PANEL * PANEL
    wide = CHAINS * lanes
    match traits.rhs.order:
        case Order.PACKED:
            is_short = traits.in_words or (traits.is_f16 and traits.lhs.is_word)
            is_plain = not (is_short or traits.is_f64) and traits.lhs.order is not Order.PACKED
            if is_plain and traits.depth and traits.depth <= long_k:
                return [
                    PackedRows("f32", traits.depth).one_row_variant(cpu.vectors, traits.rhs.extent)
                ]
            return [Outer(1, wide, 1, 8 * wide, long_k, 1, lhs=lhs, rhs=Access.IN_PLACE)]
        case Order.ALONG_K:
            if traits.lhs.order is not Order.ALONG_K:
                lhs = Access.PACKED_PER_BLOCK
            return [Dot(THIN, PANEL, THIN, 512, long_k, THIN, lhs=lhs)]
    columns = traits.rhs.extent
    whole_vectors = columns is not None and columns % lanes == 0
    rhs = Access.IN_PLACE if whole_vectors else Access.PACKED_PER_BLOCK
    # Workgroups are few and wide, since each reads only NC elements of every row of the weights.
    nc = _scratch(cpu) // (4 * _STREAMS * F32_BYTES)
    kc, fetch = _STREAMS, Fetch.NEXT_BLOCK
    if cpu.prefetch_fills_l1:  # all the rows of a block, and of the next, may share one set
        kc, fetch = _STREAMS if Access.PACKED_PER_BLOCK in (lhs, rhs) else L1_WAYS, Fetch.NOTHING
    return [
        Outer(mr, nr, mr, nc // nr * nr, kc, mr, jobs_per_worker=2, lhs=lhs, rhs=rhs, fetch=fetch)
        for mr, nr in [(1, wide), register_tile(cpu.vectors, columns)]
    ]


def _few_rows_variant(traits: Traits, cpu: Cpu) -> Outer:
    """Blocks so that tiles pass over a small right-hand block while the next one arrives."""
    mr, nr = traits.tile(cpu.vectors)
    lhs, rhs = _lhs_access(traits), _rhs_access(traits, cpu, reuse_widened=False)
    if traits.rhs.is_ready and lhs is Access.IN_PLACE:
        rows = math.ceil(_FEW_ROWS / mr) * mr
        nc = max(1, _PANELS_WIDTH // nr) * nr
        return Outer(
            mr, nr, rows, nc, _PANELS_DEPTH, rows, lhs=lhs, rhs=rhs, fetch=Fetch.NEXT_PANEL
        )
    is_shallow = traits.depth is not None and traits.depth <= _FEW_DEPTH
    # A wide block shares the cost of packing the rows, makes long streams of an operand that is
    # contiguous along N, and spares a shallow K many workgroups. Otherwise one tile is enough.
    wide = lhs is Access.PACKED_PER_BLOCK or traits.rhs.order is Order.ACROSS_K or is_shallow
    nc = fit(_FEW_WIDTH // nr * nr, traits.rhs.extent, nr) if wide else nr
    # This block, the next and the accumulators get at most a quarter of the scratch each.
    kc = min(_FEW_DEPTH, _scratch(cpu) // (4 * F32_BYTES * nc) // PANEL * PANEL)
    rows = _FEW_TILES * mr
    return Outer(mr, nr, rows, nc, kc, rows, lhs=lhs, rhs=rhs, fetch=Fetch.NEXT_BLOCK)


def _many_rows_variant(traits: Traits, cpu: Cpu) -> Outer:
    """Blocks so that a right-hand block stays in L2 while tiles of rows pass over it."""
    mr, nr = traits.tile(cpu.vectors, whole_lines=True)
    lhs, rhs = _lhs_access(traits), _rhs_access(traits, cpu, reuse_widened=True)
    # The right-hand block and the accumulators get 3/8 of the scratch each, which leaves a quarter
    # of L2 for the rows that pass through. If the rows are packed too, each gets a quarter.
    part = _scratch(cpu) // F32_BYTES * (2 if lhs is Access.PACKED_PER_BLOCK else 3) // 8
    block = part if rhs is Access.PACKED_PER_BLOCK or traits.rhs.is_word else 2 * part
    aspect = _ASPECT_ACROSS_K if traits.rhs.order is Order.ACROSS_K else _ASPECT
    width = math.sqrt(block / (1 if lhs is Access.PACKED_PER_BLOCK else aspect))
    nc = fit(max(1, round(width / nr)) * nr, traits.rhs.extent, nr)
    # If one block covers K, the scratch holds only one tile's accumulators, so the block can grow.
    is_one_pass = traits.depth is not None and traits.depth * nc <= block * 4 // 3
    kc = fit((2 if is_one_pass else 1) * block // nc // PANEL * PANEL, traits.depth, PANEL)
    mc = part // max(nc, kc if lhs is Access.PACKED_PER_BLOCK else 0)
    if is_one_pass:
        nc = max(nc, min(block // kc, _MAX_COLUMNS) // nr * nr)
    is_ready, depth = traits.rhs.is_ready, traits.depth
    fits = depth and 2 * nr * depth <= block * 4 // 3
    if is_ready and depth and fits and lhs is not Access.PACKED_PER_BLOCK:
        # Weights that need no packing gain nothing from large blocks; small ones balance the load.
        columns = traits.rhs.extent
        small = max(_SMALL_WEIGHTS, _scratch(cpu) // (_SMALL_SHARE * F32_BYTES))
        is_small = columns and columns <= min(small // depth, _MAX_COLUMNS)
        is_wide = is_small or depth <= _SHALLOW
        nc = fit(_MAX_COLUMNS // nr * nr if is_wide else 2 * nr, columns, nr)
        mc, kc = min(mc, _SMALL_WORKGROUP_ROWS), fit(depth, depth, PANEL)
    narrow = traits.rhs.extent is not None and traits.rhs.extent <= _NARROW_COLUMNS
    cold = narrow and lhs is Access.IN_PLACE and traits.lhs.order is Order.ALONG_K
    is_cached = is_ready and (traits.lhs.extent or math.inf) * (depth or 0) <= _CACHED_ELEMENTS
    helps = (kc <= _SHORT_ROW and not is_cached) or not cpu.prefetch_fills_l1
    fetch = Fetch.NEXT_ROWS if cold and helps else Fetch.NOTHING
    return Outer(mr, nr, max(1, mc // mr) * mr, nc, kc, lhs=lhs, rhs=rhs, fetch=fetch)


def _rhs_access(traits: Traits, cpu: Cpu, reuse_widened: bool) -> Access:
    """Chooses to read panels in place, and also a matrix that is small enough to stay in L1."""
    rhs = traits.rhs
    if traits.quantization or rhs.is_float8:
        in_place = False
    elif rhs.order is Order.PACKED:
        in_place = rhs.is_word or not (reuse_widened and cpu.widening_stalls_fma)
    elif (
        rhs.order is Order.ALONG_K or rhs.extent is None or traits.depth is None or traits.in_words
    ):
        in_place = False
    else:
        is_small = rhs.extent * traits.depth * F32_BYTES <= _HALF_L1_BYTES
        in_place = is_small and rhs.is_word and rhs.extent % cpu.vectors.lanes == 0
    return Access.IN_PLACE if in_place else Access.PACKED_PER_BLOCK


def _lhs_access(traits: Traits) -> Access:
    """Chooses to read rows in place if a tile can broadcast them as they are, in whole lines."""
    if traits.run:
        return Access.INDIRECT
    readable = traits.lhs.is_word and traits.lhs.order is not Order.ACROSS_K
    return Access.IN_PLACE if readable else Access.PACKED_PER_BLOCK


def _scratch(cpu: Cpu) -> int:
    return min(cpu.l2_bytes, MAX_SCRATCH_BYTES)


def _scratch_for(rows: PackedRows, least: int, cpu: Cpu) -> int | None:
    """Returns the bytes of a scratch that holds `least` rows, or None if the largest does not.

    It may exceed this CPU's L2. All CPUs of a program must agree on whether rows are packed once,
    and the alternative for quantized weights is to decode them to floats.
    """
    return next((x for x in (_scratch(cpu), MAX_SCRATCH_BYTES) if rows.fitting(x) >= least), None)


def _shrink(variant: CpuVariant, traits: Traits, lanes: int) -> CpuVariant:
    mr, unit = fit(variant.mr, traits.lhs.extent, 1), min(PANEL, variant.kc)
    if variant.form == Outer.form and traits.lhs.extent:
        mr = _even_rows(mr, variant.nr // lanes, traits.lhs.extent)
    if traits.run:  # a block holds whole taps
        unit = math.lcm(traits.run, variant.k_unit)
    kc = fit(max(1, variant.kc // unit) * unit, traits.depth, unit)
    return replace(
        variant,
        mr=mr,
        mc=fit(math.ceil(variant.mc / mr) * mr, traits.lhs.extent, mr),
        nc=fit(variant.nc, traits.rhs.extent, variant.nr),
        kc=variant.kc if variant.lhs is Access.PACKED_ONCE else kc,
    )


def _even_rows(mr: int, width: int, rows: int) -> int:
    """Returns MR, or one less if that avoids a last tile too low to hide the latency."""

    def cycles(height: int) -> int:
        whole, rest = divmod(rows, height)
        return whole * max(height * width, CHAINS) + (rest and max(rest * width, CHAINS))

    return mr - 1 if mr > 1 and cycles(mr - 1) < _WORTH_A_ROW * cycles(mr) else mr
