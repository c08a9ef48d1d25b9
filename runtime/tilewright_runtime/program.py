"""A loaded program: the object that users call."""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright_runtime import devices, trees
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.cpu import check_runs_here
from tilewright_runtime.engine import Engine
from tilewright_runtime.errors import UsageError
from tilewright_runtime.routing import Route, Runner
from tilewright_runtime.signature import Signature

# Bounds the memory of a server whose shapes never repeat.
_MAX_ROUTES = 1024


def load(path: str | os.PathLike[str], threads: int | None = None) -> "Program":
    """Maps a compiled program. `threads` caps its workers; the default is all usable cores."""
    artifact = Artifact(path)
    check_runs_here(artifact.manifest.target)
    return Program(artifact, threads)


class Program:
    """A compiled function: torch tensors in, torch tensors out; numpy in, numpy out."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise UsageError(f"threads must be a positive integer or None, got {threads!r}")
        self._artifact = artifact
        self.signature: Signature = artifact.manifest.signature
        cpus = len(devices.usable_cpus())
        workers = min(threads or cpus, cpus)
        self._inline = self._threaded = _on_demand(artifact, devices.inline_device)
        if workers > 1:
            self._threaded = _on_demand(artifact, lambda: devices.threaded_device(workers))
        self._routes: dict[Hashable, Route] = {}
        self._takes_plain_tensors = not self.signature.keywords and all(
            tree == trees.TENSOR for tree in self.signature.positional
        )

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
        except (AttributeError, TypeError):
            route = None
        return (route or self._new_route(tensors)).run(tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program's .vmfb file. An existing file is replaced whole or not at all."""
        self._artifact.save(path)

    def _new_route(self, tensors: Sequence[Any]) -> Route:
        """Only shapes and dtypes that pass the check get a route, so each is checked once."""
        self.signature.check(tensors)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        touched = len(self._artifact.contents) + sum(
            math.prod(tensor.shape) * spec.dtype.numpy.itemsize
            for spec, tensor in zip(self.signature.inputs, tensors, strict=True)
        )
        route = Route(self._inline, self._threaded, touched)
        self._routes[tuple((tensor.shape, tensor.dtype) for tensor in tensors)] = route
        return route


def _on_demand(artifact: Artifact, device: Callable[[], Any]) -> Runner:
    """Starts the engine at its first call: most programs only ever need one of the two."""
    engine: Engine | None = None

    def run(tensors: Sequence[Any]) -> list[Any]:
        nonlocal engine
        if engine is None:
            check_runs_here(artifact.manifest.target)
            engine = Engine(artifact, device())
        return engine.run(tensors)

    return run
