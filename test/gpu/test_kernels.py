"""Each GPU kernel against float64, on the GPU that `--gpu` names."""

import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from gpu_models import Gated
from support import (
    DYNAMIC,
    assert_like_eager,
    assert_like_module,
    compile_and_check,
    dispatches,
    exhaustive,
    fenced,
    generators,
    gpu_with,
    kinds,
)

slow = pytest.mark.slow


def compile_all(cases, gpu):
    """Compiles pairs of a model and its arguments as entry points, and returns one for each."""
    entries = {f"case{at}": tw.Entry(*case) for at, case in enumerate(cases)}
    program = tw.compile(entries, target=gpu)
    return [program[name] for name in entries]


def check_all(cases, gpu):
    programs = compile_all(cases, gpu)
    for program, (function, args) in zip(programs, cases, strict=True):
        assert_like_eager(program, function, *map(fenced, args))
    return programs


@slow
def test_one_file_has_a_path_for_every_row_count(gpu):
    model = nn.Sequential(nn.Linear(37, 203), nn.ReLU())
    with gpu_with(gpu, is_software=False, cores=4):
        program = tw.compile(model, (torch.randn(9, 37),), None, ({0: DYNAMIC},), gpu)
    (dispatch,) = dispatches(program)
    assert len(dispatch.schedule) == 5
    for rows in (0, 1, 3, 5, 33, 100, 131, 700):
        assert_like_module(program, model, torch.randn(rows, 37))


def test_a_gate_and_its_values_are_one_kernel(gpu):
    cases = [(Gated(40, 136), (torch.randn(rows, 40),)) for rows in (3, 20, 300)]
    with gpu_with(gpu, cores=2):
        programs = compile_all(cases, gpu)
    for program, (model, args) in zip(programs, cases, strict=True):
        assert kinds(program) == ["mmt4d"]
        assert_like_module(program, model, *args)


@slow
@pytest.mark.parametrize(
    ("weights", "error"), [("int4", 0.15), ("fp8", 0.08), *exhaustive(("int8", 0.01))]
)
def test_quantized_weights_are_the_same_for_a_vector_and_a_tile(weights, error, gpu):
    """K ends inside a word of codes, and N inside a panel."""
    model = nn.Linear(250, 70, bias=False)
    shapes = ({0: torch.export.Dim("rows", max=1024)},)
    program = tw.compile(model, (torch.randn(9, 250),), None, shapes, gpu, weights=weights)
    decoded, weight = program(torch.eye(250)), model.weight.detach().T
    assert 0 < (decoded - weight).abs().max() < error * weight.abs().max()
    for rows in (1, 3):
        assert_like_eager(program, lambda x: x @ decoded.to(x.dtype), torch.randn(rows, 250))


@slow
def test_a_vector_by_weights_of_16_bits(gpu):
    def case(dtype):
        weight = torch.randn(50, 1030).to(dtype)

        def function(x, along, across):
            return x @ weight.to(x.dtype).T, x @ along.to(x.dtype).T, x @ across.to(x.dtype)

        return function, (torch.randn(1, 1030), weight + 1, torch.randn(1030, 48).to(dtype))

    for program in check_all([case(torch.float16), case(torch.bfloat16)], gpu):
        assert all("K over 64 threads" in each.schedule[0] for each in dispatches(program))


@slow
def test_norms_and_reductions(gpu):
    def function(x):
        return (
            *(F.layer_norm(x, x.shape[1:]), F.rms_norm(x, x.shape[1:]), x.softmax(1), x.softmax(0)),
            *(x.sum(), (x > 1).sum(0), (x > 2).any(1), x.half().amax(1).to(x.dtype).round()),
        )

    cases = [(function, (torch.randn(shape),)) for shape in [(5, 7), (3, 2052), (1031, 12)]]
    for program in check_all(cases, gpu):
        assert set(generators(program)) == {"tilewright"}


def test_a_softmax_of_any_length_and_of_huge_logits(gpu):
    function = lambda x: (x * 0.3).softmax(-1)  # noqa: E731
    program = tw.compile(function, (torch.randn(3, 5),), None, ({0: DYNAMIC, 1: DYNAMIC},), gpu)
    for shape, scale in [((1, 1), 1), ((9, 333), 1), ((0, 4), 1), ((4, 0), 1), ((2, 70), 1e30)]:
        assert_like_eager(program, function, torch.randn(shape) * scale)


@slow
def test_views_that_are_not_aligned(gpu):
    def function(x):
        joined = torch.cat([x[:, 1:6], x[:, 8:] * 2, x[:, :3]], 1)
        return joined + 1, x[:, 2:14].T * 2, x.cumsum(1)[1, 1:13].exp(), x.long().bfloat16()

    compile_and_check(function, torch.randn(4, 16), target=gpu)


@slow
def test_more_workgroups_than_vulkan_counts_along_one_axis(gpu):
    x = torch.randn(256 * 70_000 + 1).to(torch.int8)
    assert torch.equal(tw.compile(torch.neg, (x,), target=gpu)(x), -x)


