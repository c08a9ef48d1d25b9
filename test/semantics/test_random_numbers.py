"""A program's random numbers have PyTorch's distributions, and repeat with its seed."""

import copy
import math
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows

import tilewright as tw
from support import DYNAMIC
from tilewright.frontend.custom_operators import REGISTERED
from tilewright.frontend.recording import primitives

pytestmark = pytest.mark.slow

COUNT = 200_000
WEIGHTS = torch.tensor([0.0, 1, 2, 0, 5, 0.1, 0])

DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand in bf16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": torch.randn_like,
    "randn in f64": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "complex randn": lambda x: torch.randn(x.shape, dtype=torch.complex64).abs(),
    "randint": lambda x: torch.randint(-3, 8, x.shape),
    "wide randint": lambda x: torch.randint_like(x.long(), 1 << 50),
    "random_": lambda x: torch.empty_like(x, dtype=torch.int8).random_(),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "normal": lambda x: torch.normal(x, 3.0),
    "normal_": lambda x: x.clone().normal_(2, 0.5),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "dropout": lambda x: F.dropout(x, 0.25),
    "channel dropout": lambda x: F.dropout1d(x.view(1, -1, 1), 0.6),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.2, training=True).round(decimals=3),
    "one of each row": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1),
    "with replacement": lambda x: torch.multinomial(x[:7] * WEIGHTS, COUNT, True),
    "without": lambda x: (torch.multinomial(x[:, None] * WEIGHTS, 2) * torch.tensor([7, 1])).sum(1),
    "gumbel": lambda x: F.gumbel_softmax((x[:, None] * WEIGHTS).log()).argmax(1),
}


def distance(a, b):
    """Kolmogorov and Smirnov's, between two samples."""
    a, b = (np.sort(each.flatten().double().numpy()) for each in (a, b))
    steps = np.unique(np.concatenate([a, b]))
    ranks = [np.searchsorted(each, steps, "right") / len(each) for each in (a, b)]
    return np.abs(ranks[0] - ranks[1]).max()


def test_each_distribution_is_pytorchs():
    def draw(x):
        return {name: function(x) for name, function in DRAWS.items()}

    torch.manual_seed(0)
    x = torch.ones(COUNT)
    (program := tw.compile(draw, (x,))).seed(0)
    ours, theirs = program(x), draw(x)
    for name in DRAWS:
        assert (ours[name].dtype, ours[name].shape) == (theirs[name].dtype, theirs[name].shape)
        # Two samples of one distribution differ by more once in ten million times.
        assert distance(ours[name], theirs[name]) < 2.9 * math.sqrt(2 / COUNT), name
    assert ours["rand in bf16"].max() < 1
    assert set(ours["with replacement"].tolist()) == {1, 2, 4, 5}


def test_the_generator_gives_the_papers_answers():
    @torch.library.custom_op("tests::threefry", mutates_args=())
    def threefry(key: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
        raise AssertionError

    threefry.register_fake(lambda key, _: key.clone())
    tw.register_decomposition(threefry)(lambda *x: primitives.pointwise("threefry", *x))
    keys, counters, answers = (
        torch.tensor(each, dtype=torch.uint64).view(torch.int64)
        for each in (
            [0, 2**64 - 1, 0x03707344_13198A2E],
            [0, 2**64 - 1, 0x85A308D3_243F6A88],
            [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C],
        )
    )
    program = tw.compile(lambda *x: threefry(*x), (keys, counters))
    del REGISTERED[threefry._opoverload]
    assert torch.equal(program(keys, counters), answers)


@pytest.fixture(scope="module")
def noise():
    def function(x):
        return torch.cat([torch.randn_like(x), torch.randn_like(x), map_rows(torch.randn_like, x)])

    return tw.compile(function, (torch.ones(2, 3),), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},))


