"""The ways in which a program runs: as native code, or through IREE's runtime."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from tilewright_runtime.backends.cuda.engine import CudaEngine
from tilewright_runtime.backends.cuda.memory import open_memory
from tilewright_runtime.backends.iree import devices
from tilewright_runtime.backends.iree.engine import Engine
from tilewright_runtime.backends.iree.gpu_engine import GpuEngine
from tilewright_runtime.backends.iree.memory import HOST
from tilewright_runtime.backends.iree.state import State
from tilewright_runtime.backends.limits import check_size
from tilewright_runtime.backends.native.engine import NativeEngine
from tilewright_runtime.errors import RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.gpus.finding import suitable
from tilewright_runtime.system.cpu import check_runs_here
from tilewright_runtime.system.locks import exclusive
from tilewright_runtime.tracing.log import EventLog
from tilewright_runtime.tracing.recording import RECORDER

# Bounds the memory of a server whose shapes never repeat.
_MAX_CHECKED = 1024
# The start of every message from host code, and the end of the library's when an allocation fails.
_FAILED_CALL, _NO_MEMORY = "the call failed: ", "bytes of memory are not available"
# The status that IREE gives to a `cf.assert` that fails.
_IREE_FAILED_CHECK = "FAILED_PRECONDITION"

_AnyEngine = TypeVar("_AnyEngine", Engine, GpuEngine, NativeEngine, CudaEngine)


class OnDemand(Generic[_AnyEngine]):
    """Starts an engine at its first use, since a fresh program may be for another machine."""

    def __init__(self, start: Callable[[EventLog | None], _AnyEngine]) -> None:
        self._start: Callable[[EventLog | None], _AnyEngine] = start
        self.engine: _AnyEngine | None = None
        self.lock = threading.RLock()

    def started(self, log: EventLog | None = None) -> _AnyEngine:
        if self.engine is None:
            with exclusive(self.lock):
                self.engine = self.engine or self._start(log)
        return self.engine


class Runner(ABC):
    """Checks and runs calls, one at a time, and keeps the program's state."""

    @abstractmethod
    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        """Returns the outputs, and then the new values of the arguments that the program changes.

        With `keep`, the results of a GPU stay there.
        """

    @abstractmethod
    def wrote_nothing(self, error: RunError) -> bool:
        """Whether the call that has just raised this error is sure to have left the state alone."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def write(self, position: int, values: np.ndarray) -> None:
        """To one part of the state."""

    @abstractmethod
    def save(self) -> list[np.ndarray] | None:
        """A copy of the state, or None before the first call."""

    @abstractmethod
    def load(self, saved: Sequence[np.ndarray]) -> None: ...

    @abstractmethod
    def after_fork(self) -> None: ...


class NativeRunner(Runner):
    def __init__(self, artifact: Artifact, threads: int) -> None:
        def start(log: EventLog | None) -> NativeEngine:
            _check_cpu(artifact)
            engine = NativeEngine(artifact, threads)
            if log:
                log.mapped_weights()
            return engine

        self.native, self._artifact = OnDemand(start), artifact

    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        engine = self.native.started(log)
        if log is None:
            return engine.entries[entry].run(arguments)
        return log.native_call(engine, arguments)

    def wrote_nothing(self, error: RunError) -> bool:
        if (engine := self.native.engine) is None:
            return True
        if engine.guards_calls:
            return not engine.is_half_written()
        is_check = str(error).startswith(_FAILED_CALL) and not str(error).endswith(_NO_MEMORY)
        return _came_before_writes(self._artifact, is_check)

    def reset(self) -> None:
        if self.native.engine:
            self.native.engine.reset()

    def write(self, position: int, values: np.ndarray) -> None:
        self.native.started().state()[position][...] = values

    def save(self) -> list[np.ndarray] | None:
        engine = self.native.engine
        return None if engine is None else [each.copy() for each in engine.state()]

    def load(self, saved: Sequence[np.ndarray]) -> None:
        for own, values in zip(self.native.started().state(), saved, strict=True):
            own[...] = values

    def after_fork(self) -> None:
        self.native.lock = threading.RLock()
        if self.native.engine:
            self.native.engine.after_fork()


class IreeRunner(Runner):
    """Runs a program without native code: for HIP, for Vulkan, split, or from an older release."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self._artifact, self._threads, self._check = artifact, threads, _Checker(artifact)
        self._start()

    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        self._check(entry, arguments)
        operands = [*arguments, *(state := self._state.views)]
        if log is None:
            values = self._invoke(entry, operands, None, keep)
        else:
            with exclusive(devices.tracing_lock):
                values = self._invoke(entry, operands, log, keep)
        count = len(values) - len(state)
        state[:] = values[count:]
        return values[:count]

    def wrote_nothing(self, error: RunError) -> bool:
        return _came_before_writes(self._artifact, _IREE_FAILED_CHECK in str(error.__cause__))

    def reset(self) -> None:
        self._state.reset()

    def write(self, position: int, values: np.ndarray) -> None:
        self._state.refill(position, values)

    def save(self) -> list[np.ndarray] | None:
        return self._state.save()

    def load(self, saved: Sequence[np.ndarray]) -> None:
        self._state.load(saved)

    def after_fork(self) -> None:
        """A child has none of its parent's threads, and would wait for them to free an engine."""
        devices.immortal((self.gpu, self._plain, self._traced))
        earlier = self._state
        self._start()
        self._state.take_over(earlier)

    def _start(self) -> None:
        artifact, threads = self._artifact, self._threads
        self.gpu = gpu = _on_gpu(artifact, threads) if artifact.manifest.gpu else None
        shared = partial(devices.threaded_device, threads) if threads > 1 else devices.inline_device
        self._plain = plain = _on_cpu(artifact, shared, threads > 1)
        self._traced = _on_cpu(artifact, partial(devices.traced_device, threads), True)
        memory_of = (lambda at: gpu.started().memory_of(at)) if gpu else lambda _: HOST
        self._state = State(
            artifact.manifest.signature, lambda: (gpu or plain).started().initial_state(), memory_of
        )

    def _invoke(
        self, entry: str, operands: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        if self.gpu:
            return self.gpu.started(log).run(entry, operands, log, keep)
        return (self._traced if log else self._plain).started(log).run(operands, log)


class CudaRunner(Runner):
    """Runs a program that is all on a CUDA device, and has host code for this machine."""

    def __init__(self, artifact: Artifact) -> None:
        def start(log: EventLog | None) -> CudaEngine:
            assert artifact.manifest.gpu is not None
            memory = open_memory(suitable(artifact.manifest.gpu))
            return CudaEngine(artifact, memory, log or _log_of_load(artifact))

        self.gpu, self._check, self._artifact = OnDemand(start), _Checker(artifact), artifact

    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        self._check(entry, arguments)
        return self.gpu.started(log).run(entry, arguments, log, keep)

    def wrote_nothing(self, error: RunError) -> bool:
        """Any error but a failed check is the driver's, which may come after the last write."""
        return str(error).startswith(_FAILED_CALL) and _came_before_writes(self._artifact, True)

    def reset(self) -> None:
        if self.gpu.engine:
            self.gpu.engine.reset()

    def write(self, position: int, values: np.ndarray) -> None:
        self.gpu.started().write_state(position, values)

    def save(self) -> list[np.ndarray] | None:
        return self.gpu.engine.read_state() if self.gpu.engine else None

    def load(self, saved: Sequence[np.ndarray]) -> None:
        for position, values in enumerate(saved):
            self.write(position, values)

    def after_fork(self) -> None:
        self.gpu.lock = threading.RLock()


def runner_for(artifact: Artifact, threads: int) -> NativeRunner | CudaRunner | IreeRunner:
    if artifact.native:
        return NativeRunner(artifact, threads)
    return CudaRunner(artifact) if artifact.cuda_host else IreeRunner(artifact, threads)


class _Checker:
    """Checks the arguments of a call, once for each combination of shapes and dtypes."""

    def __init__(self, artifact: Artifact) -> None:
        self._signatures = {k: x.signature for k, x in artifact.manifest.by_entry().items()}
        self._checked = set[Hashable]()

    def __call__(self, entry: str, arguments: Sequence[Any]) -> None:
        try:
            key = entry, tuple([(each.shape, each.dtype) for each in arguments])
        except (AttributeError, TypeError, RuntimeError):
            key = None
        if key is None or key not in self._checked:
            signature = self._signatures[entry]
            check_size(signature, arguments, signature.check(arguments))
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            self._checked.add(key)


def _came_before_writes(artifact: Artifact, is_check: bool) -> bool:
    """Tells from the manifest whether a failure during a call has left the state alone.

    State that is not written in place is replaced last. A failed check turns off the writes in
    place, except to the cache of a causal language model, where a check may follow the write.
    """
    entries = artifact.manifest.by_entry()
    is_cache = artifact.manifest.state_is_cache
    return (is_check and not is_cache) or not any(x.signature.in_place for x in entries.values())


def _check_cpu(artifact: Artifact) -> None:
    assert artifact.manifest.target is not None
    check_runs_here(artifact.manifest.target)


def _on_cpu(artifact: Artifact, device: Callable[[], Any], has_workers: bool) -> OnDemand[Engine]:
    def start(log: EventLog | None) -> Engine:
        _check_cpu(artifact)
        return Engine(artifact, device(), has_workers, log)

    return OnDemand(start)


def _on_gpu(artifact: Artifact, workers: int) -> OnDemand[GpuEngine]:
    return OnDemand(lambda log: GpuEngine(artifact, workers, log or _log_of_load(artifact)))


def _log_of_load(artifact: Artifact) -> EventLog | None:
    recorder = RECORDER.get()
    return EventLog(recorder, artifact.manifest) if recorder else None
