"""The planner, the pages and the drafts, on lists of integers and with no program."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tilewright_runtime.language.conventions import CONVENTIONS
from tilewright_runtime.language.paging import CHUNK, MOST_DRAFTS, Paging, Pool
from tilewright_runtime.tasks.text.beams import search
from tilewright_runtime.tasks.text.drafts import Drafter
from tilewright_runtime.tasks.text.pages import Pages
from tilewright_runtime.tasks.text.planner import CacheFull, Planner
from tilewright_runtime.tasks.text.requests import Request, TokenSequence
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.sampling import likeliest, sample
from tilewright_runtime.tasks.text.settings import Settings

CONTEXT, END = 200, 0
CACHES = {
    "contiguous": ("contiguous", Paging([Pool(1)], page=CONTEXT)),
    "fewer streams than beams": ("paged", Paging.of(2, CONTEXT, [0])),
    "paged": ("paged", Paging.of(8, CONTEXT, [0])),
    "window": ("paged", Paging.of(8, CONTEXT, [0, 21])),
    "batched": ("batched", Paging.with_sources(3, 4 * CONTEXT)),
    "one source": ("batched", Paging.with_sources(1, 4 * CONTEXT)),
}


def logits_after(source, tokens):
    """A model whose logits depend on the source and on every token."""
    logits = np.random.default_rng([source, *tokens]).normal(0, 2, 12).astype("f4")
    logits[END] -= 3
    return logits


class Simulation:
    """Runs plans on a cache whose slots hold the tokens, and reads each sequence back from it."""

    def __init__(self, convention, paging):
        self.paging, self.planner = paging, Planner(paging, CONVENTIONS[convention])
        self.memory, self.sources, self.steps = {}, {}, []

    def step(self, requests):
        plan, rows = self.planner.plan([each for each in requests if not each.is_done]), []
        self.sources |= {stream: int(source) for source, stream in plan.sources}
        self.steps.append(pieces := [each.piece for each in plan.work])
        for tokens, start, tables, _ in pieces:
            self.memory |= {self.slot(tables, start + at): x for at, x in enumerate(tokens)}
        for tokens, start, tables, wanted in pieces:
            cached = [self.memory[self.slot(tables, at)] for at in range(start + len(tokens))]
            source = self.sources[tables[-1][0]] if self.sources else 0
            rows += [logits_after(source, cached[: len(cached) - x]) for x in range(wanted)][::-1]
        self.planner.record(plan, np.array(rows))

    def slot(self, tables, position):
        return tables[0][position // self.paging.page], position % self.paging.page

    def run(self, requests):
        while not all(each.is_done for each in requests):
            self.step(requests)
        return [each.result for each in requests]


def strategy(prompt, beams, most):
    rules = Rules(Settings(beams=beams), [END], len(prompt), 0, most)
    return search(prompt, rules) if beams > 1 else sample(prompt, rules, likeliest)


def without_cache(running, source):
    sequences = next(running)
    try:
        while True:
            sequences = running.send([logits_after(source, each.tokens) for each in sequences])
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize("cache", CACHES)
def test_every_strategy_gets_the_logits_that_it_would_without_a_cache(cache):
    choose, simulation, requests, expected = random.Random(0), Simulation(*CACHES[cache]), [], []
    for number, beams in enumerate([1, 4, 1, 1, 3, 3, 1, 5, 1]):
        source = number + 1 if simulation.paging.page == 1 else None
        prompt = [5] * 20 + choose.choices(range(1, 12), k=choose.choice([0, 3, 40]))
        arguments = prompt[-2:] if source else prompt, beams, choose.choice([5, 40])
        expected.append(without_cache(strategy(*arguments), source or 0))
        requests.append(Request(strategy(*arguments), beams, source))
    assert simulation.run(requests) == expected


def test_sources_share_their_steps_and_a_later_one_waits_for_the_next_batch():
    simulation = Simulation(*CACHES["batched"])
    lengths = [6, 2, 6, 3, 3]
    requests = [Request(strategy([1], 1, most), 1, at + 1) for at, most in enumerate(lengths)]
    assert list(map(len, simulation.run(requests))) == lengths
    assert list(map(len, simulation.steps)) == [3, 3, 2, 2, 2, 2, 2, 2, 2]


def test_beams_with_a_source_feed_one_token_each_however_they_fork():
    simulation = Simulation(*CACHES["batched"])
    simulation.run([request := Request(strategy([1], 4, 30), 4, 7)])
    assert len(simulation.steps) == request.rounds
    assert all(len(each.tokens) == 1 for step in simulation.steps for each in step)


def test_a_request_that_loses_its_stream_while_paused_starts_over_unharmed():
    simulation = Simulation(*CACHES["one source"])
    paused, other = (Request(strategy([1], 1, 9), 1, source) for source in (1, 2))
    simulation.step([paused]), simulation.step([paused]), simulation.step([other])
    expected = [without_cache(strategy([1], 1, 9), source) for source in (1, 2)]
    assert simulation.run([paused, other]) == expected


def test_the_planner_forgets_the_requests_that_have_ended():
    simulation = Simulation(*CACHES["batched"])
    simulation.run(requests := [Request(strategy([1], 1, 2), 1, at + 1) for at in range(30)])
    assert len(simulation.planner._own) <= 3 < len(requests)


def test_a_strategy_may_go_on_after_its_beams_have_filled_the_cache():
    def falling_back():
        with pytest.raises(CacheFull, match="have filled the cache's 12 slots"):
            yield from strategy([1], 6, 12)
        return (yield from strategy([1], 1, 12))

    requests = [Request(falling_back(), 6, 1), Request(strategy([1], 1, 12), 1, 2)]
    expected = [without_cache(strategy([1], 1, 12), source) for source in (1, 2)]
    assert Simulation("batched", Paging.with_sources(2, 12)).run(requests) == expected


@pytest.mark.parametrize("can_rewind", [True, False])
def test_a_cache_that_cannot_rewind_gets_no_drafts_and_is_only_continued(can_rewind):
    paging = Paging.of(2, CONTEXT, [0])
    pools = [replace(paging.pools[0], can_rewind=can_rewind)]
    simulation, prompt = Simulation("paged", replace(paging, pools=pools)), [1, 2, 3] * 9
    rules = Rules(Settings(), [END], len(prompt), 0, 9)
    cycle = iter([1, 2, 3] * 3)
    first = Request(sample(prompt, rules, lambda _: next(cycle)), longest=CONTEXT)
    (answer,) = simulation.run([first])
    assert (first.accepted_drafts > 0) == can_rewind
    for tokens, reused in [([*prompt, *answer, 7, 7], 35), ([*prompt, 7, 7], 27 * can_rewind)]:
        simulation.run([later := Request(strategy(tokens, 1, 1))])
        assert later.reused_tokens == reused


@pytest.mark.parametrize("windows", [[0], [0, 21], [5]])
def test_every_token_sees_its_own_sequence_and_no_pool_runs_out(windows):
    """A slot holds a hash of all the tokens up to its own, as a real key depends on them all."""
    choose, context = random.Random(0), 900
    paging = Paging.of(3, context, windows)
    pages, memory, running, earlier, reused = Pages(paging, 3), {}, {}, [[]], 0

    def slot(pool, table, position):
        return pool, table[position // paging.page], position % paging.page

    for _ in range(400):
        if len(running) < paging.streams:
            start = choose.choice(earlier[-5:])
            start = start[: choose.choice([len(start), choose.randint(0, len(start))])]
            sequence = (start + choose.choices(range(9), k=choose.choice([1, 9, 600])))[:context]
            held = TokenSequence(sequence)
            assert pages.admit(held, 1, running)
            running[held] = pages.held[held]
            reused += len(running[held].tokens)
        long, steps = choose.choice(list(running)), []
        for held, table in running.items():
            start = len(table.tokens)
            fed = held.tokens[start:][: CHUNK if held is long else 1 + MOST_DRAFTS]
            assert pages.grow(table, len(fed), running)
            steps.append((held, table, start, fed))
        for held, table, start, fed in steps:
            sequence = held.tokens
            for pool, (own, window) in enumerate(zip(pages.arguments(table), windows, strict=True)):
                for at in range(start, start + len(fed)):
                    memory[slot(pool, own, at)] = hash(tuple(sequence[: at + 1]))
                for at in range(max(start + 1 - window, 0) if window else 0, start, 3):
                    assert memory[slot(pool, own, at)] == hash(tuple(sequence[: at + 1]))
            pages.keep(table, fed if held is long else fed[: choose.randint(1, len(fed))])
            if table.tokens == sequence:
                earlier.append(sequence)
                del running[held], pages.held[held]
    assert reused > 2000


def test_a_draft_continues_the_last_match():
    assert Drafter().propose([1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 1, 2, 3], 9) == [6, 7]
    assert Drafter().propose([1, 2, 3, 4, 2, 3], 9) == []


def test_drafts_that_keep_failing_soon_stop():
    choose, drafter, sequence, tries = random.Random(0), Drafter(), [], 0
    for number in range(1000):
        sequence += [1, 2, 3, 4, 5]
        if drafts := drafter.propose(sequence, 9):
            drafter.learn(len(drafts), 0)
            tries += 1
        sequence += [10 + number] * choose.randint(1, 2)
    assert tries == 1
