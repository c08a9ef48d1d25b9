"""Refuses a model whose answer depends on a clock, on Python's random numbers or on an iterator.

The trace runs once, so the program would repeat what it read then. While we trace, a function such
as `time.time` returns a `Reading`, which a model may compute with, store and print, but not turn
into a tensor, a size or a condition. Generators are caught by the change in their state.
"""

import contextlib
import datetime
import functools
import io
import itertools
import os
import random
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from tilewright.frontend.frames import is_framework, is_users
from tilewright.frontend.snapshots import Snapshot, is_closed
from tilewright.frontend.volatile.generators import GENERATORS, is_same_state, set_state, state_of
from tilewright.frontend.volatile.readings import Reading
from tilewright_runtime import CompileError

_COUNTERS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_CLOCKS = {time: [*_COUNTERS, *(f"{name}_ns" for name in _COUNTERS)], os: ["times"]}
# These read the clock only if they get no more than this many arguments.
_CALENDARS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
# These functions return a `Reading`, because layer dropout draws a scalar even in eval mode and
# then ignores it. Any other draw from a generator is refused, whether or not its value is used.
_DRAWS = {
    os: ["urandom", "getrandom"],
    uuid: ["uuid1", "uuid4"],
    random: ["random", "uniform"],
    np.random: ["random", "uniform"],
    torch: ["initial_seed"],
}
_SEEDING = {torch: ["manual_seed", "seed", "set_rng_state"]}
# These modules call the functions above on behalf of their own callers.
_RELAYS = ("random", "secrets", "contextlib", "torch.random")
# The seed during the trace. No model is likely to choose it, so any seeding shows as a change.
_UNUSED_SEED = 0x9E3779B97F4A7C15

_PASS_IT = "compute it outside the model and pass it as a tensor"
_DRAW_IN_TORCH = "draw with PyTorch's functions, such as `torch.rand`, or pass the value in"
_SEED_IT = "a program has its own generator, so leave that out and call `program.seed(n)`"


@contextlib.contextmanager
def refusing_volatile_values(model: Snapshot) -> Iterator[None]:
    """Refuses volatile values during one trace, and then restores generators and iterators."""
    watch = _Watch(model)
    try:
        with contextlib.ExitStack() as undo:
            watch.install(undo)
            yield
            watch.check_generators()
    except Exception:
        if watch.refusal is None:
            raise
    finally:
        watch.thread = None
    # The model or a library may have caught the error, or wrapped it in one of its own.
    if watch.refusal is not None:
        raise watch.refusal


