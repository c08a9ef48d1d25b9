"""Each element is right by itself, at the edges of its type too."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from support import exhaustive
from together import compiled

pytestmark = pytest.mark.slow

NAN, INF = math.nan, math.inf
EDGES = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 10.0, 88.5, 100.0, 709.5, 1000.0]
EDGES += [1e-20, 1e-40, 1e-310, 1e10, 1e22, INF]

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2
floor frac i0 isfinite isinf isnan lgamma log log10 log1p log2 neg reciprocal relu round rsqrt
sigmoid sign signbit sin sinh sqrt tan tanh trunc nan_to_num expm1"""
BINARY = """add atan2 copysign div eq floor_divide ge gt hypot le logaddexp lt mul ne nextafter
pow sub"""
EXTREMES = "maximum minimum fmax fmin"
OF_INTEGERS = """add sub mul floor_divide fmod remainder gcd maximum minimum lt ge
bitwise_left_shift bitwise_right_shift true_divide"""


def compare(*groups):
    """Compiles the functions of all the groups as one program, and lists the wrong elements."""

    def every(operands):
        pairs = zip(groups, operands, strict=True)
        return [{name: getattr(torch, name)(*args) for name in x.names} for x, args in pairs]

    operands = [group.args for group in groups]
    ours, theirs = tw.compile(every, (operands,))(operands), every(operands)
    problems = [
        problem
        for group, results, expected in zip(groups, ours, theirs, strict=True)
        for name in group.names
        for problem in group.problems(name, results[name], expected[name])
    ]
    assert not problems, "\n".join(problems)


class Group:
    """Functions of `torch` that get the same arguments and the same tolerance."""

    def __init__(self, names, *args, rtol=0.0, atol=0.0, zero_signs=True):
        # With whole vectors, no function is compiled a second time for the remainder.
        self.names, self.args = names.split(), [each.repeat(16) for each in args]
        self.rtol, self.atol, self.zero_signs = rtol, atol, zero_signs

    def problems(self, name, result, eager):
        assert result.dtype == eager.dtype, name
        is_right = result == eager
        if eager.is_floating_point():
            is_right = result.isclose(eager, self.rtol, self.atol, equal_nan=True)
            if self.zero_signs:
                is_right &= (eager != 0) | (result != 0) | (result.signbit() == eager.signbit())
        for at in (~is_right).nonzero()[:3, 0]:
            given = [each[at].item() for each in self.args]
            yield f"{name}{given} is {result[at].item()}, not {eager[at].item()}"


def edges(dtype):
    return torch.tensor([*EDGES, *(-x for x in EDGES), NAN], dtype=torch.float64).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [
        (torch.float32, 1e-5),
        (torch.float16, 2e-3),
        *exhaustive((torch.float64, 1e-12), (torch.bfloat16, 1e-2)),
    ],
)
def test_functions_of_floats(dtype, rtol):
    spread = (torch.randn(300, dtype=torch.float64) * torch.logspace(-3, 2, 300)).to(dtype)
    # Eager PyTorch's erf of a tiny bf16 is zero.
    info = torch.finfo(dtype)
    tiny = 1e-19 if dtype == torch.bfloat16 else info.tiny * info.eps
    pairs = torch.cartesian_prod(edges(dtype), edges(dtype)).T.contiguous()
    # Where the quotient overflows, eager PyTorch gives NaN in its vectors and the rest elsewhere.
    is_ordinary = pairs[0].isfinite() & (pairs[1] != 0)
    overflows = is_ordinary & ((pairs[0].double() / pairs[1].double()).abs() >= 1e38)
    compare(
        Group(UNARY, torch.cat([edges(dtype), spread]), rtol=rtol, atol=tiny),
        Group(BINARY, *pairs, rtol=rtol, atol=tiny),
        Group("fmod remainder", *pairs[:, ~overflows], rtol=rtol, atol=tiny),
        # Which zero eager PyTorch picks depends on the element's position in its vector.
        Group(EXTREMES, *pairs, zero_signs=False),
    )


