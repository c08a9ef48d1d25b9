"""The machine code of the inner loops, for every kind of vector unit. Nothing here runs it."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from assembly import FMA, SPILL, count, fma_loops, inner_loops
from support import DYNAMIC
from tilewright.schedule.traits import register_tile
from tilewright.targets import CPUS

slow = pytest.mark.slow
N, K = 1056, 3200


def build(path, target, weights, dtype):
    w, a = torch.zeros(N, K, dtype=dtype), torch.empty(4, K)
    if weights == "constant":
        program = tw.compile(lambda a: a @ w.float().T, (a,), None, ({0: DYNAMIC},), target)
    elif weights == "rows":
        program = tw.compile(
            lambda a, w: a @ w.float().T, (a, w), None, ({0: DYNAMIC}, None), target
        )
    else:
        program = tw.compile(
            lambda a, w: a @ w.float(), (a, w.T), None, ({0: DYNAMIC}, None), target
        )
    program.save(path)
    return fma_loops(path)


@pytest.mark.slow
@pytest.mark.exhaustive(but_every=3)
@pytest.mark.parametrize("target", ["skylake-avx512", "znver4", "haswell", "neoverse-n1"])
@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        ("rows", torch.float16),
        pytest.param("constant", torch.float16, marks=slow),
        pytest.param("constant", torch.bfloat16, marks=slow),
        pytest.param("columns", torch.float32, marks=slow),
    ],
)
def test_inner_loops_are_multiply_adds_without_spills(tmp_path, target, weights, dtype):
    loops = build(tmp_path / "mmt.vmfb", target, weights, dtype)
    assert [loop for loop in loops if count(SPILL, loop)] == []
    vectors = CPUS[target].vectors
    rows, columns = register_tile(vectors, N)
    main = max(loops, key=lambda loop: (count(FMA, loop), -len(loop)))
    assert count(FMA, main) >= rows * columns // vectors.lanes
    assert count(FMA, main) / len(main) >= 0.5


@pytest.mark.parametrize(
    ("target", "vector"),
    [
        ("haswell", "ymm"),
        pytest.param("znver4", "zmm", marks=slow),
        pytest.param("neoverse-n1", r"\.4s", marks=slow),
    ],
)
def test_dynamic_broadcasts_are_vectors_without_division(tmp_path, target, vector):
    def function(x, row, column):
        y = (x + row) * column
        return y, y.softmax(-1), row.expand_as(x) + 0, (y * y).sum(1)

    args = torch.ones(2, 3, 4, 5), torch.ones(3, 1, 5), torch.ones(2, 1, 4, 1)
    shapes = [{axis: DYNAMIC for axis, size in enumerate(x.shape) if size > 1} for x in args]
    tw.compile(function, args, None, shapes, target).save(tmp_path / "a.vmfb")
    loops = inner_loops(tmp_path / "a.vmfb")
    assert len(loops) >= 4
    assert [loop for loop in loops if count(r"^[isu]?div[lq]?\s", loop)] == []
    assert [loop for loop in loops if not count(vector, loop)] == []


@slow
@pytest.mark.parametrize(
    ("target", "dot", "words"), [("znver4", "^vdpbf16ps", 1), ("neoverse-v2", "^bfmmla", 2)]
)
@pytest.mark.parametrize("size", [1, 3])
def test_bf16_runs_on_the_dot_product(tmp_path, target, dot, words, size):
    filters, x = torch.zeros(192, 256, size, size), torch.empty(1, 28, 28, 256)
    program = tw.compile(
        lambda x: F.conv2d(x.movedim(3, 1), filters, padding=size // 2).movedim(1, 3),
        (x,),
        None,
        None,
        target,
        "bf16",
    )
    program.save(tmp_path / "a.vmfb")
    main = max(inner_loops(tmp_path / "a.vmfb"), key=lambda loop: count(dot, loop))
    assert words * count(dot, main) / len(main) >= 0.5
    assert not count(SPILL, main)


@slow
@pytest.mark.parametrize("target", ["znver4", "haswell", "neoverse-n1"])
def test_convolution_and_attention_keep_their_tiles_in_registers(tmp_path, target):
    filters = torch.zeros(96, 64, 3, 3)

    def function(x, q):
        y = F.conv2d(x.movedim(3, 1), filters, stride=2, padding=1)
        return y.movedim(1, 3), F.scaled_dot_product_attention(q, q, q)

    args = torch.empty(1, 48, 48, 64), torch.empty(2, 192, 64)
    tw.compile(function, args, target=target).save(tmp_path / "a.vmfb")
    tiles = [loop for loop in fma_loops(tmp_path / "a.vmfb") if count(FMA, loop) >= 40]
    assert len(tiles) >= 3
    assert [loop for loop in tiles if count(SPILL, loop)] == []


@pytest.mark.slow
@pytest.mark.parametrize("activation", [F.gelu, pytest.param(F.silu, marks=slow)])
def test_the_constants_of_an_epilogue_leave_the_registers_to_the_sums(tmp_path, activation):
    w, a = torch.zeros(256, 784), torch.empty(512, 784)
    program = tw.compile(lambda a: activation(a @ w.T), (a,), None, ({0: DYNAMIC},), "znver4")
    program.save(tmp_path / "a.vmfb")
    tiles = [loop for loop in fma_loops(tmp_path / "a.vmfb") if count("^prefetch", loop)]
    assert len(tiles) >= 6
    assert [loop for loop in tiles if count(r"%zmm.*\(%r[sb]p\)", loop)] == []