class _Watch:
    def __init__(self, model: Snapshot) -> None:
        self.thread: int | None = threading.get_ident()
        """The thread that traces, or None once the trace is over."""
        self.refusal: CompileError | None = None
        self._model = model
        code = (x for x in model.values.values() if callable(x))
        self._packages = {_package(getattr(x, "__module__", None)) for x in (model.root, *code)}
        self._generators: list[tuple[str, Any, Any]] = []

    def install(self, undo: contextlib.ExitStack) -> None:
        """Replaces the functions under every name by which the model can reach them."""
        replacements = dict[int, Any]()
        for each in self._replacements():
            replacements.setdefault(id(each.__wrapped__), each)
        replacements |= {id(x): self._dated(x) for x in (datetime.date, datetime.datetime)}
        generators = {"random": random._inst, "numpy.random": np.random.mtrand._rand}
        for path, value in self._model.values.items():
            if _is_iterator(value) or id(value) in replacements:
                new = replacements.get(id(value)) or _Iterator(self, path)
                undo.callback(self._model.putter(path), value)
                self._model.putter(path)(new)
            elif isinstance(value, GENERATORS):
                generators[path] = value
        for module in self._modules():
            for name, value in list(vars(module).items()):
                if id(value) in replacements:
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, replacements[id(value)])
                elif issubclass(type(value), GENERATORS):
                    generators[f"{module.__name__}.{name}"] = value
        for name, generator in generators.items():
            if not isinstance(generator, random.SystemRandom):
                self._generators.append((name, generator, state := state_of(generator)))
                undo.callback(set_state, generator, state)
        undo.callback(setattr, random.Random, "seed", random.Random.seed)
        random.Random.seed = self._seeding_from_system(random.Random.seed)  # type: ignore[method-assign]
        undo.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        torch.default_generator.manual_seed(_UNUSED_SEED)

    def check_generators(self) -> None:
        for name, generator, state in self._generators:
            if not is_same_state(state_of(generator), state):
                self.refuse(f"the model draws from '{name}' or seeds it", _DRAW_IN_TORCH)
        if torch.default_generator.initial_seed() != _UNUSED_SEED:
            self.refuse("the model seeds PyTorch's generator", _SEED_IT)

    def refuse(self, cause: str, advice: str, where: str = "") -> NoReturn:
        problem = f"{where}{cause}, which a program cannot repeat in each call; {advice}"
        self.refusal = self.refusal or CompileError(problem)
        raise self.refusal

    def caller(self, is_clock: bool = False) -> str | None:
        """Returns the `file:line: ` that called a replaced function, or None if not the model.

        Other packages, such as a progress bar, are left to read the clock for their own purposes.
        """
        stack = traceback.walk_stack(sys._getframe())
        frames = (x for x, _ in stack if x.f_code.co_filename != __file__)
        frame = next((x for x in frames if x.f_globals.get("__name__") not in _RELAYS), None)
        if frame is None or self.thread != threading.get_ident():
            return None
        file, package = frame.f_code.co_filename, _package(frame.f_globals.get("__name__"))
        if is_framework(file) or package in sys.stdlib_module_names:
            return None
        if is_clock and package not in {*self._packages, "__main__"} and not is_users(file):
            return None
        callers = itertools.takewhile(lambda x: not is_framework(x.f_code.co_filename), frames)
        is_importing = any("importlib._bootstrap" in x.f_code.co_filename for x in callers)
        return None if is_importing else f"{file}:{frame.f_lineno}: "

    def _replacements(self) -> Iterator["_Replaced"]:
        for table, call in ((_CLOCKS, self._clock), (_DRAWS, self._draw), (_SEEDING, self._seed)):
            for module, names in table.items():
                for name in (x for x in names if hasattr(module, x)):
                    yield _Replaced(getattr(module, name), f"{module.__name__}.{name}", call)
        for name in _CALENDARS:
            yield _Replaced(getattr(time, name), f"time.{name}", self._clock)

    def _modules(self) -> Iterator[ModuleType]:
        """Yields the modules that define the functions, or may have imported one by name."""
        yield from {*_CLOCKS, *_DRAWS, *_SEEDING, datetime, torch.random}
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and not is_closed(name):
                file = vars(module).get("__file__") or ""
                if name == "__main__" or _package(name) in self._packages or is_users(file):
                    yield module
        if timeit := sys.modules.get("timeit"):
            yield timeit

    def _clock(self, name: str, read: Callable[[], Any], given: int) -> Any:
        is_now = given <= _CALENDARS.get(name.removeprefix("time."), given)
        where = self.caller(is_clock=True) if is_now else None
        return self._reading(read(), name, _PASS_IT, where) if where else read()

    def _draw(self, name: str, read: Callable[[], Any], _given: int) -> Any:
        if (where := self.caller()) is None:
            return read()
        states = [(each, state_of(each)) for _, each, _ in self._generators]
        value = read()
        for generator, state in states:
            set_state(generator, state)
        return self._reading(value, name, _DRAW_IN_TORCH, where)

    def _reading(self, value: Any, name: str, advice: str, where: str) -> Reading:
        def reveal() -> None:
            if self.thread is not None:
                self.refuse(f"the model uses a value from `{name}`", advice, where)

        return Reading(value, reveal)

    def _seed(self, name: str, call: Callable[[], Any], _given: int) -> Any:
        if where := self.caller():
            self.refuse(f"the model calls `{name}`", _SEED_IT, where)
        return call()

    def _seeding_from_system(self, original: Callable[..., None]) -> Callable[..., None]:
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None and (where := self.caller()):
                self.refuse("the model seeds `random` from the system", _DRAW_IN_TORCH, where)
            original(generator, a, version)

        return seed

    def _dated(self, kind: type) -> type:
        """Makes a class that acts as `date` or `datetime`, whose own methods cannot be replaced."""

        class Alike(type):
            __instancecheck__ = staticmethod(lambda value: isinstance(value, kind))
            __subclasscheck__ = staticmethod(lambda other: issubclass(other, kind))

        members: dict[str, Any] = {
            name: _Replaced(getattr(kind, name), f"{kind.__name__}.{name}", self._clock)
            for name in ("now", "utcnow", "today")
            if hasattr(kind, name)
        }
        members["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)
        return Alike(kind.__name__, (kind,), members | {"__module__": kind.__module__})


class _Replaced:
    """A wrapper that calls a function through the watch. Like a built-in, it binds no `self`."""

    def __init__(self, function: Callable[..., Any], name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.__wrapped__, self._name, self._call = function, name, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = sum(each is not None for each in args)
        return self._call(self._name, lambda: self.__wrapped__(*args, **kwargs), given)


class _Iterator:
    """Replaces an iterator of the model, which could not be rewound, and refuses to advance."""

    def __init__(self, watch: _Watch, path: str) -> None:
        self._watch, self._path = watch, path

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self, *_sent: Any) -> NoReturn:
        cause = f"the model advances the iterator '{self._path}'"
        self._watch.refuse(cause, _PASS_IT, self._watch.caller() or "")

    send = __next__


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_iterator(value: object) -> bool:
    """Tells whether this is a built-in iterator, whose position a snapshot cannot see."""
    kind = type(value)
    is_file = issubclass(kind, io.IOBase) or hasattr(kind, "write")
    return hasattr(kind, "__next__") and is_closed(kind.__module__) and not is_file
