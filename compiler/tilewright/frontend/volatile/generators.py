"""Reads, compares and restores the state of Python's and NumPy's random generators."""

import random
from typing import Any

import numpy as np

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def is_same_state(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(is_same_state(one[key], other[key]) for key in one)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other
