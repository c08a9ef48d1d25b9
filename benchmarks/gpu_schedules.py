"""The schedules that a GPU bundle times beside a kernel's default."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.schedule import gpu_heuristics, matrix_heuristics
from tilewright.schedule.gpu_variants import (
    GpuVariant,
    OnMatrixUnits,
    Sliced,
)
from tilewright.targets import Gpu
from tilewright.targets.gpus import THREADS
from tilewright.targets.matrix_units import MATRIX_UNITS, SIDE


def rivals(variant: GpuVariant, gpu: Gpu, is_attention: bool) -> list[GpuVariant]:
    if isinstance(variant, OnMatrixUnits):
        found: list[GpuVariant] = [*_on_matrix_units(variant, gpu, is_attention)]
    elif isinstance(variant, Sliced):
        found = [replace(variant, nc=columns) for columns in (variant.nc // 2, variant.nc * 2)]
    else:
        found = [] if is_attention else list(_in_registers())
    return [each for each in dict.fromkeys(found) if each != variant]


def _in_registers() -> Iterator[GpuVariant]:
    yield from (variants := gpu_heuristics.tile_variants())
    yield replace(variants[-1], kc=32)
    yield replace(variants[-1], nr=8, nc=128, occupancy=1)


def _on_matrix_units(
    variant: OnMatrixUnits, gpu: Gpu, is_attention: bool
) -> Iterator[OnMatrixUnits]:
    unit = MATRIX_UNITS[variant.unit]
    if not is_attention:
        units = list(map(MATRIX_UNITS.__getitem__, gpu.matrix_units))
        yield from matrix_heuristics.contraction_variants(gpu, units, has_static_rows=True)
    parts = THREADS // gpu.subgroup_size * variant.mr * variant.nr // (variant.mc * variant.nc)
    if variant.kc >= 2 * parts * SIDE:
        yield replace(variant, kc=variant.kc // 2)
    if variant.stages > (3 if unit.subgroups > 1 and not is_attention else 2):
        yield replace(variant, stages=variant.stages - 1, occupancy=1)
    if unit.subgroups > 1 and is_attention:
        yield replace(variant, unit=gpu.matrix_units[0], occupancy=1)
        yield replace(variant, occupancy=1)
        yield replace(variant, kc=2 * variant.kc, stages=2, occupancy=1)
