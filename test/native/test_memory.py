"""How much memory a program for the CPU holds between calls."""

import ctypes

import pytest
import torch
from torch import nn

import tilewright as tw
from arena import assert_memory_is_flat, blocks_used
from support import DYNAMIC
from tilewright_tools.main import main

pytestmark = pytest.mark.slow


class Loops(nn.Module):
    """Its loops carry values that start from a constant, a weight, the state and an argument."""

    def __init__(self):
        super().__init__()
        self.register_buffer("start", torch.randn(64))
        self.register_buffer("last", torch.randn(64))

    def forward(self, x, rounds):
        def body(at, a, b, c):
            return at + 1, (a + x).tanh(), (b + a).sin(), c + b

        carried = torch.tensor(0), self.start, self.last, x + 1
        _, a, b, c = torch.while_loop(lambda at, *_: at < rounds, body, carried)
        self.last.copy_(b)
        return a, torch.cond(c.sum() > 0, lambda: self.start.clone(), lambda: c * 2)


def test_a_loop_takes_no_more_blocks_for_more_rounds_or_more_calls():
    eager, x = Loops(), torch.randn(64)
    program = tw.compile(eager, (x, torch.tensor(1)))
    for rounds in map(torch.tensor, (0, 1, 7)):
        torch.testing.assert_close(program(x, rounds), eager(x, rounds))
    few = blocks_used(program, lambda: program(x, torch.tensor(7)))
    assert len(blocks_used(program, lambda: program(x, torch.tensor(200)))) <= len(few)
    assert_memory_is_flat(program, x, torch.tensor(7))


def test_a_tensor_cannot_be_kept_in_a_global_where_no_reset_would_reach_it(tmp_path, capsys):
    (tmp_path / "sum.mlir").write_text("""
    util.global private mutable @sum = dense<0.0> : tensor<4xf32>
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %old = util.global.load @sum : tensor<4xf32>
      %new = arith.addf %old, %x : tensor<4xf32>
      util.global.store %new, @sum : tensor<4xf32>
      return %old : tensor<4xf32>
    }""")
    assert main(["compile", str(tmp_path / "sum.mlir"), "-o", str(tmp_path / "sum.vmfb")])
    assert "make it an argument and a result" in capsys.readouterr().err


def allocated_bytes():
    class Counts(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("the C library cannot count its allocations")
    libc.mallinfo2.restype = Counts
    _, _, _, _, mapped, _, _, in_heap, *_ = libc.mallinfo2().words
    return mapped + in_heap


def spread(x):
    return (x[:, None] * x).softmax(1).T @ x, x[:, None] + x


@pytest.fixture
def growing(made_once):
    """A newly loaded program whose two entry points need more memory for a longer argument."""

    def fill(folder):
        functions = {"spread": spread, "scan": lambda x: x.cumsum(0).sum()}
        examples = (torch.ones(8),), None, ({0: DYNAMIC},)
        entries = {name: tw.Entry(each, *examples) for name, each in functions.items()}
        tw.compile(entries).save(folder / "growing.vmfb")

    return tw.load(made_once("native-memory", fill) / "growing.vmfb", threads=1)


def test_the_memory_of_a_large_call_goes_with_a_reset_or_after_small_calls(growing):
    small, large, margin = torch.randn(8), torch.randn(2048), 2 << 20
    program = growing["spread"]
    program(small)
    start = allocated_bytes()
    for release in (program.reset, lambda: [program(small) for _ in range(32)]):
        kept = program(large)[1]
        assert allocated_bytes() > start + 2 * kept.nbytes - margin
        release()
        assert allocated_bytes() < start + kept.nbytes + margin
        assert torch.equal(kept, large[:, None] + large)
        del kept
        assert allocated_bytes() < start + margin
        torch.testing.assert_close(program(small), spread(small))


def test_large_calls_that_recur_keep_their_memory(growing):
    program = growing["scan"]
    large = torch.ones(1 << 19)
    program(large)
    held = allocated_bytes()
    for _ in range(5):
        for _ in range(10):
            program(large[:8])
            assert allocated_bytes() > held - large.nbytes // 2
        program(large)
