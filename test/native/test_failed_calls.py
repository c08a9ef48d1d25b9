"""What native code does after a call that has failed or was interrupted."""

import math

import pytest
import torch
from torch import nn

import tilewright as tw
from support import DYNAMIC
from tilewright.mlir import attributes, tags
from tilewright.stages.simplify import guard_writes
from tilewright_runtime.backends import limits

pytestmark = pytest.mark.slow


class Log(nn.Module):
    """Writes a row in place, and allocates its last result only after that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 4))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, at, row, x):
        self.rows.index_copy_(0, at, row)
        self.calls += 1
        y = torch.cond(self.rows.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
        return self.rows + self.calls, y[:, None] * y


def arguments(at, width=3):
    return torch.tensor([at]), torch.ones(1, 4), torch.ones(width)


def test_a_call_that_fails_after_a_write_is_followed_by_refusals_until_reset(monkeypatch):
    eager = Log()
    program = tw.compile(eager, arguments(0), None, (None, None, {0: DYNAMIC}))
    assert program.signature.in_place == (0,)
    with pytest.raises(tw.RunError, match="out of range"):
        program(*arguments(8))
    torch.testing.assert_close(program(*arguments(1)), eager(*arguments(1)))

    monkeypatch.setattr(limits, "available_bytes", lambda: 0)
    with pytest.raises(tw.RunError, match="memory"):
        program(*arguments(2, width=math.isqrt(limits.SURELY_FREE_BYTES)))
    for _ in range(2):
        with pytest.raises(tw.RunError, match=r"part of the program's state; call reset\(\)"):
            program(*arguments(3))
    program.reset()
    torch.testing.assert_close(program(*arguments(3)), Log()(*arguments(3)))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(8, 4))

    def forward(self, at, row):
        self.slots.index_copy_(0, at, row)
        return self.slots[self.slots.amax().long()[None]]


def test_only_a_check_that_follows_the_write_to_a_cache_leaves_it_half_written(monkeypatch):
    guard = guard_writes._guard

    def as_cache(body, signature, _is_cache):
        attributes.put(body.owner.operation.parent, tags.STATE_IS_CACHE, True)
        return guard(body, signature, True)

    monkeypatch.setattr(guard_writes, "_guard", as_cache)
    at, row, _ = arguments(1)
    program = tw.compile(Cache(), (at, row))
    assert program.signature.in_place == (0,)
    with pytest.raises(tw.RunError, match="out of range"):
        program(at, row * 9)
    with pytest.raises(tw.RunError, match=r"reset\(\)"):
        program(at, row)
    program.reset()
    torch.testing.assert_close(program(at, row), row)
