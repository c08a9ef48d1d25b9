"""Top-k, sorting, scans and accumulating scatters, in which the order of elements matters."""

import math

import pytest
import torch
from torch import nn

import tilewright as tw
from support import DYNAMIC, exhaustive, fenced, generators, kinds, reference_bodies
from together import compiled, example

slow = pytest.mark.slow
MATRIX = ({0: DYNAMIC, 1: DYNAMIC},)


@pytest.fixture(params=["host", pytest.param("gpu", marks=slow)])
def target(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else "host"


def rows_of(length, dtype=torch.float32):
    """Returns five rows: random, full of ties and extremes, ascending, descending and constant."""
    noise = torch.randn(length) * 100
    rows = torch.stack([noise, noise // 50, noise.sort().values, -noise.sort().values, noise * 0])
    if dtype.is_floating_point:
        rows[1, ::7], rows[1, 3::11], rows[1, 5::13] = math.nan, math.inf, -math.inf
        return rows.to(dtype)
    rows, limits = rows.long().to(dtype), torch.iinfo(dtype)
    rows[1, ::7], rows[1, 3::11] = limits.max, limits.min
    return rows


def assert_same(ours, theirs):
    torch.testing.assert_close(tuple(ours), tuple(theirs), rtol=0, atol=0, equal_nan=True)


def first_of_sorted(x, k, largest):
    return [each[:, :k] for each in x.sort(stable=True, descending=largest)]


def sorted_both_ways(x):
    return *x.sort(stable=True), *x.sort(stable=True, descending=True)


def on_both(name, first, *others):
    """Parametrizes a test by `target` and `name`. On lavapipe, which is slow, CI runs the first."""
    cases = [("host", each) for each in (first, *others)] + [pytest.param("gpu", first, marks=slow)]
    cases += exhaustive(*(("gpu", each) for each in others))
    return pytest.mark.parametrize(("target", name), cases, indirect=["target"])


@on_both("dtype", torch.float32, torch.int64, torch.half, torch.uint8)
def test_sorting_is_stable_at_any_length(dtype, target, together):
    def entry(dtype):
        return example(sorted_both_ways, rows_of(9, dtype), dynamic=MATRIX)

    program = together(entry, target=target).program
    assert target != "host" or set(generators(program)) == {"tilewright"}
    for length in (0, 1, 7, 16, 191, 192, 193, 5000):
        x = rows_of(length, dtype)
        assert_same(program(fenced(x)), sorted_both_ways(x))


def top_and_bottom(k, dtype):
    return example(
        lambda x: (*x.topk(k), *x.topk(k, largest=False)), rows_of(300, dtype), dynamic=MATRIX
    )


@pytest.mark.parametrize(("k", "dtype"), [(1, torch.int32), (8, torch.float32), (90, torch.double)])
@compiled(top_and_bottom)
def test_top_k_takes_the_first_of_equal_values(k, dtype, case):
    program = case.program
    assert kinds(program).count("topk") == 2
    for length in (k, k + 31, k + 32, k + 33, 3 * k, 3 * k + 1, 1000, 40_001):
        x = rows_of(length, dtype)
        expected = [*first_of_sorted(x, k, True), *first_of_sorted(x, k, False)]
        assert_same(program(fenced(x)), expected)


@slow
def test_k_can_be_an_argument(target):
    x = rows_of(500)
    program = tw.compile(lambda x, k: x.topk(k), (x, 5), None, (None, DYNAMIC), target)
    for k in (0, 1, 77, 500):
        assert_same(program(x, k), first_of_sorted(x, k, True))
    with pytest.raises(tw.Error, match="500"):
        program(x, 501)


SCANS = {
    "cumsum": lambda x, dim: (x * 2).cumsum(dim).relu(),
    "cumprod": lambda x, dim: x.cumprod(dim),
    "logcumsumexp": lambda x, dim: x.logcumsumexp(dim),
    "cummax": lambda x, dim: x.cummax(dim),
    "cummin": lambda x, dim: x.to(torch.uint8).cummin(dim),
    "counts": lambda x, dim: (x > 0).cumsum(dim),
}


def all_scans(dim):
    def function(x):
        return [scan(x.abs() if name == "cummin" else x, dim) for name, scan in SCANS.items()]

    return example(function, (5, 9), dynamic=MATRIX)


@slow
@on_both("dim", 1, 0)
def test_scans_at_any_size(dim, target, together):
    case = together(all_scans, target=target)
    program, function = case.program, case.entry.model
    assert set(generators(program)) == {"tilewright"}
    for shape in [(1, 1), (3, 7), (16, 32), (130, 257), (2, 3001), (3001, 2)]:
        x = torch.randn(shape)
        torch.testing.assert_close(program(fenced(x)), function(x))


@slow
def test_a_scan_between_other_axes(target):
    def function(x):
        return (x.permute(1, 0, 2, 4, 3) + torch.arange(5)).cumsum(2).transpose(0, 3) * 2

    x = torch.randn(2, 3, 4, 5, 7)
    torch.testing.assert_close(tw.compile(function, (x,), target=target)(x), function(x))


@compiled(lambda: example(lambda x: SCANS["cumsum"](x, 1), (6, 50)))
def test_a_scan_takes_in_the_work_around_it(case):
    assert kinds(case.program) == ["cumsum"]


@compiled(
    lambda: example(lambda x: x.cumprod(0), torch.tensor([0, *[1e200] * 40], dtype=torch.double))
)
def test_a_running_product_stays_zero_before_large_factors(case):
    assert not case.program(*case.entry.args).any()


def scatters_of_rows(width):
    def function(table, index, rows):
        spread = index.view(-1, *[1] * len(width)).expand_as(rows)
        largest = table.scatter_reduce(0, spread, rows, "amax")
        return table.index_add(0, index, rows * 2), largest, table.index_add(0, index[:9], table)

    rows = torch.randint(-9, 9, (800, *width)).float()
    return example(function, (9, *width), torch.randint(9, (800,)), rows)


@slow
@on_both("width", (5,), (), (1,), (72,))
def test_accumulating_scatters_count_every_duplicate(width, target, together):
    case = together(scatters_of_rows, target=target)
    program, function, arguments = case.program, case.entry.model, case.entry.args
    assert set(generators(program)) == {"tilewright"}
    before = arguments[0].clone()
    torch.testing.assert_close(program(*arguments), function(*arguments), atol=1e-4, rtol=1e-5)
    assert torch.equal(arguments[0], before)


def rows_of_many_widths():
    """A row of 20 is two vectors and a remainder with AVX2, as one of 40 is with AVX-512."""

    def function(index, *updates):
        return [torch.ones(9, each.shape[1]).index_add(0, index, each) for each in updates]

    updates = [torch.randint(-9, 9, (800, width)).float() for width in (20, 32, 40, 48, 200)]
    return example(function, torch.randint(9, (800,)), *updates)


@slow
@compiled(rows_of_many_widths)
def test_accumulating_rows_of_two_vectors_and_of_several_workgroups(case):
    case.check_module(tolerance=0)


@slow
def test_a_buffer_accumulates_in_place_and_not_when_a_check_fails():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(6))

        def forward(self, index):
            return self.counts.index_add_(0, index, torch.ones(len(index))) + 0

    index = torch.tensor([1, 1, 4])
    program = tw.compile(Counts(), (index,))
    assert program.signature.in_place
    program(index)
    with pytest.raises(tw.RunError, match="out of range"):
        program(index * 2)
    assert program(index).tolist() == [0, 4, 0, 0, 2, 0]


@compiled(lambda: example(lambda edges, x: torch.bucketize(x, edges), torch.arange(9.0), (50,)))
def test_a_dispatch_that_stays_with_iree_has_the_name_of_its_operator(case):
    program = case.program
    assert dict(zip(generators(program), kinds(program), strict=True))["iree"] == "bucketize"


@slow
def test_the_reference_bodies_agree():
    def function(x, index):
        sums = [SCANS["cumsum"](x.nan_to_num(0, 0, 0), dim) for dim in (0, 1)]
        return *x.topk(4), *x.sort(), *sums, x.index_add(0, index, x)

    arguments = rows_of(70), torch.tensor([0, 3, 3, 1, 0])
    with reference_bodies():
        reference = tw.compile(function, arguments)
    ours = tw.compile(function, arguments)
    torch.testing.assert_close(ours(*arguments), reference(*arguments), equal_nan=True)
