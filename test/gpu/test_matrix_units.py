"""The kernels for matrix units against float64: on a GPU that runs them, or else simulated."""

import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from cached_decoder import Decoder, step
from gpu_models import Gated
from quantized_models import dequantized
from simulator import simulate
from support import DYNAMIC, assert_like_eager, assert_like_module, exhaustive, gpu_with
from tilewright.stages.quantize.writers import prequantized
from tilewright.targets import GPUS
from tilewright_runtime import LoadError
from tilewright_runtime.gpus.finding import suitable

slow = pytest.mark.slow
# One for each matrix unit.
WGMMA, MMA, MMA_K8 = "cuda:sm_90a", "cuda:sm_80", "cuda:sm_75"
MFMA, RDNA3, RDNA4 = "hip:gfx942", "hip:gfx1100", "hip:gfx1201"


def on(*targets):
    """Runs a test on these units, and on the others under `--exhaustive`."""
    others = [x for x in (WGMMA, MMA, MMA_K8, MFMA, RDNA3, RDNA4) if x not in targets]
    return pytest.mark.parametrize("target", [*targets, *exhaustive(*others)])


nvidia = pytest.mark.parametrize("target", [WGMMA, MMA])


def is_present(target):
    try:
        return bool(suitable(GPUS[target].info))
    except LoadError:
        return False


def build(target, model, args, shapes=None, cores=1, **options):
    """The program, and the schedules of all its dispatches in one text."""
    with gpu_with(target, cores=cores):
        if is_present(target):
            program = tw.compile(model, args, None, shapes, target, **options)
            return program, str([each.schedule for each in program.manifest.dispatches])
        program = simulate(model, args, shapes, target=target, **options)
        return program, str(program.schedules)


def halves(target, *shapes):
    dtype = torch.float16 if target.endswith(("75", "1100")) else torch.bfloat16
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.slow
@on(WGMMA, MMA_K8, RDNA3)
def test_operands_in_every_order_with_edges_on_all_sides(target):
    """K is long enough to go round the ring of stages."""
    (weight,) = halves(target, (200, 328))

    def function(a, b, tall, wide):
        return a @ b.T, tall.T @ wide, a @ weight.to(a.dtype).T

    args = halves(target, (140, 328), (264, 328), (77, 136), (77, 152))
    program, schedules = build(target, function, args)
    assert schedules.count(f"on {GPUS[target].matrix_units[-1]}") == 3
    assert_like_eager(program, function, *args)


@pytest.mark.slow
@on(MMA, RDNA4)
def test_one_kernel_has_a_tile_for_every_row_count(target):
    weight, bias = halves(target, (136, 200), (136,))
    function = lambda x: F.linear(x, weight.to(x.dtype), bias.to(x.dtype)).relu()  # noqa: E731
    program, schedules = build(target, function, halves(target, (9, 200)), ({0: DYNAMIC},), cores=4)
    assert schedules.count("tile for each subgroup") == 3
    for rows in (0, 1, 5, 17, 70, 130):
        assert_like_eager(program, function, *halves(target, (rows, 200)))


@on(MMA, MFMA)
def test_operands_that_lie_in_no_chunks_and_a_dynamic_depth(target):
    function = lambda x, y: (x.mT @ x[..., 3:], y[:, 1:38] @ y[3:, 2:39].T)  # noqa: E731
    args = halves(target, (2, 7, 20), (21, 40))
    program, schedules = build(target, function, args, ({1: DYNAMIC}, None))
    assert schedules.count("tile for each subgroup") == 2
    for depth in (0, 1, 130):
        assert_like_eager(program, function, *halves(target, (2, depth, 20), (21, 40)))


@pytest.mark.parametrize(("target", "channels"), [(WGMMA, 24), (MMA, 3), (MMA, 24)])
def test_a_convolution_reads_its_windows_in_place(target, channels):
    filters, image = halves(target, (40, channels, 3, 3), (2, 11, 9, channels))

    def function(x):
        planes = F.conv2d(x.permute(0, 3, 1, 2), filters.to(x.dtype), stride=(2, 1), padding=1)
        return planes.permute(0, 2, 3, 1)

    program, schedules = build(target, function, [image])
    assert "tile for each subgroup" in schedules
    assert_like_eager(program, function, image)


