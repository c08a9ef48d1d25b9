"""Each of PyTorch's ways to write a product reaches our kernels, and gives PyTorch's answer."""

import pytest
import torch
import torch.nn.functional as F

from support import (
    DYNAMIC,
    assert_like_eager,
    assert_like_module,
    fenced,
    generators,
)
from together import compiled, example

slow = pytest.mark.slow


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


PRODUCTS = {
    "matrix by matrix": (torch.matmul, [(13, 37), (37, 53)]),
    "vector by matrix": (torch.matmul, [(37,), (37, 53)]),
    "matrix by vector": (torch.matmul, [(53, 37), (37,)]),
    "vector by vector": (torch.matmul, [(1031,), (1031,)]),
    "batch by matrix": (torch.matmul, [(2, 3, 13, 37), (37, 53)]),
    "matrix by batch": (torch.matmul, [(13, 37), (3, 37, 53)]),
    "broadcast batches": (torch.matmul, [(2, 1, 13, 37), (3, 37, 19)]),
    "all sizes one": (torch.matmul, [(1, 1), (1, 1)]),
    "depth of one": (torch.matmul, [(19, 1), (1, 23)]),
    "both transposed": (lambda a, b: a.T @ b.T, [(37, 13), (53, 37)]),
    "result transposed": (lambda a, b: (a @ b).T, [(13, 37), (37, 53)]),
    "one operand twice": (lambda a: a @ a.T, [(29, 37)]),
    "linear": (F.linear, [(2, 13, 37), (53, 37), (53,)]),
    "linear of a vector": (F.linear, [(37,), (53, 37)]),
    "bmm": (torch.bmm, [(3, 13, 37), (3, 37, 53)]),
    "addmm": (lambda c, a, b: c.addmm(a, b, beta=0.5, alpha=-2), [(13, 1), (13, 37), (37, 53)]),
    "addmv": (torch.addmv, [(13,), (13, 37), (37,)]),
    "baddbmm": (torch.baddbmm, [(13, 53), (3, 13, 37), (3, 37, 53)]),
    "addbmm": (torch.addbmm, [(13, 53), (3, 13, 37), (3, 37, 53)]),
    "inner": (torch.inner, [(2, 13, 37), (53, 37)]),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([0, 2], [2, 1])), [(5, 13, 7), (19, 7, 5)]),
    "attention scores": (einsum("bqhd,bkhd->bhqk"), [(2, 13, 3, 16), (2, 19, 3, 16)]),
    "ellipsis": (einsum("...ij,...jk"), [(2, 3, 13, 37), (3, 37, 19)]),
    "three operands": (einsum("ij,jk,kl->il"), [(13, 37), (37, 19), (19, 23)]),
    "expanded weights": (lambda a, b: a.bmm(b.expand(3, -1, -1)), [(3, 13, 37), (37, 53)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
@compiled(lambda name: example(PRODUCTS[name][0], *PRODUCTS[name][1]))
def test_product_is_ours(name, case):
    assert set(generators(case.check())) == {"tilewright"}


@slow
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i,j->ij", [(13,), (19,)]),
        ("iik,kj->ij", [(13, 13, 37), (37, 19)]),
        ("ikl,kj->j", [(13, 37, 3), (37, 19)]),
        ("ij->ji", [(13, 19)]),
        ("ik,kj->ij", [(13, 1), (37, 19)]),
    ],
)
@compiled(lambda equation, shapes: example(einsum(equation), *shapes))
def test_einsum_that_is_more_than_a_contraction(equation, shapes, case):
    case.check()


def long_sums_of_ones(dtype):
    """In 16 bits, a running sum of ones would stop growing at 2048 or sooner."""
    return example(torch.matmul, *(torch.ones(x, dtype=dtype) for x in [(9, 8192), (8192, 33)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@compiled(long_sums_of_ones)
def test_narrow_operands_are_summed_in_f32(dtype, case):
    assert (case.check()(*case.entry.args) == 8192).all()


def narrow_linear(dtype):
    return example(F.linear, *(torch.randn(x).to(dtype) for x in [(13, 301), (53, 301), (53,)]))


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@compiled(narrow_linear)
def test_narrow_linear_rounds_once(dtype, case):
    case.check()


def linear_of_sizes(m, n, k, constant):
    weight, bias = torch.randn(n, k), torch.randn(n)
    if constant:
        return example(lambda a: F.linear(a, weight.to(a.dtype), bias.to(a.dtype)), (m, k))
    return example(F.linear, (m, k), weight, bias)


@slow
@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 7), (3, 0, 7), (3, 5, 0), (0, 0, 0)])
@pytest.mark.parametrize("constant", [False, True])
@compiled(linear_of_sizes)
def test_static_size_of_zero(m, n, k, constant, case):
    case.check()


