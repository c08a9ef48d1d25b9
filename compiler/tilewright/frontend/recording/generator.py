"""Random bits from the program's generator, whose state is a seed and a count of the calls.

A draw's key mixes those two, the draw's number in the program, and the counters of the loops around
it. So no state passes from one draw to the next, and no element depends on the threads.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.traced import CURRENT
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar

_REFUSAL = ContextVar[str | None]("refusal", default=None)


@contextmanager
def refusing_draws(reason: str) -> Iterator[None]:
    """Makes every operator that draws random numbers unsupported, with this reason."""
    token = _REFUSAL.set(reason)
    try:
        yield
    finally:
        _REFUSAL.reset(token)


def initial_generator() -> Tensor:
    return torch.zeros(2, dtype=torch.int64)


def advanced(generator: Tensor) -> Tensor:
    """Returns the generator's state after a call: the same seed, and the count plus one."""
    return generator + primitives.iota(2)


def random_bits(shape: Shape) -> Tensor:
    """Returns an int64 tensor with 64 random bits in each element."""
    if reason := _REFUSAL.get():
        raise NotImplementedError(reason)
    recording = CURRENT.get()
    recording.draws += 1
    # Without a generator, the importer sees the draw, and starts again with one.
    key, calls = initial_generator() if recording.generator is None else recording.generator
    for counter in (calls, recording.draws, *map(_round, recording.rounds)):
        key = primitives.pointwise("threefry", key, counter)
    counters = primitives.iota(math.prod(shape)).view(shape)
    return primitives.pointwise("threefry", primitives.computed_once(key), counters)


def _round(counter: ir.Value) -> torch.SymInt:
    is_index = isinstance(counter.type, ir.IndexType)
    number = Scalar.of_index(Index(counter)) if is_index else Scalar(counter)
    return CURRENT.get().symbols.unknown(number)