@pytest.mark.parametrize(("target", "rows"), [(WGMMA, 150), (MMA, 12)])
def test_a_gate_and_its_values_are_one_kernel(target, rows):
    model, x = Gated(72, 264), torch.randn(rows, 72).bfloat16().float()
    for each in model.parameters():
        each.data = each.data.bfloat16().float()
    program, schedules = build(target, model, [x], precision="bf16")
    assert schedules.count("tile for each subgroup") == 1
    assert_like_module(program, model, x)


@pytest.mark.parametrize(
    ("target", "weights", "error"),
    [
        ("cuda:sm_90a", "int4", 0.15),
        pytest.param("hip:gfx942", "int8", 0.015, marks=slow),
        pytest.param("cuda:sm_80", "fp8", 0.08, marks=slow),
    ],
)
def test_quantized_weights_are_widened_on_the_way_to_shared_memory(target, weights, error):
    """K ends inside a word of codes, and N inside a panel."""
    model, eye = nn.Linear(150, 70, bias=False), torch.eye(150)
    shapes = ({0: torch.export.Dim("rows", max=1024)},)
    program, schedules = build(target, model, [eye], shapes, weights=weights, precision="bf16")
    assert "tile for each subgroup" in schedules
    decoded, weight = program(eye), model.weight.detach().T
    assert 0 < (decoded - weight).abs().max() < error * weight.abs().max()
    x = torch.randn(9, 150).bfloat16().float()
    assert_like_eager(program, lambda x: x @ decoded.to(x.dtype), x)


@pytest.mark.parametrize(
    ("target", "is_unsigned"),
    [
        ("cuda:sm_90a", False),
        pytest.param("cuda:sm_80", True, marks=slow),
        pytest.param("cuda:sm_75", False, marks=slow),
        pytest.param("hip:gfx942", False, marks=slow),
        pytest.param("hip:gfx1100", True, marks=slow),
        pytest.param("cuda:sm_90a", True, marks=pytest.mark.exhaustive),
        pytest.param("hip:gfx90a", False, marks=pytest.mark.exhaustive),
        pytest.param("hip:gfx1201", False, marks=pytest.mark.exhaustive),
        pytest.param("hip:gfx1201", True, marks=pytest.mark.exhaustive),
    ],
)
def test_bytes_give_exact_sums(target, is_unsigned):
    """A program that is split with an x86 CPU has unsigned bytes. The second K has no chunks."""
    shapes = (136, 656), (40, 52), (24, 32, 3, 3)
    long, short, filters = (torch.randint(-127, 128, x, dtype=torch.int8) for x in shapes)

    def function(a, b, pixels):
        a, b, pixels = (dequantized(x, zero=3) for x in (a, b, pixels))
        image = F.conv2d(pixels.movedim(3, 1), dequantized(filters), padding=1)
        return a @ dequantized(long).T, b @ dequantized(short).T, image

    dtype = torch.uint8 if is_unsigned else torch.int8
    args = [torch.randint(256, x).to(dtype) for x in [(140, 656), (13, 52), (1, 9, 8, 32)]]
    with mock.patch.object(prequantized, "takes_unsigned", lambda _: is_unsigned):
        program, schedules = build(target, function, args)
    assert schedules.count("tile for each subgroup") == 3
    torch.testing.assert_close(program(*args), function(*args), rtol=0, atol=0)


@pytest.mark.slow
@on(WGMMA, MFMA)
def test_causal_attention_with_grouped_heads_and_any_lengths(target):
    def function(q, k, v):
        visible = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    def arguments(queries, keys):
        return halves(target, (1, 2, queries, 40), (1, 1, keys, 40), (1, 1, keys, 72))

    program, schedules = build(target, function, arguments(5, 9), [{2: DYNAMIC}] * 3)
    assert f"keys at a time, on {GPUS[target].matrix_units[-1]}" in schedules
    for sizes in [(1, 70), (3, 64), (140, 270), (20, 7)]:
        assert_like_eager(program, function, *arguments(*sizes))


