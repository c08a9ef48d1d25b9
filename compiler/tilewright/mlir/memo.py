"""Remembers what is slow to find out through the bindings, about a type or about unchanged IR."""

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
    """For a function with a type among its arguments, which ties each answer to a context."""
    _caches.append(cache(function))
    return cast(_Function, _caches[-1])


def query(function: _Function) -> _Function:
    """Marks a function of one operation or value, whose answers are kept inside `reading_only`.

    Its callers must not change what it returns.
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
    """Promises that no operation is erased, or gains or loses an operand or a user, meanwhile."""
    token = _answers.set({} if _answers.get() is None else _answers.get())
    try:
        yield
    finally:
        _answers.reset(token)


def forget() -> None:
    """A type keeps its context alive, and the context its weights."""
    for each in _caches:
        each.cache_clear()


@remembered
def spelling(of: ir.Type) -> str:
    return str(of)