def with_two_paths(x, y):
    size = x.abs()
    logarithms = size.log(), size.log2(), size.log10(), size.log1p()
    angles = x.sin(), x.cos(), x.tan(), x.atan2(y), y.asin(), y.acos()
    return *logarithms, *angles, size**y, (y * 80).expm1(), x.hypot(y), x.fmod(y)


@compiled(lambda: tw.Entry(with_two_paths, (torch.empty(40_000), torch.empty(40_000))))
def test_functions_of_singles_are_near_float64_over_their_whole_range(program):
    """Most lanes take the path in f32. Huge angles and quotients take the one in f64."""
    x = torch.logspace(-30, 30, 20_000) * torch.randn(20_000)
    x, y = torch.cat([x, torch.randn(20_000) * 30]), torch.rand(40_000) * 2 - 1
    y = (y * 1024).round().clamp(-1023, 1023).add(0.5) / 1024  # so that 80 times it is exact
    *results, remainders = program(x, y)
    *expected, exact = with_two_paths(x.double(), y.double())
    torch.testing.assert_close(remainders.double(), exact, rtol=0, atol=0)
    torch.testing.assert_close([each.double() for each in results], expected, rtol=1e-6, atol=0)


WHOLE = torch.arange(1, 16, dtype=torch.float64)


@compiled(
    lambda: tw.Entry(
        lambda n: (3**n, n**2.0, (10**n).log10(), (2**n).log2(), (n * n) ** 0.5), (WHOLE,)
    )
)
def test_results_that_are_whole_are_exact(program):
    assert all(map(torch.equal, program(WHOLE), (3**WHOLE, WHOLE * WHOLE, WHOLE, WHOLE, WHOLE)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.int8])
def test_functions_of_integers(dtype):
    info = torch.iinfo(dtype)
    values = torch.tensor([info.min + 1, -7, -2, -1, 1, 2, 3, 7, 64, 100, info.max]).to(dtype)
    compare(
        Group(OF_INTEGERS, *torch.cartesian_prod(values, values).T.contiguous(), rtol=1e-6),
        Group("pow", *torch.cartesian_prod(values, values[1:-1]).T.contiguous()),
        Group("abs neg sign sqrt bitwise_not", values, rtol=1e-6),
    )


