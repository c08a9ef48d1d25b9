"""The loop scheduler and fusion by cost, on programs that no kernel was written for."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from loop_nests import draw_nest, draw_stencils
from support import DYNAMIC, assert_like_eager, compile_and_check, dispatches, fenced, kinds

slow = pytest.mark.slow


def check_nest(seed, target):
    function, (x,), shapes = draw_nest(random.Random(seed))
    program = tw.compile(function, (x,), None, shapes, target)
    for batch in (len(x), 1, 37) if shapes else (len(x),):
        assert_like_eager(program, function, fenced(torch.randn(batch, *x.shape[1:])))


def assert_same_on_any_threads(program, folder, *arguments):
    program.save(path := folder / "program.vmfb")
    alone, *others = (tw.load(path, threads=count)(*arguments) for count in (1, 2, 5))
    torch.testing.assert_close(others, [alone] * 2, rtol=0, atol=0)


def test_random_nests(seed):
    check_nest(seed, "host")


@slow
def test_random_nests_on_a_gpu(gpu_seed, gpu):
    check_nest(gpu_seed + 1000, gpu)


@slow
def test_random_stencils_on_a_large_image(gpu_seed):
    function, image = draw_stencils(random.Random(gpu_seed))
    compile_and_check(function, image)


def test_stencils_on_a_large_image_run_strip_by_strip():
    taps = torch.rand(9)

    def blur(x):
        across = F.conv2d(x, taps.view(1, 1, 1, 9).to(x.dtype), padding=(0, 4))
        return F.conv2d(across, taps.view(1, 1, 9, 1).to(x.dtype), padding=(4, 0))

    assert kinds(compile_and_check(blur, torch.randn(1, 1, 1501, 1030))) == ["chain"]


def test_a_short_axis_is_unrolled_and_no_difference_is_stored():
    def forces(points):
        apart = points[:, None] - points[None]
        return (apart * (apart.square().sum(-1, True) + 0.01) ** -1.5).sum(1)

    program = tw.compile(forces, (torch.randn(300, 3),), None, ({0: DYNAMIC},))
    (dispatch,) = dispatches(program)
    assert "3 unrolled" in dispatch.schedule[0]
    for count in (2, 17, 300):
        assert_like_eager(program, forces, fenced(torch.randn(count, 3)))


@slow
@pytest.mark.parametrize("shape", [(3, 70, 45), (2, 64, 128)])
def test_a_permutation_joins_the_arithmetic_around_it(shape):
    program = compile_and_check(lambda x: (x * 2).mT.contiguous() + 1, torch.randn(shape))
    assert len(kinds(program)) == 1


@slow
def test_a_gather_that_joined_its_consumer_still_reports_a_bad_index():
    def bags(table, indices):
        return F.embedding(indices, table).sum(1)

    table, indices = torch.randn(50, 40), torch.randint(50, (33, 20))
    program = compile_and_check(bags, table, indices)
    for bad in (50, -1, 2**32):
        indices[-1, -1] = bad
        with pytest.raises(tw.RunError, match="out of"):
            program(table, indices)


@slow
def test_a_product_with_a_tiny_matrix_is_a_fusion():
    def moved(points, rotation):
        return (points @ rotation).tanh()

    program = compile_and_check(moved, torch.randn(1001, 3), torch.randn(3, 3))
    assert len(kinds(program)) == 1
    assert "mmt4d" not in kinds(program)


@slow
def test_workers_that_own_rows_of_a_scatter_add_every_update(tmp_path):
    def gathered(messages, targets):
        return messages.new_zeros(501, 70).index_add(0, targets, messages.relu())

    arguments = torch.randn(30_000, 70), torch.randint(501, (30_000,))
    assert_same_on_any_threads(compile_and_check(gathered, *arguments), tmp_path, *arguments)


@slow
def test_one_long_reduction_of_any_length(tmp_path):
    def summary(x):
        return x.abs().sum(), x.amax()

    program = tw.compile(summary, (torch.randn(1 << 20),), None, ({0: DYNAMIC},))
    for length in (40, 1_000_003):
        assert_like_eager(program, summary, x := fenced(torch.randn(length)))
        assert_same_on_any_threads(program, tmp_path, x)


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


@slow
def test_sampling_an_image_is_one_kernel_although_its_corners_have_many_operands():
    def warp(features, grid):
        return F.grid_sample(features, grid, align_corners=True)

    program = compile_and_check(warp, torch.randn(2, 20, 9, 8), torch.randn(2, 30, 33, 2) / 2)
    assert len(kinds(program)) == 1


@slow
def test_rows_of_a_large_table_are_prefetched_up_to_the_last_index():
    def scaled(table, indices):
        return F.embedding(indices, table) * 2

    table, indices = torch.randn(20_000, 48), torch.randint(20_000, (100,))
    program = tw.compile(scaled, (table, indices), None, (None, {0: DYNAMIC}))
    for count in (1, 5, 100):
        assert_like_eager(program, scaled, table, fenced(indices[:count]))