def product_of_any_sizes(transposed):
    both = {0: DYNAMIC, 1: DYNAMIC}
    return example(
        lambda a, b: a @ (b.T if transposed else b), (8, 8), (8, 8), dynamic=(both, both)
    )


@slow
@pytest.mark.parametrize("transposed", [False, True])
@compiled(product_of_any_sizes)
def test_every_size_dynamic(transposed, case):
    for m in [0, 1, 2, 3, 4, 5, 8, 9, 47, 64, 65, 1100]:
        for n, k in [(0, 5), (5, 0), (1, 1), (17, 31), (131, 1709), (1709, 3)]:
            a, b = torch.randn(m, k), torch.randn((n, k) if transposed else (k, n))
            assert_like_eager(case.program, case.entry.model, fenced(a), fenced(b))


def with_infinities_and_nans(constant):
    a, weight = torch.randn(70, 37), torch.randn(19, 37)
    a[0, -1], a[2, 0], weight[-1, -1], weight[3, 5] = torch.inf, torch.nan, -torch.inf, torch.nan
    args = (a,) if constant else (a, weight)

    def product(a, w=weight):
        return F.linear(a, w.to(a.dtype))

    return example(product, *args, dynamic=[{0: DYNAMIC}, None][: len(args)])


@slow
@pytest.mark.parametrize("constant", [False, True])
@compiled(with_infinities_and_nans)
def test_infinities_and_nans_stay_in_their_rows_and_columns(constant, case):
    a, *rest = case.entry.args
    for rows in (1, 3, 11, 70):
        assert_like_eager(case.program, case.entry.model, fenced(a[:rows]), *map(fenced, rest))


def without_the_addend(c, a, b):
    return torch.addmm(c, a, b, beta=0)


@compiled(lambda: example(without_the_addend, torch.full((5, 9), torch.nan), (5, 7), (7, 9)))
def test_a_beta_of_zero_ignores_nans(case):
    assert case.check()(*case.entry.args).isfinite().all()


def product_of_integers(dtype):
    return example(torch.matmul, *(torch.randint(99, x, dtype=dtype) for x in [(5, 7), (7, 9)]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
@compiled(product_of_integers)
def test_other_types_go_through_iree(dtype, case):
    assert set(generators(case.check())) == {"iree"}


@slow
@compiled(lambda: example(torch.bmm, (70001, 2, 3), (70001, 3, 5)))
def test_a_batch_beyond_irees_workgroup_limit(case):
    case.check()


def products_of_slices(a, b):
    return a[3:] @ b[1, 1:], a[:, 1:4] @ b[0, :3]


@slow
@compiled(lambda: example(products_of_slices, (21, 13), (2, 14, 19)))
def test_operands_that_are_slices(case):
    case.check()


def layer_for_any_rows():
    layer = torch.nn.Sequential(torch.nn.Linear(600, 32), torch.nn.GELU())
    return example(layer, (9, 600), dynamic=({0: DYNAMIC},))


@slow
@compiled(layer_for_any_rows)
def test_a_low_last_tile_borrows_rows_at_every_count(case):
    for rows in [*range(1, 27), 128, 133, 290]:
        assert_like_module(case.program, case.entry.model, torch.randn(rows, 600))


def weight_on_the_left():
    weight = torch.randn(295, 40)
    return example(lambda x: weight.to(x.dtype) @ x, (40, 32))


@slow
@compiled(weight_on_the_left)
def test_a_low_last_tile_of_packed_rows_stays_in_its_panel(case):
    assert "packed at compile time" in case.check_module().manifest.dispatches[0].layouts[0]