@compiled(lambda: tw.Entry(lambda a, b: (a // b, a % b), (torch.tensor([1]), torch.tensor([1]))))
def test_the_lowest_integer_over_minus_one_does_not_trap(program):
    quotient, rest = program(torch.tensor([-(2**63)]), torch.tensor([-1]))
    assert (quotient.item(), rest.item()) == (-(2**63), 0)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
@compiled(lambda divide: tw.Entry(lambda a, b: divide(a, b), (torch.tensor([4, 5]),) * 2))
def test_integer_division_by_zero_raises(divide, program):
    a = torch.tensor([4, 5])
    with pytest.raises(tw.RunError, match=r"test_numbers.py:\d+: integer division by zero"):
        program(a, torch.tensor([2, 0]))
    assert torch.equal(program(a, a), divide(a, a))


def test_every_conversion():
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 half bfloat16 float double"
    dtypes = [getattr(torch, name) for name in names.split()]
    whole = torch.tensor([0, 1, 2, 127, 128, 255, 257, 70001, 2**31 + 5, -1, -129])
    fractions = torch.tensor([0, 0.4, 0.5, 0.6, 1, 1.5, 2.5, 3.5, 64.25, 100.9, 127])
    args = tuple((fractions if each.is_floating_point else whole).to(each) for each in dtypes)

    def every(*args):
        """A row for each type that is converted from."""
        return {str(dtype): torch.stack([x.to(dtype) for x in args]) for dtype in dtypes}

    torch.testing.assert_close(tw.compile(every, args)(*args), every(*args), rtol=0, atol=0)


@compiled(lambda: tw.Entry(lambda x: x == 0.1, (torch.ones(2).half(),)))
def test_a_number_is_compared_in_the_tensors_type(program):
    assert program(torch.tensor([0.1, 0.2]).half()).tolist() == [True, False]


def remainders_of_numbers(x):
    return x % 0.3, x.fmod(0.3), 1000.3 % x, x.int() % 7


@compiled(lambda: tw.Entry(remainders_of_numbers, (torch.ones(3).bfloat16(),)))
def test_a_number_divides_in_the_tensors_type(program):
    x = torch.tensor([100.9, -127, 0.6]).bfloat16()
    torch.testing.assert_close(program(x), remainders_of_numbers(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, *exhaustive(torch.bfloat16)])
def test_nan_and_infinity_in_reductions(dtype):
    def function(x):
        cube = x[None]
        return (
            *(x.amax(1), x.amin(1), x.max(1), x.min(1), x.argmax(), x.sum(1), x.prod(1), x.var(1)),
            *(x.cummax(1), x.cummin(1), x.cumsum(1), x.logsumexp(1), x.logcumsumexp(1)),
            *(x.softmax(1), x.log_softmax(1), x.norm(INF, 1), x.nansum(1), x.any(1), x.all(1)),
            *(x.sort(stable=True), x.sort(stable=True, descending=True), x.topk(2).values),
            *(
                x.median(1),
                x.nanmedian(1).values,
                x.kthvalue(3).values,
                x.clamp(0, 1),
                F.hardtanh(x),
            ),
            *(
                F.max_pool1d(cube, 2, return_indices=True),
                F.max_pool2d(cube, 2),
                F.avg_pool1d(cube, 2),
            ),
            *(F.adaptive_max_pool1d(cube, 3, True), F.adaptive_avg_pool1d(cube, 3)),
            F.interpolate(cube, size=7, mode="linear"),
        )

    rows = itertools.product([NAN, INF, -INF, 1.0, -0.0], repeat=4)
    x = torch.tensor(list(rows), dtype=dtype)
    torch.testing.assert_close(tw.compile(function, (x,))(x), function(x), equal_nan=True)


def long_sums(x):
    return x.sum(), x.mean(), x.cumsum(0)[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@compiled(lambda dtype: tw.Entry(long_sums, (torch.empty(20_000_000, dtype=dtype),)))
def test_long_sums_keep_their_precision(dtype, program):
    total, mean, running = program(torch.full([20_000_000], 2.0**-10, dtype=dtype))
    exact = torch.tensor(20_000_000 / 1024).to(dtype)
    assert (total, mean, running) == (exact, 2.0**-10, exact)


def reduces_equal_terms(x):
    return torch.ones_like(x).sum(), (x * 0 + 2).prod(1), (x == x).sum(0)


@compiled(lambda: tw.Entry(reduces_equal_terms, (torch.empty(20_000, 3, dtype=torch.int64),)))
def test_a_sum_of_equal_terms_counts_each(program):
    x = torch.arange(60_000).view(-1, 3)
    torch.testing.assert_close(program(x), reduces_equal_terms(x))


def spreads(x):
    variance, mean = torch.var_mean(x, (1, 2))
    norms = F.layer_norm(x, (6, 128)), F.group_norm(x, 2), F.layer_norm(x.double() / 7, (128,))
    return *norms, F.instance_norm(x), x.std(-1), variance, mean - x[:, 0, 0]


@compiled(lambda: tw.Entry(spreads, (torch.ones(4, 6, 128),)))
def test_equal_values_have_no_spread(program):
    x = torch.tensor([1234.567, 100000.1, -3e-7, 7e20])[:, None, None].repeat(1, 6, 128)
    assert not any(each.any() for each in program(x))


@pytest.mark.parametrize("is_outside", [False, True])
def test_autocast_reaches_the_contractions_inside_an_operator(is_outside):
    def function(x, y):
        with contextlib.nullcontext() if is_outside else torch.autocast("cpu"):
            cast = torch.einsum("ik,jk->ij", x, y.bfloat16()), torch.tensordot(x, y.T, 1)
            with torch.autocast("cpu", enabled=False):
                return *cast, x @ y.T

    args = torch.randn(2, 5, 7).unbind()
    with torch.autocast("cpu", enabled=is_outside):
        torch.testing.assert_close(tw.compile(function, args)(*args), function(*args))
