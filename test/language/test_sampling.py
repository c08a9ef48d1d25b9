import numpy as np
import pytest

import tilewright as tw
from tilewright_runtime.tasks.text.sampling import Sampler, highest
from tilewright_runtime.tasks.text.settings import Settings

CHANCES = {700: 0.4, 3: 0.3, 256: 0.2, 999: 0.1}


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"top_p": 0.65}, [4, 3, 0, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"temperature": 1e-15}, [1, 0, 0, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"top_k": 3}, [4, 3, 2, 0]),
        ({"top_k": 5000}, [4, 3, 2, 1]),
        ({"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
        ({"min_p": 0.6}, [4, 3, 0, 0]),
        ({"min_p": 0.4, "top_p": 0.75}, [4, 3, 2, 0]),
    ],
)
def test_tokens_come_with_their_probabilities(settings, odds):
    logits = np.full(1000, -np.inf, np.float32)
    logits[list(CHANCES)] = np.log(list(CHANCES.values())) + 100
    sample = Sampler(Settings(**{"temperature": 1} | settings), seed=0)
    expected = np.divide(odds, sum(odds))
    counts = np.bincount([sample(logits.copy()) for _ in range(2000)], minlength=1000)
    assert counts[list(CHANCES)][expected > 0].sum() == 2000
    np.testing.assert_allclose(counts[list(CHANCES)] / 2000, expected, atol=0.03)


def test_logits_that_are_no_numbers_are_an_error():
    with pytest.raises(tw.RunError, match="a logit of nan"):
        Sampler(Settings(), None)(np.array([1, np.nan], np.float32))


@pytest.mark.parametrize("size", [3, 32, 1001, 128_512])
@pytest.mark.parametrize("count", [1, 8, 100])
def test_the_highest_scores_are_those_of_a_stable_sort(size, count):
    random = np.random.default_rng(size)
    scores = random.normal(size=size).round(1).astype(np.float32)
    scores[random.random(size) < 0.3] = -np.inf
    expected = [x for x in np.argsort(-scores, kind="stable")[:count] if scores[x] > -np.inf]
    assert highest(scores, count) == expected
    assert highest(np.full(size, -np.inf, np.float32), count) == []
    scores[-1] = np.nan
    assert highest(scores, count) == []
