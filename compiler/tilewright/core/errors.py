"""The errors and warnings that only the compiler has."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright_runtime import CompileError


class UnsupportedModelError(CompileError):
    """The model cannot be traced, or has an operator or a type that cannot be compiled."""

    nodes: Sequence[Mapping[str, Any]] = ()
    """The `custom` meta of the traced nodes that are to blame, if those are known."""


class PrecisionWarning(UserWarning):
    """The type that `precision` asks for is no faster on the target, or no layer takes it."""


class FallbackWarning(UserWarning):
    """A part of a model runs eagerly under `torch.compile`."""
