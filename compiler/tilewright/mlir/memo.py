"""Remembers what is slow to find out about a type, since the bindings must print or parse it."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from tilewright.mlir import ir

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []


def remembered(function: _Function) -> _Function:
    """For a function with a type among its arguments, which ties each answer to a context."""
    _caches.append(cache(function))
    return cast(_Function, _caches[-1])


def forget() -> None:
    """A type keeps its context alive, and the context its weights."""
    for each in _caches:
        each.cache_clear()


@remembered
def spelling(of: ir.Type) -> str:
    return str(of)
