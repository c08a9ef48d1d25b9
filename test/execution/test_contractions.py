"""Each of PyTorch's ways to write a product reaches our kernels, and gives PyTorch's answer."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from support import (
    DYNAMIC,
    assert_like_eager,
    assert_like_module,
    compile_and_check,
    fenced,
    generators,
)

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
def test_product_is_ours(name, together):
    def entry(name):
        function, shapes = PRODUCTS[name]
        return tw.Entry(function, [*map(torch.randn, shapes)])

    program = together(entry).check()
    assert set(generators(program)) == {"tilewright"}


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
def test_einsum_that_is_more_than_a_contraction(equation, shapes):
    compile_and_check(einsum(equation), *map(torch.randn, shapes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_operands_are_summed_in_f32(dtype):
    # In 16 bits, a running sum of ones would stop growing at 2048 or sooner.
    a, b = torch.ones(9, 8192, dtype=dtype), torch.ones(8192, 33, dtype=dtype)
    assert (compile_and_check(torch.matmul, a, b)(a, b) == 8192).all()


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_linear_rounds_once(dtype):
    compile_and_check(F.linear, *(torch.randn(s).to(dtype) for s in [(13, 301), (53, 301), (53,)]))


@slow
@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 7), (3, 0, 7), (3, 5, 0), (0, 0, 0)])
@pytest.mark.parametrize("constant", [False, True])
def test_static_size_of_zero(m, n, k, constant):
    a, weight, bias = torch.randn(m, k), torch.randn(n, k), torch.randn(n)
    if constant:
        compile_and_check(lambda a: F.linear(a, weight.to(a.dtype), bias.to(a.dtype)), a)
    else:
        compile_and_check(F.linear, a, weight, bias)


@pytest.mark.exhaustive(but="True")
@slow
@pytest.mark.parametrize("transposed", [False, True])
def test_every_size_dynamic(transposed):
    def product(a, b):
        return a @ (b.T if transposed else b)

    both = {0: DYNAMIC, 1: DYNAMIC}
    program = tw.compile(product, (torch.empty(8, 8), torch.empty(8, 8)), None, (both, both))
    for m in [0, 1, 2, 3, 4, 5, 8, 9, 47, 64, 65, 1100]:
        for n, k in [(0, 5), (5, 0), (1, 1), (17, 31), (131, 1709), (1709, 3)]:
            a, b = torch.randn(m, k), torch.randn((n, k) if transposed else (k, n))
            assert_like_eager(program, product, fenced(a), fenced(b))


@pytest.mark.slow
@pytest.mark.parametrize("constant", [False, pytest.param(True, marks=slow)])
def test_infinities_and_nans_stay_in_their_rows_and_columns(constant):
    a, weight = torch.randn(70, 37), torch.randn(19, 37)
    a[0, -1], a[2, 0], weight[-1, -1], weight[3, 5] = torch.inf, torch.nan, -torch.inf, torch.nan
    rest = () if constant else (weight,)

    def product(a, w=weight):
        return F.linear(a, w.to(a.dtype))

    program = tw.compile(product, (a, *rest), None, [{0: DYNAMIC}, None][: 1 + len(rest)])
    for rows in (1, 3, 11, 70):
        assert_like_eager(program, product, fenced(a[:rows]), *map(fenced, rest))


def test_a_beta_of_zero_ignores_nans():
    def product(c, a, b):
        return torch.addmm(c, a, b, beta=0)

    args = torch.full((5, 9), torch.nan), torch.randn(5, 7), torch.randn(7, 9)
    assert compile_and_check(product, *args)(*args).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.uint8, marks=slow)])
def test_other_types_go_through_iree(dtype):
    a, b = ((torch.rand(shape, dtype=torch.float64) * 99).to(dtype) for shape in [(5, 7), (7, 9)])
    assert set(generators(compile_and_check(torch.matmul, a, b))) == {"iree"}


@slow
def test_a_batch_beyond_irees_workgroup_limit():
    compile_and_check(torch.bmm, torch.randn(70001, 2, 3), torch.randn(70001, 3, 5))


@slow
def test_operands_that_are_slices():
    def product(a, b):
        return a[3:] @ b[1, 1:], a[:, 1:4] @ b[0, :3]

    compile_and_check(product, torch.randn(21, 13), torch.randn(2, 14, 19))


def test_a_low_last_tile_borrows_rows_at_every_count():
    layer = torch.nn.Sequential(torch.nn.Linear(600, 32), torch.nn.GELU())
    program = tw.compile(layer, (torch.ones(9, 600),), None, ({0: DYNAMIC},))
    for rows in [*range(1, 27), 128, 133, 290]:
        assert_like_module(program, layer, torch.randn(rows, 600))


def test_a_low_last_tile_of_packed_rows_stays_in_its_panel():
    weight = torch.randn(295, 40)
    function = lambda x: weight.to(x.dtype) @ x  # noqa: E731
    program = tw.compile(function, (torch.ones(40, 32),))
    assert "packed at compile time" in program.manifest.dispatches[0].layouts[0]
    assert_like_module(program, function, torch.randn(40, 32))
