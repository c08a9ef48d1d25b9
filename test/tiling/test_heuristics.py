"""Properties of the default schedules, for CPUs that the machine at hand may not be."""

import itertools

import pytest

from tilewright.codegen.cpu.packing import PackingBuffer
from tilewright.schedule.cpu_heuristics import Order, Side, Traits, choose_schedule
from tilewright.schedule.schedules import Access
from tilewright.targets import CPUS

SIDES = [
    Side(extent, order, is_f32)
    for extent in (None, 1, 7, 100, 5000)
    for order in Order
    for is_f32 in (False, True)
]
DEPTHS = (None, 1, 64, 700, 2700, 100_000)


@pytest.mark.parametrize("cpu", sorted(set(CPUS.values()), key=str), ids=lambda c: c.vectors.name)
def test_scratch_fits_what_stock_iree_gives_a_worker(cpu):
    for lhs, rhs, depth in itertools.product(SIDES, SIDES, DEPTHS):
        for path in choose_schedule(Traits(lhs, rhs, depth), cpu).variants:
            elements = path.mr * path.nr if depth and depth <= path.kc else path.mc * path.nc
            for access, rows in ((path.lhs, path.mc), (path.rhs, path.nc)):
                elements += PackingBuffer.size(rows, path.kc) * (access is Access.STAGED)
            assert 4 * elements < cpu.l2_bytes, (lhs, rhs, depth, path)


def test_static_rows_are_shared_evenly_among_tiles():
    traits = Traits(Side(8, Order.ALONG_K, True), Side(4096, Order.PACKED, True), 4096)
    assert [path.mr for path in choose_schedule(traits, CPUS["znver3"]).variants] == [4]
