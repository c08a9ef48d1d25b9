"""The machine code of the register tile, for every kind of vector unit. Nothing here runs it."""

import pytest
import torch

import tilewright as tw
from assembly import FMA, SPILL, count, fma_loops
from support import DYNAMIC
from tilewright.targets import CPUS
from tilewright.tiling.heuristics import register_tile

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
