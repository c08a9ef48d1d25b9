"""A loaded program: the object that users call."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright_runtime import devices, trees
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.cpu import check_runs_here
from tilewright_runtime.effects import Effects
from tilewright_runtime.engine import Engine
from tilewright_runtime.errors import UsageError
from tilewright_runtime.limits import check_size
from tilewright_runtime.routing import Route
from tilewright_runtime.signature import Signature
from tilewright_runtime.state import State

# Bounds the memory of a server whose shapes never repeat.
_MAX_ROUTES = 1024

_programs: "weakref.WeakSet[Program]" = weakref.WeakSet()


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, check_weights: bool | None = None
) -> "Program":
    """Maps a compiled program.

    Args:
        path: A .vmfb file.
        threads: The most workers to use. The default is all usable cores.
        check_weights: Whether to verify the weights' checksum. The default does up to 512 MB.
    """
    artifact = Artifact(path, check_weights)
    check_runs_here(artifact.manifest.target)
    return Program(artifact, threads)


class Program:
    """A compiled function: torch tensors in, torch tensors out; numpy in, numpy out."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise UsageError(f"threads must be a positive integer or None, got {threads!r}")
        self._artifact, self._threads = artifact, threads
        self.signature: Signature = artifact.manifest.signature
        self.attachments: Mapping[str, bytes] = artifact.attachments
        """Files that the program carries, such as a language model's tokenizer."""
        self._takes_plain_tensors = not self.signature.keywords and all(
            tree == trees.TENSOR for tree in self.signature.positional
        )
        self._has_effects = bool(self.signature.updates or self.signature.repeats)
        self._start(state=None)
        _programs.add(self)

    def __repr__(self) -> str:
        return f"<Program {self._artifact.manifest.name}{self.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plain = self._takes_plain_tensors and not kwargs
        results = self.call_flat(args if plain else self.signature.flatten(args, kwargs))
        result = self.signature.result
        return results[0] if result == trees.TENSOR else trees.unflatten(result, iter(results))

    def call_flat(self, tensors: Sequence[Any]) -> list[Any]:
        """Calls with the tensors of `signature.inputs`, and returns those of `outputs`."""
        try:
            route = self._routes.get(tuple([(tensor.shape, tensor.dtype) for tensor in tensors]))
        except (AttributeError, TypeError, RuntimeError):
            route = None
        run = (route or self._new_route(tensors)).run
        return self._effects.call(run, tensors) if self._has_effects else run(tensors)

    def reset(self) -> None:
        """Gives the buffers that the model changes the values that they had at compile time."""
        with self._effects.lock:
            self._effects.state.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program's .vmfb file. An existing file is replaced whole or not at all."""
        self._artifact.save(path)

    def __getstate__(self) -> dict[str, Any]:
        """A copy carries the file's contents and the present state, so it needs no path."""
        with self._effects.lock:
            state = self._effects.state.save()
        return {"artifact": self._artifact, "threads": self._threads, "state": state}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        Program.__init__(self, pickled["artifact"], pickled["threads"])
        self._effects.state.load(pickled["state"])

    def _start(self, state: State | None) -> None:
        cpus = len(devices.usable_cpus())
        workers = min(self._threads or cpus, cpus)
        self._inline = self._threaded = _OnDemand(self._artifact, devices.inline_device)
        if workers > 1:
            self._threaded = _OnDemand(self._artifact, lambda: devices.threaded_device(workers))
        self._routes: dict[Hashable, Route] = {}
        self._effects = Effects(self.signature, State(self.signature, self._inline.initial_state))
        if state is not None:
            self._effects.state.take_over(state)

    def _new_route(self, tensors: Sequence[Any]) -> Route:
        """Only shapes and dtypes that pass the checks get a route, so each is checked once."""
        check_size(self.signature, tensors, self.signature.check(tensors))
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        touched = len(self._artifact.contents) + sum(
            math.prod(tensor.shape) * spec.dtype.numpy.itemsize
            for spec, tensor in zip(self.signature.inputs, tensors, strict=True)
        )
        route = Route(self._inline.run, self._threaded.run, touched)
        self._routes[tuple((tensor.shape, tensor.dtype) for tensor in tensors)] = route
        return route


class _OnDemand:
    """Starts an engine at its first use: most programs only ever need one of their two."""

    def __init__(self, artifact: Artifact, device: Callable[[], Any]) -> None:
        self._artifact, self._device = artifact, device
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        return (self._engine or self._started()).run(tensors)

    def initial_state(self) -> list[np.ndarray]:
        return self._started().initial_state()

    def _started(self) -> Engine:
        with self._lock:
            if self._engine is None:
                check_runs_here(self._artifact.manifest.target)
                self._engine = Engine(self._artifact, self._device())
            return self._engine


def _restart_after_fork() -> None:
    """A child has none of its parent's threads, and would wait for them even to free an engine."""
    devices.forget()
    for program in _programs:
        devices.immortal((program._inline, program._threaded))
        program._start(program._effects.state)


os.register_at_fork(after_in_child=_restart_after_fork)