def test_draws_rounds_calls_and_seeds_are_independent(noise):
    rows = []
    for seed in (0, 1, -1):
        noise.seed(seed)
        rows += [noise(torch.ones(3, COUNT)) for _ in range(2)]
    rows = torch.cat(rows)
    rows = torch.cat([rows, rows[:1].roll(1)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 6 / math.sqrt(COUNT)


def test_a_seed_repeats_a_run_at_any_thread_count(noise):
    x, runs = torch.ones(2, COUNT), []
    for noise.threads in (1, 2, None):
        noise.seed(2**63 + 5)
        runs.append(torch.stack([noise(x), noise(x)]))
    assert all(torch.equal(runs[0], each) for each in runs)
    assert torch.equal(pickle.loads(pickle.dumps(noise))(x), noise(x))
    assert torch.equal((noise.reset(), noise(x))[1], runs[0][0])


def in_child(program, x):
    """What a forked process draws. It uses numpy, since torch's threads do not survive a fork."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os._exit(not os.write(writer, program(x).tobytes()))
    os.close(writer)
    with open(reader, "rb") as pipe:
        drawn = pipe.read()
    assert os.waitpid(child, 0)[1] == 0
    return drawn


def test_loads_copies_children_and_resets_draw_their_own_numbers_until_seeded(noise, tmp_path):
    noise.save(path := tmp_path / "noise.vmfb")
    program, x = tw.load(path), np.ones((2, 8), np.float32)

    def draws():
        copies = [pickle.loads(pickle.dumps(program)), copy.deepcopy(program)]
        children = [in_child(program, x) for _ in range(2)]
        return [*children, *(each(x).tobytes() for each in (*copies, program))]

    drawn = [*draws(), *draws(), *(tw.load(path)(x).tobytes() for _ in range(2))]
    drawn += [(program.reset(), program(x))[1].tobytes() for _ in range(2)]
    assert len(set(drawn)) == len(drawn)
    program.seed(5)
    first, second = set(draws()), set(draws())
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("bad", [1.5, "7", None, 2**64])
def test_a_bad_seed_is_refused(noise, bad):
    with pytest.raises(tw.UsageError, match="the seed must be an integer of 64 bits"):
        noise.seed(bad)


def test_entries_share_one_generator():
    entries = {
        "shuffle": tw.Entry(lambda x: x[torch.randperm(len(x))], (torch.arange(50),)),
        "plain": tw.Entry(torch.neg, (torch.ones(2),)),
    }
    program, x = tw.compile(entries), torch.arange(50)
    program.seed(0)
    first, _, second = program["shuffle"](x), program["plain"](torch.ones(2)), program["shuffle"](x)
    assert torch.equal(first.sort().values, x)
    assert not torch.equal(first, second)
    program["plain"].seed(0)
    assert all(torch.equal(program["shuffle"](x), each) for each in (first, second))


def test_attention_in_training_drops_weights():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    x = (torch.randn(1, 1, 4, 16) / 2).expand(20_000, 1, 4, 16)
    (program := tw.compile(attend, (x,))).seed(0)
    ours, theirs = program(x), attend(x)
    for statistic in (torch.mean, torch.std):
        torch.testing.assert_close(statistic(ours, 0), statistic(theirs, 0), atol=0.02, rtol=0)


def test_bad_weights_are_refused_and_leave_the_generator_alone():
    program = tw.compile(lambda p: torch.multinomial(p, 20, True), (WEIGHTS,))
    program.seed(0)
    for bad in (-WEIGHTS, WEIGHTS * 0, WEIGHTS / 0):
        with pytest.raises(tw.RunError, match="the weights must be finite"):
            program(bad)
    assert torch.equal(program(WEIGHTS), (program.seed(0), program(WEIGHTS))[1])


def test_a_model_without_random_numbers_has_no_generator():
    program = tw.compile(nn.Dropout(0.5).eval(), (torch.ones(3),))
    program.seed(1)
    assert not program.signature.state
