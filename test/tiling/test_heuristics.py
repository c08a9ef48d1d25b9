"""Properties of the default schedules, for CPUs that the machine at hand may not be."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest

from tilewright.codegen.cpu.loop_nest import scratch_parts
from tilewright.codegen.cpu.problem import Problem
from tilewright.schedule.cpu_heuristics import choose_schedule
from tilewright.schedule.cpu_variants import Access, Outer, from_fields
from tilewright.schedule.traits import Order, Side, Traits
from tilewright.targets import CPUS
from tilewright.targets.table import CACHE_LINE

SIDES = [
    Side(extent, order, is_f32)
    for extent in (None, 1, 7, 100, 5000)
    for order in Order
    for is_f32 in (False, True)
]
DEPTHS = (None, 1, 64, 700, 2700, 100_000)


def one_contraction(depth):
    """Returns as much of a `Problem` as the kernel generator reads to size the scratch."""
    problem = SimpleNamespace(
        contractions=[None], windows=None, image=None, depth=SimpleNamespace(static=depth)
    )
    problem.keeps_accumulators = partial(Problem.keeps_accumulators, problem)
    problem.packs_halves = problem.has_remainder = lambda _variant: False
    return problem


@pytest.mark.slow
@pytest.mark.parametrize("cpu", sorted(set(CPUS.values()), key=str), ids=lambda c: c.vectors.name)
def test_what_the_generator_allocates_fits_what_stock_iree_gives_a_worker(cpu):
    for lhs, rhs, depth in itertools.product(SIDES, SIDES, DEPTHS):
        for variant in choose_schedule(Traits(lhs, rhs, depth), cpu).variants:
            elements = sum(scratch_parts(one_contraction(depth), variant))
            assert 4 * elements < cpu.l2_bytes, (lhs, rhs, depth, variant)


@pytest.mark.parametrize("columns", [128, 512, 1024])
def test_tiles_of_a_tall_int8_contraction_write_whole_cache_lines(columns):
    sides = Side(784, Order.ALONG_K, True), Side(columns, Order.PACKED, True)
    traits = Traits(*sides, depth=64, in_words=True, narrow_terms=0)
    (variant,) = choose_schedule(traits, CPUS["znver4"]).variants
    assert variant.nr % CACHE_LINE == variant.nc % CACHE_LINE == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"form": "dot", "rhs": "staged"},
        {"form": "8-bit"},
        {"form": "squares"},
        {"lhs": "resident", "columns_first": True},
        {"lhs": "resident", "fetch": "next-block"},
        {"rhs": "indirect"},
        {"rhs": "staged", "kc": 100},
        {"mc": 100},
    ],
)
def test_an_invalid_schedule_cannot_be_written_down(changes):
    valid = Outer(8, 48, 240, 480, 256, lhs=Access.IN_PLACE, rhs=Access.IN_PLACE)
    assert from_fields(valid.to_fields()) == valid
    with pytest.raises(ValueError):
        from_fields(valid.to_fields() | changes)


def test_static_rows_are_shared_evenly_among_tiles():
    traits = Traits(Side(8, Order.ALONG_K, True), Side(4096, Order.PACKED, True), 4096)
    assert [path.mr for path in choose_schedule(traits, CPUS["znver3"]).variants] == [4]
