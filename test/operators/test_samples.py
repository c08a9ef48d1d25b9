"""A seeded slice of PyTorch's operator samples. `survey.py` runs them all."""

import random

import pytest
from samples import examine, names_for
from survey import PAGE, SURVEYED


@pytest.mark.slow
def test_operator_samples(seed):
    rng, refused = random.Random(seed), PAGE.read_text().partition("## Right")[0]
    for dtype in ("f32", rng.choice(SURVEYED)):
        # An operator is passed over only if PyTorch cannot export or run any of its samples.
        outcomes = (
            (x, examine(x, dtype, count=3, seed=seed)) for x in rng.sample(names_for(dtype), 9)
        )
        name, outcome = next(each for each in outcomes if each[1].verdict != "declined")
        allowed = ["right", *["refused"] * (f"`{name}`" in refused)]
        assert outcome.verdict in allowed, (name, dtype, outcome.detail)
