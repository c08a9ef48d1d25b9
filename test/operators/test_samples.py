"""A seeded slice of PyTorch's operator samples. `survey.py` runs them all."""

import random

from samples import examine, names_for
from survey import PAGE, SURVEYED


def test_operator_samples(seed):
    rng, refused = random.Random(seed), PAGE.read_text().partition("## Right")[0]
    for dtype in ("f32", rng.choice(SURVEYED)):
        name = rng.choice(names_for(dtype))
        outcome = examine(name, dtype, count=3, seed=seed)
        allowed = ["right", "declined", *["refused"] * (f"`{name}`" in refused)]
        assert outcome.verdict in allowed, (name, dtype, outcome.detail)
