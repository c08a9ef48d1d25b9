"""The machine code of the inner loops, for every kind of vector unit. Nothing here runs it."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from assembly import FMA, SPILL, count, inner_loops
from support import DYNAMIC
from tilewright.schedule.traits import register_tile
from tilewright.targets import CPUS
from tilewright_runtime.format.artifact import Artifact

pytestmark = pytest.mark.slow
N, K = 1056, 3200
# Each way to read weights runs on one or two of the targets, and on all under `--exhaustive`.
MATMULS = {
    "skylake-avx512": ["rows_f16"],
    "znver4": ["constant_bf16", "columns_f32"],
    "haswell": ["constant_f16"],
    "neoverse-n1": ["rows_f16"],
}
WIDTHS = {"haswell": "ymm", "znver4": "zmm", "neoverse-n1": r"\.4s"}


def matmul(weights, dtype):
    w, a = torch.zeros(N, K, dtype=dtype), torch.empty(4, K)
    if weights == "constant":
        return tw.Entry(lambda a: a @ w.float().T, (a,), None, ({0: DYNAMIC},))
    if weights == "rows":
        return tw.Entry(lambda a, w: a @ w.float().T, (a, w), None, ({0: DYNAMIC}, None))
    return tw.Entry(lambda a, w: a @ w.float(), (a, w.T), None, ({0: DYNAMIC}, None))


def broadcasts():
    def function(x, row, column):
        y = (x + row) * column
        return y, y.softmax(-1), row.expand_as(x) + 0, (y * y).sum(1)

    args = torch.ones(2, 3, 4, 5), torch.ones(3, 1, 5), torch.ones(2, 1, 4, 1)
    shapes = [{axis: DYNAMIC for axis, size in enumerate(x.shape) if size > 1} for x in args]
    return tw.Entry(function, args, None, shapes)


def convolution_and_attention():
    filters = torch.zeros(96, 64, 3, 3)

    def function(x, q):
        y = F.conv2d(x.movedim(3, 1), filters, stride=2, padding=1)
        return y.movedim(1, 3), F.scaled_dot_product_attention(q, q, q)

    return tw.Entry(function, (torch.empty(1, 48, 48, 64), torch.empty(2, 192, 64)))


def activated(activation):
    w = torch.zeros(256, 784)
    return tw.Entry(lambda a: activation(a @ w.T), (torch.empty(512, 784),), None, ({0: DYNAMIC},))


def convolution(size):
    filters = torch.zeros(192, 256, size, size)
    function = lambda x: F.conv2d(x.movedim(3, 1), filters, padding=size // 2).movedim(1, 3)  # noqa: E731
    return tw.Entry(function, (torch.empty(1, 28, 28, 256),))


READS = {
    "rows_f16": partial(matmul, "rows", torch.float16),
    "constant_f16": partial(matmul, "constant", torch.float16),
    "constant_bf16": partial(matmul, "constant", torch.bfloat16),
    "columns_f32": partial(matmul, "columns", torch.float32),
}


@pytest.fixture(scope="module")
def loops_of(made_once, pytestconfig):
    """Returns a function that compiles a target's program once, and maps its entries to loops."""

    def entries(target, precision):
        if precision == "bf16":
            return {f"size{size}": convolution(size) for size in (1, 3)}
        reads = READS if pytestconfig.getoption("exhaustive") else MATMULS[target]
        found = {name: READS[name]() for name in reads}
        if target in WIDTHS:
            found |= {"broadcasts": broadcasts(), "tiles": convolution_and_attention()}
        if target == "znver4":
            found |= {"gelu": activated(F.gelu), "silu": activated(F.silu)}
        return found

    @cache
    def loops(target, precision="exact"):
        def build(folder):
            program = tw.compile(entries(target, precision), target=target, precision=precision)
            program.save(folder / "a.vmfb")

        path = made_once(f"inner-loops-{target}-{precision}", build) / "a.vmfb"
        views = Artifact(path).manifest.by_entry().items()
        return {name: inner_loops(path, {x.name for x in each.dispatches}) for name, each in views}

    return loops


@pytest.mark.parametrize("target", MATMULS)
def test_inner_loops_are_multiply_adds_without_spills(loops_of, target):
    vectors, entries = CPUS[target].vectors, loops_of(target)
    rows, columns = register_tile(vectors, N)
    for name in READS.keys() & entries:
        loops = [loop for loop in entries[name] if count(FMA, loop)]
        assert [loop for loop in loops if count(SPILL, loop)] == [], name
        main = max(loops, key=lambda loop: (count(FMA, loop), -len(loop)))
        assert count(FMA, main) >= rows * columns // vectors.lanes, name
        assert count(FMA, main) / len(main) >= 0.5, name


@pytest.mark.parametrize(("target", "vector"), WIDTHS.items())
def test_dynamic_broadcasts_are_vectors_without_division(loops_of, target, vector):
    loops = loops_of(target)["broadcasts"]
    assert len(loops) >= 4
    assert [loop for loop in loops if count(r"^[isu]?div[lq]?\s", loop)] == []
    assert [loop for loop in loops if not count(vector, loop)] == []


@pytest.mark.parametrize(
    ("target", "dot", "words"), [("znver4", "^vdpbf16ps", 1), ("neoverse-v2", "^bfmmla", 2)]
)
def test_bf16_runs_on_the_dot_product(loops_of, target, dot, words):
    for loops in loops_of(target, "bf16").values():
        main = max(loops, key=lambda loop: count(dot, loop))
        assert words * count(dot, main) / len(main) >= 0.5
        assert not count(SPILL, main)


@pytest.mark.parametrize("target", WIDTHS)
def test_convolution_and_attention_keep_their_tiles_in_registers(loops_of, target):
    tiles = [loop for loop in loops_of(target)["tiles"] if count(FMA, loop) >= 40]
    assert len(tiles) >= 3
    assert [loop for loop in tiles if count(SPILL, loop)] == []


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_the_constants_of_an_epilogue_leave_the_registers_to_the_sums(loops_of, activation):
    loops = loops_of("znver4")[activation]
    tiles = [loop for loop in loops if count(FMA, loop) and count("^prefetch", loop)]
    assert len(tiles) >= 6
    assert [loop for loop in tiles if count(r"%zmm.*\(%r[sb]p\)", loop)] == []
