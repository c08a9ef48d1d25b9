"""The default blocks for a GPU's matrix units. The register tile is a subgroup's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.mlir import ir, tensors
from tilewright.schedule.gpu_variants import OnMatrixUnits
from tilewright.targets import Gpu
from tilewright.targets.gpus import THREADS
from tilewright.targets.matrix_units import CELL_BYTES, SIDE, MatrixUnit
from tilewright.targets.table import KIB

# MC, NC and KC. The subgroups of the small blocks share out K, so that a small result still has
# many workgroups, and each keeps many loads in flight.
_BLOCKS = ((16, 32, 128), (64, 64, 64), (128, 128, 64))
# This block takes all of a core's registers and shared memory, which pays only with wgmma.
_LARGEST = (128, 256, 64)
# A fifth stage would hide no more of the latency of memory.
_MAX_STAGES = 4
# The bytes of a workgroup's memory that are left for the other variants in the same kernel.
_RESERVED_BYTES = 12 * KIB
# Beyond this, the accumulators of a subgroup's queries would leave no registers for their scores.
_MAX_FEATURES = 128
_KEYS = 64


class ProblemSizes(NamedTuple):
    """The sizes of a contraction, each None if it is dynamic."""

    batch: int | None
    rows: int | None
    columns: int | None
    has_bytes: bool = False


def units_for(gpu: Gpu, lhs: ir.Value, *others: ir.Value) -> list[MatrixUnit]:
    """Lists the matrix units that can multiply these tensors. 16 bits hold any float8 exactly."""
    element = tensors.element_type(lhs)
    types = map(tensors.element_type, others)
    is_alike = all(each == element or tensors.is_float8(each) for each in types)
    return gpu.units_for(str(element)) if is_alike else []


def contraction_variants(
    gpu: Gpu, units: Sequence[MatrixUnit], has_static_rows: bool, has_bytes: bool = False
) -> Iterator[OnMatrixUnits]:
    """Yields variants by size. With dynamic rows, the largest would starve the others of cores."""
    has_largest = units[-1].subgroups > 1 and has_static_rows
    for mc, nc, kc in (*_BLOCKS, _LARGEST) if has_largest else _BLOCKS:
        unit = units[-1] if mc >= units[-1].subgroups * SIDE else units[0]
        mr, nr = _register_tile(mc, nc, THREADS // gpu.subgroup_size, unit)
        while (stages := _count_stages((mc + nc) * kc, 0, gpu, unit)) < _least_stages(unit):
            kc //= 2
        yield OnMatrixUnits(mr, nr, mc, nc, kc << has_bytes, unit=unit.name, stages=stages)


def for_contractions(variant: OnMatrixUnits, contractions: int) -> OnMatrixUnits | None:
    """Narrows a variant so that several right-hand sides fit where one did, or returns None."""
    parts = 1 << (contractions - 1).bit_length()
    is_wide = variant.nr >= parts * SIDE
    return replace(variant, nr=variant.nr // parts, nc=variant.nc // parts) if is_wide else None


def attention_variant(
    depth: int, width: int, is_plain: bool, gpu: Gpu, unit: MatrixUnit
) -> OnMatrixUnits | None:
    """Gives each subgroup 16 queries. Returns None if a head is too deep for shared memory.

    Plain attention has only a scale and masks that hide keys, and so needs few registers.
    """
    depth, width = (math.ceil(each / SIDE) * SIDE for each in (depth, min(width, _MAX_FEATURES)))
    queries = THREADS // gpu.subgroup_size * SIDE
    # With two workgroups on a core, one's softmax runs while wgmma multiplies for the other.
    shared = [(_KEYS, 2)] * (is_plain and unit.subgroups > 1)
    for keys, occupancy in (*shared, (_KEYS, 1), (_KEYS // 2, 1)):
        share = replace(gpu, workgroup_bytes=gpu.workgroup_bytes // occupancy)
        stages = min(_count_stages(keys * (depth + width), queries * depth, share, unit), 3)
        if stages >= 2:
            sizes = SIDE, width, queries, width, keys
            return OnMatrixUnits(*sizes, unit=unit.name, stages=stages, occupancy=occupancy)
    return None


def _register_tile(mc: int, nc: int, subgroups: int, unit: MatrixUnit) -> tuple[int, int]:
    """Chooses MR and NR. A square tile loads the least, but wgmma takes whole rows."""
    if unit.subgroups > 1:
        return SIDE, nc
    mr, nr = min(mc, 2 * SIDE), min(nc, 2 * SIDE)
    while mc * nc > subgroups * mr * nr:
        mr, nr = (2 * mr, nr) if mr <= nr else (mr, 2 * nr)
    return mr, nr


def _count_stages(elements: int, fixed: int, gpu: Gpu, unit: MatrixUnit) -> int:
    """Counts the stages that fit. Copies through registers have no use for more than two."""
    capacity = (gpu.workgroup_bytes - _RESERVED_BYTES) // CELL_BYTES - fixed
    return min(capacity // elements, _MAX_STAGES if unit.copies_async else 2)


def _least_stages(unit: MatrixUnit) -> int:
    return 3 if unit.copies_async else 2
