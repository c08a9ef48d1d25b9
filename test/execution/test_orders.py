"""Top-k, sorting, scans and accumulating scatters, in which the order of elements matters."""

import math

import pytest
import torch
from torch import nn

import tilewright as tw
from support import DYNAMIC, fenced, generators, kinds, reference_bodies

slow = pytest.mark.slow
MATRIX = ({0: DYNAMIC, 1: DYNAMIC},)


@pytest.fixture(params=["host", pytest.param("gpu", marks=slow)])
def target(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else "host"


def rows_of(length, dtype=torch.float32):
    """Random, with many ties, ascending, descending and constant, and with the special floats."""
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


@pytest.mark.exhaustive(but="dtype0|host-dtype1")
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.int64, *(pytest.param(x, marks=slow) for x in (torch.half, torch.uint8))],
)
def test_sorting_is_stable_at_any_length(dtype, target):
    def function(x):
        return *x.sort(stable=True), *x.sort(stable=True, descending=True)

    program = tw.compile(function, (rows_of(9, dtype),), None, MATRIX, target)
    assert target != "host" or set(generators(program)) == {"tilewright"}
    for length in (0, 1, 7, 16, 191, 192, 193, 5000):
        x = rows_of(length, dtype)
        assert_same(program(fenced(x)), function(x))


@pytest.mark.parametrize(("k", "dtype"), [(1, torch.int32), (8, torch.float32), (90, torch.double)])
def test_top_k_takes_the_first_of_equal_values(k, dtype):
    def function(x):
        return *x.topk(k), *x.topk(k, largest=False)

    program = tw.compile(function, (rows_of(300, dtype),), None, MATRIX)
    assert kinds(program).count("topk") == 2
    for length in (k, k + 31, k + 32, k + 33, 3 * k, 3 * k + 1, 1000, 40_001):
        x = rows_of(length, dtype)
        expected = [*first_of_sorted(x, k, True), *first_of_sorted(x, k, False)]
        assert_same(program(fenced(x)), expected)


@pytest.mark.exhaustive(but="host")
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


@pytest.mark.exhaustive(but="host")
@pytest.mark.parametrize("dim", [0, 1])
def test_scans_at_any_size(dim, target):
    def function(x):
        return [scan(x.abs() if name == "cummin" else x, dim) for name, scan in SCANS.items()]

    program = tw.compile(function, (torch.randn(5, 9),), None, MATRIX, target)
    assert set(generators(program)) == {"tilewright"}
    for shape in [(1, 1), (3, 7), (16, 32), (130, 257), (2, 3001), (3001, 2)]:
        x = torch.randn(shape)
        torch.testing.assert_close(program(fenced(x)), function(x))


def test_a_scan_between_other_axes(target):
    def function(x):
        return (x.permute(1, 0, 2, 4, 3) + torch.arange(5)).cumsum(2).transpose(0, 3) * 2

    x = torch.randn(2, 3, 4, 5, 7)
    torch.testing.assert_close(tw.compile(function, (x,), target=target)(x), function(x))


def test_a_scan_takes_in_the_work_around_it():
    x = torch.randn(6, 50)
    assert kinds(tw.compile(lambda x: SCANS["cumsum"](x, 1), (x,))) == ["cumsum"]


def test_a_running_product_stays_zero_before_large_factors():
    x = torch.tensor([0, *[1e200] * 40], dtype=torch.double)
    assert not tw.compile(lambda x: x.cumprod(0), (x,))(x).any()


@pytest.mark.exhaustive(but="host-width[03]|gpu-width2")
@pytest.mark.parametrize("width", [(), (1,), (5,), (72,)])
def test_accumulating_scatters_count_every_duplicate(width, target):
    def function(table, index, rows):
        spread = index.view(-1, *[1] * len(width)).expand_as(rows)
        largest = table.scatter_reduce(0, spread, rows, "amax")
        return table.index_add(0, index, rows * 2), largest, table.index_add(0, index[:9], table)

    table, index = torch.randn(9, *width), torch.randint(9, (800,))
    arguments = table, index, torch.randint(-9, 9, (800, *width)).float()
    program = tw.compile(function, arguments, target=target)
    assert set(generators(program)) == {"tilewright"}
    before = table.clone()
    torch.testing.assert_close(program(*arguments), function(*arguments), atol=1e-4, rtol=1e-5)
    assert torch.equal(table, before)


def test_accumulating_rows_of_two_vectors_and_of_several_workgroups():
    """A row of 20 is two vectors and a remainder with AVX2, as one of 40 is with AVX-512."""

    def function(index, *updates):
        return [torch.ones(9, each.shape[1]).index_add(0, index, each) for each in updates]

    updates = [torch.randint(-9, 9, (800, width)).float() for width in (20, 32, 40, 48, 200)]
    arguments = torch.randint(9, (800,)), *updates
    program = tw.compile(function, arguments)
    torch.testing.assert_close(program(*arguments), function(*arguments), atol=0, rtol=0)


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


def test_a_dispatch_that_stays_with_iree_has_the_name_of_its_operator():
    edges, x = torch.arange(9.0), torch.randn(50)
    program = tw.compile(lambda edges, x: torch.bucketize(x, edges), (edges, x))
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
