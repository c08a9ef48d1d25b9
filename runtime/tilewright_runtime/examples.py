"""Seeded random inputs, for tools that call a program and are given no values."""

from collections.abc import Sequence

import numpy as np

from tilewright_runtime.dtypes import DType
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.format.sizes import evaluate, names_in
from tilewright_runtime.tensors import aligned_copy

EXAMPLE_SIZE = 24
"""The size of a dynamic dimension. All share it, since any two may have to be equal, and it has
many divisors, since a model may split one."""


def aligned(values: np.ndarray) -> np.ndarray:
    """Returns a copy that a program reads in place."""
    return aligned_copy(values, values.dtype.newbyteorder("="))


def random_array(dtype: DType, shape: Sequence[int], seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    if "f" in dtype.name:
        return generator.standard_normal(shape, np.float32).astype(dtype.numpy)
    return generator.integers(0, 2, shape).astype(dtype.numpy)


def shapes_for(signature: Signature) -> list[list[int]]:
    """Returns the shapes of the inputs, with each dynamic size small and within its range."""

    def size(formula: int | str | None) -> int:
        known = {}
        for name in names_in(str(formula)):
            low, high = signature.ranges.get(name, (0, None))
            known[name] = max(low, min(EXAMPLE_SIZE, high or EXAMPLE_SIZE))
        return EXAMPLE_SIZE if formula is None else evaluate(str(formula), known)

    return [list(map(size, spec.shape)) for spec in signature.inputs]


def for_signature(signature: Signature) -> list[np.ndarray]:
    """Returns seeded random inputs, for a source that fixes its own types."""
    inputs = enumerate(zip(signature.inputs, shapes_for(signature), strict=True))
    return [aligned(random_array(spec.dtype, shape, seed)) for seed, (spec, shape) in inputs]
