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


def rivals(path: GpuVariant, gpu: Gpu, is_attention: bool) -> list[GpuVariant]:
    if isinstance(path, OnMatrixUnits):
        found: list[GpuVariant] = [*_on_matrix_units(path, gpu, is_attention)]
    elif isinstance(path, Sliced):
        found = [replace(path, nc=columns) for columns in (path.nc // 2, path.nc * 2)]
    else:
        found = [] if is_attention else gpu_heuristics.tile_paths()
    return [each for each in dict.fromkeys(found) if each != path]


def _on_matrix_units(path: OnMatrixUnits, gpu: Gpu, is_attention: bool) -> Iterator[OnMatrixUnits]:
    unit = MATRIX_UNITS[path.unit]
    if not is_attention:
        units = list(map(MATRIX_UNITS.__getitem__, gpu.matrix_units))
        yield from matrix_heuristics.contraction_paths(gpu, units, has_static_rows=True)
    parts = THREADS // gpu.subgroup_size * path.mr * path.nr // (path.mc * path.nc)
    if path.kc >= 2 * parts * SIDE:
        yield replace(path, kc=path.kc // 2)
    if path.stages > (3 if unit.subgroups > 1 and not is_attention else 2):
        yield replace(path, stages=path.stages - 1, occupancy=1)
    if unit.subgroups > 1 and is_attention:
        yield replace(path, unit=gpu.matrix_units[0], occupancy=1)
