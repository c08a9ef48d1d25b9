"""Caches for queries about types and about unchanged IR, which are slow through the bindings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, TypeVar, cast

from tilewright.mlir import ir

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []
_answers: ContextVar[dict[Any, Any] | None] = ContextVar("answers", default=None)


def remembered(function: _Function) -> _Function:
    """Caches a function until `forget`. It must take an MLIR type, so contexts share no entry."""
    _caches.append(cache(function))
    return cast(_Function, _caches[-1])


def query(function: _Function) -> _Function:
    """Caches a function of one operation or value, but only inside `reading_only`.

    Callers must not mutate the result, since they share it.
    """

    @wraps(function)
    def answer(subject: Any) -> Any:
        if (answers := _answers.get()) is None:
            return function(subject)
        if (found := answers.get(key := (function, subject), answers)) is answers:
            found = answers[key] = function(subject)
        return found

    return cast(_Function, answer)


@contextmanager
def reading_only() -> Iterator[None]:
    """Turns on the `query` caches. Inside, no operation may be erased, nor any use changed."""
    token = _answers.set({} if _answers.get() is None else _answers.get())
    try:
        yield
    finally:
        _answers.reset(token)


def forget() -> None:
    """Clears the `remembered` caches, whose types keep their contexts and weights alive."""
    for each in _caches:
        each.cache_clear()


@remembered
def spelling(of: ir.Type) -> str:
    return str(of)
