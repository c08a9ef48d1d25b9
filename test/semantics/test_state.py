"""State that is written in place, and what a failed call leaves of it."""

import copy
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from support import DYNAMIC, kinds, stored_weights
from together import compiled

pytestmark = pytest.mark.slow

SLOTS = 12


class Memory(nn.Module):
    def __init__(self, statement, shape=(2, SLOTS, 20), start=torch.zeros):
        super().__init__()
        self.statement = statement
        self.register_buffer("cache", start(shape))

    def forward(self, rows, at, word):
        scope = {"cache": self.cache, "rows": rows, "at": at, "torch": torch, "SLOTS": SLOTS}
        exec(self.statement, scope)
        # This check comes after the write, and must still stop it.
        return scope.get("read", self.cache) * F.embedding(word, torch.arange(1.0, 4)[:, None])


def example(at, word=1):
    return torch.randn(2, len(at), 20), torch.tensor(at), torch.tensor(word)


def buffers(program):
    return program._runner.state()


WRITES = {
    "index": ("cache[:, at] = rows * 2", (2, SLOTS, 20)),
    "index_copy_": ("cache.index_copy_(2, at, rows.mT)", (2, 20, SLOTS)),
    "two parts": (
        "cache[1, 0][:, at] = rows; cache[0, 1, :, at] = -rows; read = cache[1, 0] - cache[0, 1]",
        (2, 2, 2, SLOTS, 20),
    ),
    "seen by a view": ("view = cache[0]; cache[:, at] = rows; read = view", (2, SLOTS, 20)),
    "slice": (
        "i = at[0].item(); torch._check(i >= 0); torch._check(i + at.shape[0] <= SLOTS)\n"
        "cache[:, i : i + at.shape[0]] = rows",
        (2, SLOTS, 20),
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_in_place_unless_a_check_fails(name, together):
    def entry(name):
        shapes = {1: DYNAMIC}, {0: DYNAMIC}, None
        return tw.Entry(Memory(*WRITES[name]), example([0, 1]), None, shapes)

    program, eager = together(entry).program, Memory(*WRITES[name])
    # The only weights are the embedding's table of three floats. A state of zeros is not stored.
    assert all(each.bytes <= 12 for each in stored_weights(program))

    def step(at):
        args = example(at)
        torch.testing.assert_close(program(*args), eager(*args))

    step([0, 1, 2, 3])
    first = buffers(program)
    for bad in (example([SLOTS - 2, SLOTS - 1, SLOTS]), example([1, 2], word=3)):
        with pytest.raises(tw.RunError):
            program(*bad)
    for at in ([4], [7, 5, 7, 7], [10]):
        step(at)
    program.reset()
    eager.cache.zero_()
    step([3])
    assert all(map(np.shares_memory, buffers(program), first))


def test_a_check_that_depends_on_a_write_still_leaves_the_state_whole():
    eager = Memory(
        "cache[:, at] = rows; read = cache + cache[0, cache.max().long()]", start=torch.rand
    )
    program = tw.compile(eager, example([0]))
    assert program.signature.in_place == ()
    rows, *others = example([2])
    with pytest.raises(tw.RunError):
        program(rows + 99, *others)
    args = example([5])
    torch.testing.assert_close(program(*args), eager(*args))


@compiled(lambda: tw.Entry(Memory("cache[:, at] = rows", start=torch.rand), example([0])))
def test_copies_and_children_have_a_state_of_their_own(program, case):
    eager, first = case.entry.model, case.entry.model.cache.clone()
    eager(*(args := example([0])))
    program(*args)
    copy.deepcopy(program)(*example([1]))
    if not (child := os.fork()):
        program(*(each.numpy() for each in example([2])))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    torch.testing.assert_close(program(*(args := example([3]))), eager(*args))
    program.reset()
    eager.cache = first
    torch.testing.assert_close(program(*args), eager(*args))


class Returning(Memory):
    def forward(self, rows, at):
        self.cache[:, at] = rows
        return self.cache, self.cache[1]


@compiled(lambda: tw.Entry(Returning(""), example([0])[:2]))
def test_a_result_that_is_the_state_is_a_copy(program):
    rows, at, _ = example([0])
    kept = program(rows, at)
    before = [each.clone() for each in kept]
    kept[0][:, 5] = 9
    assert not program(-rows, at)[0][:, 5].any()
    np.testing.assert_array_equal(kept[0][:, 0], rows[:, 0])
    np.testing.assert_array_equal(kept[1], before[1])


class Rotating(Memory):
    def forward(self, rows):
        self.cache[:, 3:5] = torch.cat([-rows[..., 10:], rows[..., :10]], -1) * rows
        return self.cache.sum(1)


@compiled(lambda: tw.Entry(Rotating(""), (torch.ones(2, 2, 20),)))
def test_a_write_joins_the_work_before_it(program):
    rows = torch.randn(2, 2, 20)
    assert kinds(program) == ["scatter", "reduction"]
    torch.testing.assert_close(program(rows), Rotating("")(rows))


class Reporting(Memory):
    def forward(self, rows, at):
        old, sums = self.cache.clone(), self.cache.cumsum(1)
        self.cache[:, at] = rows
        return old, sums


@compiled(lambda: tw.Entry(Reporting("", start=torch.rand), example([4])[:2]))
def test_the_old_values_survive_where_they_are_returned(program, case):
    (rows, at, _), eager = example([4]), case.entry.model
    for each in (rows, -rows):
        torch.testing.assert_close(program(each, at), eager(each, at))


@compiled(
    lambda: tw.Entry(
        Memory("cache[:, at] = rows + cache[:, at - 1]", start=torch.rand), example([1, 2, 3])
    )
)
def test_a_write_may_read_the_rows_that_it_changes(program, case):
    eager = case.entry.model
    for args in (example([1, 2, 3]), example([4, 3, 2])):
        torch.testing.assert_close(program(*args), eager(*args))


@pytest.mark.parametrize(("read", "is_in_place"), [("cache * 2", True), ("cache * old", False)])
def test_the_manifest_knows_whether_a_write_is_in_place(read, is_in_place):
    eager = Memory(f"old = cache.clone(); cache[:, at] = rows; read = {read}", start=torch.rand)
    program = tw.compile(eager, example([0]))
    program(*example([0]))
    with tw.trace() as recorded:
        program(*example([1]))
    copied = [each.bytes for each in recorded.events if each.command == "COPY"]
    assert (eager.cache.nbytes in copied) != is_in_place
    assert program.manifest.state_in_place == [0] * is_in_place