@nvidia
def test_keys_that_no_query_of_a_workgroup_sees_are_not_read(target):
    function = lambda *args: F.scaled_dot_product_attention(*args, is_causal=True)  # noqa: E731
    query, key, value = halves(target, (1, 1, 128, 64), *[(1, 1, 256, 64)] * 2)
    program, _ = build(target, function, (query, key, value))
    assert_like_eager(program, function, query, key, value)
    before = program(query, key, value)
    key[..., 128:, :] = value[..., 128:, :] = math.nan
    assert torch.equal(program(query, key, value), before)


@nvidia
def test_a_cache_in_the_state_is_skipped_until_it_takes_an_extreme_value(target):
    model, args = Decoder(slots=256, dtype=torch.bfloat16), step(0, 1, 20)
    args = [x.bfloat16() if x.is_floating_point() else x for x in args]
    with gpu_with(target, cores=1):
        program = simulate(model, args, target=target)
    (schedule,) = program.schedules[-1]
    assert f"on {GPUS[target].matrix_units[-1]}" in schedule and "skipping" in schedule
    assert_like_module(program, model, *args, tolerance=1e-2)
    program.state[1].array[:, -1] = math.nan  # behind the back of the cache's guard
    assert program(*args).isfinite().all()
    program.state[-1].array[...] = math.nan
    assert program(*args).isnan().all()


@nvidia
@pytest.mark.parametrize("hidden", [torch.finfo(torch.bfloat16).min, -math.inf])
def test_a_mask_that_hides_the_first_keys_the_last_or_all(target, hidden):
    """Under a finite mask, a query that sees nothing weighs all keys alike."""
    mask = torch.zeros(4, 1, 1, 200, dtype=torch.bfloat16)
    mask[1, ..., :150], mask[2, ..., 3:], mask[3] = hidden, hidden, hidden
    args = *halves(target, (4, 1, 6, 16), *[(4, 1, 200, 16)] * 2), mask
    program, _ = build(target, F.scaled_dot_product_attention, args)
    assert_like_eager(program, F.scaled_dot_product_attention, *args)


@pytest.mark.slow
@on(WGMMA)
def test_attention_looks_its_keys_up_on_their_way_to_shared_memory(target):
    def function(q, keys, values, slots):
        return F.scaled_dot_product_attention(q, keys[:, slots], values[:, slots].to(q))

    q, keys = halves(target, (2, 20, 32), (2, 90, 32))
    args = q, keys, torch.randint(-3, 4, (2, 90, 24), dtype=torch.int8), torch.randint(90, (150,))
    program, schedules = build(target, function, args)
    assert "keys at a time, on" in schedules
    assert_like_eager(program, function, *args)


@pytest.mark.slow
@pytest.mark.parametrize("target", [WGMMA, *exhaustive(MMA)])
def test_a_window_odd_heads_and_huge_logits(target):
    def function(q, k, v):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        window = F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 20))
        return window, F.scaled_dot_product_attention(k, q, v, scale=-(2.0**70))

    args = halves(target, *[(1, 1, 150, 22)] * 2, (1, 1, 150, 138))
    program, schedules = build(target, function, args)
    assert schedules.count("keys at a time, on") == 2
    assert_like_eager(program, function, *args)


@on(WGMMA, MMA_K8)
@slow
@pytest.mark.parametrize("rows", [16, 64, 128])
def test_the_bank_conflicts_of_every_block(target, rows):
    """Whole chunks have none, whichever way an operand lies.

    AMD's fragments that are part of a chunk take two cycles, and so may the epilogue's f32.
    """

    def function(a, b, tall, wide, heads):
        return a @ b.T, tall.T @ wide, F.scaled_dot_product_attention(heads, heads, heads)

    depth, columns = 128, 2 * rows
    shapes = (rows, depth), (columns, depth), (depth, rows), (depth, columns), (1, 1, 64, rows)
    args = halves(target, *shapes)
    with gpu_with(target, cores=1):
        program = simulate(function, args, target=target)
    program(*args)
    of_chunks = {"cp.async", "ldmatrix", "store vector<4xi32>", "load vector<8xi16>"}
    assert {cycles for kind, cycles in program.conflicts.items() if kind in of_chunks} == {1}
    assert max(program.conflicts.values()) <= 2
