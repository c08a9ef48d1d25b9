"""The bookkeeping of a paged cache, and of guesses, with no program."""

import random

import pytest

from tilewright_runtime.language.paging import CHUNK, MOST_DRAFTS, Paging
from tilewright_runtime.tasks.text.drafts import Drafter
from tilewright_runtime.tasks.text.pages import Pages


@pytest.mark.parametrize("windows", [[0], [0, 21], [5]])
def test_every_token_sees_its_own_sequence_and_no_pool_runs_out(windows):
    """A slot holds a hash of all the tokens up to its own, as a real key depends on them all."""
    choose, context = random.Random(0), 900
    paging = Paging.of(3, context, windows)
    pages, memory, running, earlier, reused = Pages(paging), {}, {}, [[]], 0

    def slot(pool, table, position):
        return pool, table[position // paging.page], position % paging.page

    for _ in range(400):
        if len(running) < paging.streams:
            start = choose.choice(earlier[-5:])
            start = start[: choose.choice([len(start), choose.randint(0, len(start))])]
            sequence = (start + choose.choices(range(9), k=choose.choice([1, 9, 600])))[:context]
            place = pages.take(sequence[:-1], running.keys())
            running[place], reused = sequence, reused + len(place.tokens)
        long, steps = choose.choice(list(running)), []
        for place, sequence in running.items():
            start = len(place.tokens)
            fed = sequence[start:][: CHUNK if place is long else 1 + MOST_DRAFTS]
            steps.append((place, sequence, start, fed, pages.tables(place, len(fed))))
        for place, sequence, start, fed, tables in steps:
            for pool, (table, window) in enumerate(zip(tables, windows, strict=True)):
                for at in range(start, start + len(fed)):
                    memory[slot(pool, table, at)] = hash(tuple(sequence[: at + 1]))
                for at in range(max(start + 1 - window, 0) if window else 0, start, 3):
                    assert memory[slot(pool, table, at)] == hash(tuple(sequence[: at + 1]))
            pages.keep(place, fed if place is long else fed[: choose.randint(1, len(fed))])
            if place.tokens == sequence:
                earlier.append(running.pop(place))
    assert reused > 2000


def test_a_guess_continues_the_last_match():
    assert Drafter().propose([1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 1, 2, 3], 9) == [6, 7]
    assert Drafter().propose([1, 2, 3, 4, 2, 3], 9) == []


def test_guesses_that_keep_failing_soon_stop():
    choose, lookup, sequence, tries = random.Random(0), Drafter(), [], 0
    for number in range(1000):
        sequence += [1, 2, 3, 4, 5]
        if guesses := lookup.propose(sequence, 9):
            lookup.learn(len(guesses), 0)
            tries += 1
        sequence += [10 + number] * choose.randint(1, 2)
    assert tries == 1
