"""A loaded program: the object that users call."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from tilewright_runtime import devices, trees
from tilewright_runtime.artifact import LANGUAGE, Artifact
from tilewright_runtime.costs import Amounts
from tilewright_runtime.cpu import check_runs_here
from tilewright_runtime.dtypes import DTYPES, find_dtype
from tilewright_runtime.effects import Effects
from tilewright_runtime.engine import Engine
from tilewright_runtime.errors import ArgumentError, UsageError
from tilewright_runtime.gpus.engine import GpuEngine
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.limits import check_size
from tilewright_runtime.manifest import Manifest
from tilewright_runtime.memory import HOST
from tilewright_runtime.routing import Route, Runner
from tilewright_runtime.signature import Signature
from tilewright_runtime.state import State
from tilewright_runtime.tracing.log import EventLog, Recorder
from tilewright_runtime.tracing.recording import RECORDER

# Bounds the memory of a server whose shapes never repeat.
_MAX_ROUTES = 1024

_AnyEngine = TypeVar("_AnyEngine", Engine, GpuEngine)

_programs: "weakref.WeakSet[Program]" = weakref.WeakSet()


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    check_weights: bool | None = None,
    target: str | None = None,
) -> "Program":
    """Maps a compiled program. If it is for a GPU, its weights go there now.

    Args:
        path: A .vmfb file.
        threads: The most workers to use. The default is all usable cores.
        check_weights: Whether to verify the weights' checksum. The default does up to 512 MB.
        target: Which of the file's CPUs to use the kernels of. The default is the best that runs.
    """
    artifact = Artifact(path, check_weights, target)
    program = Program(artifact, threads)
    if program._gpu is not None:
        program._gpu.started()
    elif artifact.manifest.target is not None:
        check_runs_here(artifact.manifest.target)
    return program


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise UsageError(f"threads must be a positive integer or None, got {threads!r}")


class Program:
    """A compiled function: torch tensors in, torch tensors out; numpy in, numpy out."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        check_threads(threads)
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
        return self._nested(self.call_flat(args if plain else self.signature.flatten(args, kwargs)))

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like a call, but the results stay on the GPU, as `DeviceTensor`s."""
        run: Runner = partial(self._gpu_engine().run, keep=True)
        tensors = self.signature.flatten(args, kwargs)
        route = self._known_route(tensors) or self._new_route(tensors)
        if recorder := RECORDER.get():
            run = partial(self._run_traced, recorder, route, keep=True)
        return self._nested(self._effects.call(run, tensors))

    def to_device(self, tensor: Any) -> DeviceTensor:
        """Copies a numpy array or a torch tensor to the program's GPU, to be passed many times."""
        if (dtype := find_dtype(getattr(tensor, "dtype", None))) is None:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise ArgumentError(f"expected a tensor of one of {', '.join(DTYPES)}, got {kind}")
        return self._gpu_engine().upload(tensor, dtype)

    def call_flat(self, tensors: Sequence[Any]) -> list[Any]:
        """Calls with the tensors of `signature.inputs`, and returns those of `outputs`."""
        route, recorder = self._known_route(tensors) or self._new_route(tensors), RECORDER.get()
        run = route.run if recorder is None else partial(self._run_traced, recorder, route)
        return self._effects.call(run, tensors) if self._has_effects else run(tensors)

    @property
    def manifest(self) -> Manifest:
        """What the file says about the program."""
        return self._artifact.manifest

    @property
    def target(self) -> str | None:
        """The CPU whose kernels it runs, or None if all of it is for a GPU."""
        return self.manifest.target.cpu if self.manifest.target else None

    def amounts(self, tensors: Sequence[Any]) -> Amounts:
        """Evaluates the manifest's formulas for a call with the tensors of `signature.inputs`."""
        amounts = Amounts.of_call(self.signature, tensors)
        if LANGUAGE in self.attachments:
            amounts.set_positions(np.asarray(tensors[1]).tolist())
        return amounts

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
        self._workers = workers = min(self._threads or cpus, cpus)
        artifact = self._artifact
        gpu = _on_gpu(artifact, workers) if artifact.manifest.gpu else None
        self._gpu = gpu
        self._inline = self._threaded = gpu or _on_cpu(artifact, devices.inline_device, 0)
        if workers > 1 and not gpu:
            self._threaded = _on_cpu(artifact, partial(devices.threaded_device, workers), workers)
        self._traced = {
            count: _on_cpu(artifact, partial(devices.traced_device, count), count)
            for count in (0, workers)
        }
        self._routes: dict[Hashable, Route] = {}
        memory_of = (lambda at: gpu.started().memory_of(at)) if gpu else lambda _: HOST
        own = State(self.signature, self._inline.initial_state, memory_of)
        self._effects = Effects(self.signature, own)
        if state is not None:
            own.take_over(state)

    def _run_traced(
        self, recorder: Recorder, route: Route, operands: Sequence[Any], keep: bool = False
    ) -> list[Any]:
        amounts = self.amounts(operands[: len(self.signature.inputs)])
        with devices.tracing_lock, EventLog(recorder, self.manifest, amounts).call(keep) as log:
            if self._gpu is not None:
                return self._gpu.started(log).run(operands, log, keep)
            is_inline = recorder.keeps_routes and route.is_inline
            return self._traced[0 if is_inline else self._workers].started(log).run(operands, log)

    def _gpu_engine(self) -> GpuEngine:
        if self._gpu is None:
            raise UsageError("the program runs on the CPU, whose tensors need no moving")
        return self._gpu.started()

    def _nested(self, results: list[Any]) -> Any:
        result = self.signature.result
        return results[0] if result == trees.TENSOR else trees.unflatten(result, iter(results))

    def _known_route(self, tensors: Sequence[Any]) -> Route | None:
        try:
            return self._routes.get(tuple([(tensor.shape, tensor.dtype) for tensor in tensors]))
        except (AttributeError, TypeError, RuntimeError):
            return None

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


class _OnDemand(Generic[_AnyEngine]):
    """Starts an engine at its first use.

    Most programs only ever need one of their two, and a fresh one may be for another machine.
    """

    def __init__(self, start: Callable[[EventLog | None], _AnyEngine]) -> None:
        self._start: Callable[[EventLog | None], _AnyEngine] = start
        self._engine: _AnyEngine | None = None
        self._lock = threading.Lock()

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        return (self._engine or self.started()).run(tensors)

    def initial_state(self) -> list[np.ndarray]:
        return self.started().initial_state()

    def started(self, log: EventLog | None = None) -> _AnyEngine:
        with self._lock:
            if self._engine is None:
                self._engine = self._start(log)
            return self._engine


def _on_cpu(artifact: Artifact, device: Callable[[], Any], workers: int) -> _OnDemand[Engine]:
    def start(log: EventLog | None) -> Engine:
        assert artifact.manifest.target is not None
        check_runs_here(artifact.manifest.target)
        return Engine(artifact, device(), workers > 0, log)

    return _OnDemand(start)


def _on_gpu(artifact: Artifact, workers: int) -> _OnDemand[GpuEngine]:
    def start(log: EventLog | None) -> GpuEngine:
        if log is None and (recorder := RECORDER.get()):
            log = EventLog(recorder, artifact.manifest)
        return GpuEngine(artifact, workers, log)

    return _OnDemand(start)


def _restart_after_fork() -> None:
    """A child has none of its parent's threads, and would wait for them even to free an engine."""
    devices.forget()
    for program in _programs:
        devices.immortal((program._inline, program._threaded, program._traced))
        program._start(program._effects.state)


os.register_at_fork(after_in_child=_restart_after_fork)