def test_of_equal_indices_the_last_is_written(gpu):
    def function(x, rows, new):
        return x.index_copy(0, rows, new * 2)

    x, rows, new = torch.randn(300, 8), torch.randint(0, 300, (900,)), torch.randn(900, 8)
    expected = x.clone()
    for row, values in zip(rows, new, strict=True):
        expected[row] = values * 2
    assert torch.equal(tw.compile(function, (x, rows, new), target=gpu)(x, rows, new), expected)


@pytest.mark.slow
@pytest.mark.parametrize("width", [138, *exhaustive(32)])
def test_causal_attention_with_grouped_heads(width, gpu):
    def function(q, k, v):
        visible = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    def arguments(queries, keys):
        return [torch.randn(1, *x) for x in [(4, queries, 22), (2, keys, 22), (2, keys, width)]]

    program = tw.compile(function, arguments(5, 9), None, [{2: DYNAMIC}] * 3, gpu)
    assert kinds(program).count("attention") == 1
    for sizes in [(1, 1), (1, 300), (3, 64), (70, 141)]:
        assert_like_eager(program, function, *arguments(*sizes))


@slow
def test_a_mask_that_hides_the_first_keys_the_last_or_all(gpu):
    """Under a finite mask, a query that sees nothing weighs all keys alike."""

    def arguments(queries, hidden):
        mask = torch.zeros(4, 1, 1, 600)
        mask[1, ..., :530], mask[2, ..., 3:], mask[3] = hidden, hidden, hidden
        return torch.randn(4, 1, queries, 16), *torch.randn(2, 4, 1, 600, 16), mask

    attend, lowest = F.scaled_dot_product_attention, torch.finfo().min
    one, many = compile_all([(attend, arguments(queries, lowest)) for queries in (1, 6)], gpu)
    for program, queries, hidden in [(one, 1, lowest), (many, 6, lowest), (many, 6, -math.inf)]:
        assert_like_module(program, attend, *arguments(queries, hidden))


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_long_k_is_split_among_workgroups_where_the_result_is_small(gpu, dtype):
    weight = torch.randn(10, 6 * 1030).to(dtype)

    def function(x, tall, prime):
        return (x @ weight.to(x.dtype).T).relu(), tall.T @ tall[:, :7], prime @ prime.T

    args = [torch.randn(shape).to(dtype) / 8 for shape in [(1, 6 * 1030), (8192, 20), (3, 4099)]]
    with gpu_with(gpu, cores=16):
        program = tw.compile(function, args, target=gpu)
    shapes = re.findall(r"mmt4d_([\dx]+)", str([x.name for x in program.manifest.dispatches]))
    has_units = "for each subgroup" in str([x.schedule for x in program.manifest.dispatches])
    tall = "8x20x7x1024" if has_units else "32x20x7x256"
    assert sorted(shapes) == sorted(["3x3x4099", "6x1x10x1030", tall])
    assert_like_eager(program, function, *args)


@slow
def test_a_long_reduction_with_few_results_is_split_among_workgroups(gpu):
    def function(line, image, rows):
        return (
            *((line * line).sum(), line.argmax(), (line > 5).any(), line.softmax(0), line.var()),
            *(image.mean((1, 2)), image.amax(), rows.abs().sum()),
        )

    args = torch.randn(3 << 15), torch.randn(2, 48, 50, 36), torch.randn(7, 2048)
    with gpu_with(gpu, cores=16):
        program = tw.compile(function, args, None, (None, None, {0: DYNAMIC}), gpu)
    teams = [each.schedule[0] for each in dispatches(program) if "reductions" in each.schedule[0]]
    assert sum("each of 12 rows" in each for each in teams) >= 4
    assert any("each of D rows" in each for each in teams)
    assert_like_eager(program, function, *args)
    assert_like_eager(program, function, *args[:2], torch.randn(0, 2048))


@slow
def test_rounds_that_are_unrolled_end_anywhere(gpu):
    """A software device takes rolled loops, so it poses as a real one here."""
    weight = torch.randn(20, 1380)

    def function(x, long, q, keys, mask):
        attended = F.scaled_dot_product_attention(q, keys, keys, mask)
        return F.layer_norm(x, x.shape[1:]), x @ weight.to(x.dtype).T, long.softmax(1), attended

    def arguments(length, seen):
        attention = torch.randn(2, 1, 22), torch.randn(2, 600, 22), torch.arange(600)[None] < seen
        return torch.randn(2, 1380), torch.randn(3, length), *attention

    shapes = None, {1: DYNAMIC}, None, None, None
    with gpu_with(gpu, is_software=False):
        program = tw.compile(function, arguments(9, 1), None, shapes, gpu)
    for sizes in [(5, 1), (1024, 257), (2500, 600)]:
        assert_like_eager(program, function, *arguments(*sizes))
