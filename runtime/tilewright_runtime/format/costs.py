"""The cost of a call, as the manifest's formulas over the arguments' sizes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from tilewright_runtime.format import sizes
from tilewright_runtime.format.signature import Signature, TensorSpec

UNKNOWN = "unknown"
"""The prefix, in a formula, of the name of a size that the arguments' shapes do not decide."""

KEYS_SEEN, KEYS_READ = "keys_seen", "keys_read"
"""The names of the number of keys that a mask shows to the average query, and to any query."""

_ALL_KEYS = 1 << 62


class Scope(StrEnum):
    WEIGHTS = "weights"
    STATE = "state"
    ARGUMENTS = "arguments"
    RESULTS = "results"
    TRANSIENT = "transient"
    """The most that a call holds at once and then frees."""
    TOTAL = "total"


@dataclass(frozen=True)
class Work:
    """The arithmetic and the memory traffic of one dispatch."""

    operations: str = UNKNOWN
    bytes: str = UNKNOWN
    """The bytes that the dispatch reads or writes, each counted once."""
    stored_bytes: str = UNKNOWN
    """The part of `bytes` that is weights or state, and so is not fresh in a cache."""
    products_per_lane: float = 1
    """An instruction's products in an f32 lane: 0.5 for f64, 2 for 16 bits, up to 4 for bytes."""
    is_masked: bool = False
    """True for attention whose kernel skips the keys that a mask hides."""


@dataclass(frozen=True)
class Intermediate:
    """A tensor in the transient memory. A dispatch is given by its position in the manifest."""

    bytes: str
    writer: int
    readers: list[int]


@dataclass(frozen=True)
class MemoryPlan:
    scopes: dict[str, dict[Scope, str]] = field(default_factory=dict)
    """A formula for the bytes of each scope on each device."""
    intermediates: list[Intermediate] = field(default_factory=list)
    launches: list[int] = field(default_factory=list)
    """The dispatches, in the order in which they start."""


def dimension_name(spec: TensorSpec, axis: int) -> str:
    """Makes up a name for a size that the signature leaves open and nameless."""
    return re.sub(r"\W|^(?=\d)", "_", f"{spec.name}_{axis}")


def bytes_of(spec: TensorSpec) -> list[int | str]:
    """Returns the factors whose product is a tensor's size in bytes."""
    shape = [dimension_name(spec, at) if x is None else x for at, x in enumerate(spec.shape)]
    return [spec.dtype.numpy.itemsize, *shape]


class Amounts:
    """Evaluates the manifest's formulas for the sizes of one call.

    A mask is taken to hide nothing, unless the positions of the queries are given. It is then
    causal: a query sees the keys up to its own position.
    """

    def __init__(self, known: Mapping[str, int] | None = None, queries: Sequence[int] = ()) -> None:
        self.known = dict(known or {})
        self._keys = {
            KEYS_SEEN: sum(queries) // len(queries) + 1 if queries else _ALL_KEYS,
            KEYS_READ: max(queries) + 1 if queries else _ALL_KEYS,
        }

    @staticmethod
    def of_call(
        signature: Signature, tensors: Sequence[Any], query_positions: Sequence[str] = ()
    ) -> "Amounts":
        """Reads the sizes off a call's tensors, or raises ArgumentError if they do not fit.

        The tensors need only a shape and a dtype, except for the inputs in `query_positions`.
        """
        known, queries = signature.check(tensors), []
        for spec, tensor in zip(signature.inputs, tensors, strict=True):
            nameless = [at for at, size in enumerate(spec.shape) if size is None]
            known |= {dimension_name(spec, at): tensor.shape[at] for at in nameless}
            if spec.name in query_positions:
                queries += np.asarray(tensor).ravel().tolist()
        return Amounts(known, queries)

    def __call__(self, formula: str) -> int | None:
        """Returns the formula's value, or None if it needs a size that is not known."""
        value = sizes.evaluate(formula, self.known | self._keys)
        return None if value is None else int(value)
