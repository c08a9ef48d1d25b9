"""A value that a model may compute with, store and print, but that must not reach its graph."""

import dis
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


class Reading:
    """A wrapper for a value that would differ in the next call, and for what is computed from it.

    It calls `reveal` before it becomes a plain number, a condition or a tensor operand. `reveal`
    raises during the trace but not afterwards, so a reading that a log has kept acts as its value.
    """

    __array_ufunc__ = None

    def __init__(self, value: Any, reveal: Callable[[], None]) -> None:
        self._value, self._reveal = value, reveal

    def _derived(self, function: Callable[..., Any], *operands: Any, **options: Any) -> "Reading":
        if any(isinstance(each, torch.Tensor) for each in operands):
            self._reveal()
        values = (each._value if isinstance(each, Reading) else each for each in operands)
        return Reading(function(*values, **options), self._reveal)

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        reveal_all((args, kwargs))
        return NotImplemented

    def __getattr__(self, name: str) -> "Reading":
        if name.startswith("_"):
            raise AttributeError(name)
        return self._derived(getattr, self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Reading":
        return self._derived(operator.call, self, *args, **kwargs)

    def __round__(self, *digits: int) -> "Reading":
        return self._derived(round, self, *digits)

    def __format__(self, specification: str) -> str:
        return format(self._value, specification)

    def __str__(self) -> str:
        return str(self._value)

    def __repr__(self) -> str:
        return repr(self._value)


def reveal_all(values: Any) -> None:
    for each in tree_leaves(values):
        if isinstance(each, Reading):
            each._reveal()


def _computing(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def compute(self: Reading, *others: Any) -> Any:
        return self._derived(function, *((*others, self) if is_reflected else (self, *others)))

    return compute


def _revealing(function: Callable[..., Any]) -> Callable[..., Any]:
    def reveal(self: Reading, *others: Any, **options: Any) -> Any:
        if not (function in (float, int) and _is_formatting(sys._getframe(1))):
            self._reveal()
        return function(self._value, *others, **options)

    return reveal


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Reading, f"__{_name}__", _computing(getattr(operator, _name)))
    setattr(Reading, f"__r{_name}__", _computing(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem"):
    setattr(Reading, f"__{_name}__", _computing(getattr(operator, _name)))
for _function in (bool, int, float, complex, bytes, iter, len, hash, np.array):
    setattr(Reading, f"__{_function.__name__}__", _revealing(_function))
Reading.__index__ = _revealing(int)  # type: ignore[attr-defined]


def _is_formatting(frame: FrameType) -> bool:
    """Tells whether the frame converts a number for the `%` operator, as in `"%.3f" % seconds`."""
    steps = dis.get_instructions(frame.f_code)
    return any(each.offset == frame.f_lasti and each.argrepr == "%" for each in steps)
