"""The loop scheduler and fusion by cost, on programs that no kernel was written for."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from loop_nests import draw_convolution, draw_nest, draw_stencils
from support import (
    DYNAMIC,
    assert_like_eager,
    compile_and_check,
    dispatches,
    fenced,
    kinds,
)
from together import compiled, example

slow = pytest.mark.slow


def nest(seed):
    function, (x,), shapes = draw_nest(random.Random(seed))
    return example(function, x, dynamic=shapes)


def check_nest(case):
    (x,) = case.entry.args
    for batch in (len(x), 1, 37) if case.entry.dynamic_shapes else (len(x),):
        assert_like_eager(case.program, case.entry.model, fenced(torch.randn(batch, *x.shape[1:])))


def assert_same_on_any_threads(program, folder, *arguments):
    program.save(path := folder / "program.vmfb")
    loaded = (tw.load(path, threads=count)[program.manifest.entry] for count in (1, 2, 5))
    alone, *others = (each(*arguments) for each in loaded)
    torch.testing.assert_close(others, [alone] * 2, rtol=0, atol=0)


@pytest.fixture
def target(on_gpu, request):
    return request.getfixturevalue("gpu") if on_gpu else "host"


@compiled(nest)
def test_random_nests(seed, case):
    check_nest(case)


@slow
def test_random_nests_on_a_gpu(gpu_seed, gpu, together):
    check_nest(together(lambda gpu_seed: nest(gpu_seed + 1000), target=gpu))


@slow
@compiled(lambda gpu_seed: example(*draw_stencils(random.Random(gpu_seed))))
def test_random_stencils_on_a_large_image(gpu_seed, case):
    case.check()


@slow
@compiled(lambda sparse_seed: example(*draw_convolution(random.Random(sparse_seed))))
def test_random_convolutions_with_their_norms(sparse_seed, case):
    case.check_module()


def between_convolutions(layers, shape):
    convolution, tail = layers()
    last = nn.Conv2d(convolution.out_channels, 16, 1)
    return example(nn.Sequential(nn.Conv2d(2, 16, 1), convolution, tail, last).eval(), shape)


@slow
@pytest.mark.parametrize(
    ("layers", "shape", "head"),
    [
        (lambda: [nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32)], (1, 2, 256, 250), "F(4x4"),
        (lambda: [nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2)], (1, 2, 254, 250), "F(4x4"),
        (lambda: [nn.Conv2d(16, 40, 1), nn.InstanceNorm2d(40)], (3, 2, 150, 128), "outer tile"),
    ],
)
@compiled(between_convolutions)
def test_a_convolution_and_its_norm_run_strip_by_strip(layers, shape, head, case, tmp_path):
    program = case.check_module()
    assert any(
        head in "".join(each.schedule[1:2]) for each in dispatches(program) if "chain" in each.name
    )
    assert_same_on_any_threads(program, tmp_path, *case.entry.args)


def softmax_of_channels():
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Softmax(1), nn.Conv2d(32, 16, 1))
    return example(model, (2, 16, 32, 33))


@slow
@compiled(softmax_of_channels)
def test_a_softmax_between_convolutions_is_no_attention(case):
    case.check_module()


@slow
@compiled(lambda: example(nn.Sequential(nn.Linear(24, 333), nn.Softmax(-1)), (4001, 24)))
def test_a_linear_layer_and_its_softmax_store_no_logits(case):
    assert kinds(case.check_module()) == ["chain"]


@slow
@pytest.mark.parametrize("shape", [(5, 1001), (2, 21, 70), (1100, 1000)])
@compiled(lambda shape: example(lambda x: x.softmax(1), shape))
def test_a_softmax_computes_each_exponential_once(shape, case):
    (dispatch,) = dispatches(case.check())
    assert "kept row" in dispatch.schedule[0]


@slow
@compiled(lambda: example(lambda x: x.softmax(1), (16, 70_000)))
def test_a_row_that_outgrows_the_scratch_is_computed_again(case):
    (dispatch,) = dispatches(case.check())
    assert "kept row" not in dispatch.schedule[0]


def divided_by_norms(x):
    return x / x.square().sum(1, True).sqrt(), x / x.amax(1, True)


@slow
@compiled(lambda: example(divided_by_norms, (5, 40)))
def test_a_division_by_a_norm_is_right_at_the_ends_of_the_range(case):
    x = torch.rand(5, 40) * torch.tensor([0, 1e-40, 1e-18, 1e18, 1e38])[:, None]
    torch.testing.assert_close(case.program(x), divided_by_norms(x), equal_nan=True)


def large_blur():
    taps = torch.rand(9)

    def blur(x):
        across = F.conv2d(x, taps.view(1, 1, 1, 9).to(x.dtype), padding=(0, 4))
        return F.conv2d(across, taps.view(1, 1, 9, 1).to(x.dtype), padding=(4, 0))

    return example(blur, (1, 1, 1501, 1030))


@slow
@compiled(large_blur)
def test_stencils_on_a_large_image_run_strip_by_strip(case):
    assert kinds(case.check()) == ["chain"]


def forces(points):
    apart = points[:, None] - points[None]
    return (apart * (apart.square().sum(-1, True) + 0.01) ** -1.5).sum(1)


@compiled(lambda: example(forces, (300, 3), dynamic=({0: DYNAMIC},)))
def test_a_short_axis_is_unrolled_and_no_difference_is_stored(case):
    (dispatch,) = dispatches(case.program)
    assert "3 unrolled" in dispatch.schedule[0]
    for count in (2, 17, 300):
        assert_like_eager(case.program, forces, fenced(torch.randn(count, 3)))


@slow
@pytest.mark.parametrize("shape", [(3, 70, 45), (2, 64, 128), (2, 68, 64), (2, 20, 256)])
@compiled(lambda shape: example(lambda x: (x * 2).mT.contiguous() + 1, shape))
def test_a_permutation_joins_the_arithmetic_around_it(shape, case):
    assert len(kinds(case.check())) == 1


@slow
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda table, indices: F.embedding(indices, table).sum(1), (33, 20)),
        (lambda table, indices: table[indices, 3] * 2, (1001,)),
        (lambda table, indices: table[:, indices].sum(-1), (37, 3)),
        (lambda table, indices: table.new_zeros(50, 50).index_add(0, indices, table * 2), (50,)),
    ],
)
@compiled(lambda function, shape: example(function, (50, 50), torch.randint(50, shape)))
def test_a_check_of_indices_joins_their_consumer(function, shape, case):
    program, (table, indices) = case.check(), case.entry.args
    assert kinds(program)[-1] != "check"
    assert kinds(program)[:-1] in ([], ["copy"], ["elementwise"])  # the zeros of a scatter
    for position, bad in ((0, 50), (-1, -51), (indices.numel() // 2, 2**32)):
        wrong = indices.clone()
        wrong.view(-1)[position] = bad
        with pytest.raises(tw.RunError, match="out of range for a dimension of size 50"):
            program(table, wrong)
    assert_like_eager(program, function, table, indices)


@slow
@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_check_of_one_kernel_has_its_own_message(target):
    def both(first, second, rows, columns):
        return first[rows] + second[columns]

    tables, good = (torch.randn(7, 20), torch.randn(9, 20)), torch.zeros(40, dtype=torch.long)
    program = compile_and_check(both, *tables, good, good.clone(), target=target)
    for rows, columns, size in ((good + 7, good, 7), (good, good + 9, 9), (good + 9, good + 9, 7)):
        with pytest.raises(tw.RunError, match=f"of size {size}"):
            program(*tables, rows, columns)


def using_some_indices():
    def some(table, indices, batch):
        return table[indices][::2] * 2, table[indices + 1, 0] * batch[:, None]

    args = (50, 20), torch.randint(49, (100,)), (4,)
    return example(some, *args, dynamic=(None, None, {0: DYNAMIC}))


@slow
@compiled(using_some_indices)
def test_indices_are_checked_although_their_consumer_skips_them_or_is_empty(case):
    program, some, (table, indices, _) = case.program, case.entry.model, case.entry.args
    assert_like_eager(program, some, table, indices, torch.randn(0))
    for bad in (-51, 49):
        indices[41] = bad
        with pytest.raises(tw.RunError, match="out of range"):
            program(table, indices, torch.randn(0))


def bags_of_many_lengths(width, mode):
    def bags(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2)

    lengths = torch.tensor([0, 3, 0, 0, 40, 1, *[5] * 17, 0])
    args = (9000, width), torch.randint(9, (int(lengths.sum()),)), lengths.cumsum(0) - lengths
    return example(bags, *args, dynamic=(None, {0: DYNAMIC}, {0: DYNAMIC}))


@slow
@pytest.mark.parametrize(
    ("width", "mode", "on_gpu"),
    [(1, "sum", False), (3, "max", False), (70, "mean", False), (1, "mean", True)],
)
def test_bags_of_any_length_are_reduced_in_one_kernel(width, mode, target, together):
    case = together(bags_of_many_lengths, target=target)
    program, bags, (table, indices, offsets) = case.program, case.entry.model, case.entry.args
    assert "scatter" not in kinds(program)
    for count in (len(offsets), 5, 1):
        assert_like_eager(program, bags, table, fenced(indices), fenced(offsets[:count]))
    for wrong in ([0, 9, 4], [0, 2**40], [-(2**40), 3]):
        with pytest.raises(tw.RunError, match="must ascend"):
            program(table, fenced(indices), torch.tensor(wrong))


@slow
@compiled(lambda: example(lambda points, rotation: (points @ rotation).tanh(), (1001, 3), (3, 3)))
def test_a_product_with_a_tiny_matrix_is_a_fusion(case):
    (kind,) = kinds(case.check())
    assert kind != "mmt4d"


def gathered(messages, targets):
    return messages.new_zeros(501, 70).index_add(0, targets, messages.relu())


@slow
@compiled(lambda: example(gathered, (30_000, 70), torch.randint(501, (30_000,))))
def test_workers_that_own_rows_of_a_scatter_add_every_update(case, tmp_path):
    assert_same_on_any_threads(case.check(), tmp_path, *case.entry.args)


def summary(x):
    return x.abs().sum(), x.amax()


@slow
@compiled(lambda: example(summary, (1 << 20,), dynamic=({0: DYNAMIC},)))
def test_one_long_reduction_of_any_length(case, tmp_path):
    for length in (40, 1_000_003):
        assert_like_eager(case.program, summary, x := fenced(torch.randn(length)))
        assert_same_on_any_threads(case.program, tmp_path, x)


@slow
def test_an_edited_schedule_is_followed_or_refused(tmp_path):
    def function(x):
        return x.mT * 2

    x, path = torch.randn(40, 50), tmp_path / "edited.mlir"
    tw.compile(function, (x,), dump_dir=tmp_path)
    (dump,) = tmp_path.glob("*dispatch.mlir")

    def edited(fields):
        path.write_text(re.sub(r"cpu0 = \{[^}]*\}", f"cpu0 = {{{fields}}}", dump.read_text()))
        return tw.compile(path)

    program = edited("order = [1, 0], lanes = [0], vectors = 1")
    torch.testing.assert_close(program(x), function(x))
    with pytest.raises(tw.CompileError, match="must list each of the axes"):
        edited("order = [1], lanes = [1], vectors = 1")


def warp(features, grid):
    return F.grid_sample(features, grid, align_corners=True)


@slow
@compiled(lambda: example(warp, (2, 20, 9, 8), torch.randn(2, 30, 33, 2) / 2))
def test_sampling_an_image_is_one_kernel_although_its_corners_have_many_operands(case):
    assert len(kinds(case.check())) == 1


def rows_of_a_large_table():
    args = (20_000, 48), torch.randint(20_000, (100,))
    return example(
        lambda table, at: F.embedding(at, table) * 2, *args, dynamic=(None, {0: DYNAMIC})
    )


@slow
@compiled(rows_of_a_large_table)
def test_rows_of_a_large_table_are_prefetched_up_to_the_last_index(case):
    table, indices = case.entry.args
    for count in (1, 5, 100):
        assert_like_eager(case.program, case.entry.model, table, fenced(indices[:count]))


@slow
def test_a_tensor_is_read_before_a_write_for_whose_check_the_host_waits():
    weight = torch.rand(4, 4)

    def function(x):
        y = x * 2
        old = y.diagonal() * 1
        y.diagonal().fill_(0)
        return y.reshape(2, -1), old, y.diagonal() + 1, weight

    compile_and_check(function, torch.rand(4, 4))
