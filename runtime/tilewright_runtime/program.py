"""A loaded program: the object that users call."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright_runtime import devices, trees
from tilewright_runtime.artifact import LANGUAGE, Artifact
from tilewright_runtime.costs import Amounts
from tilewright_runtime.cpu import check_runs_here
from tilewright_runtime.dtypes import DTYPES, find_dtype
from tilewright_runtime.effects import Effects
from tilewright_runtime.errors import ArgumentError, UsageError
from tilewright_runtime.gpus.engine import GpuEngine
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.manifest import Manifest
from tilewright_runtime.runners import IreeRunner, NativeRunner
from tilewright_runtime.signature import Signature
from tilewright_runtime.threads import usable_cpus, usable_threads
from tilewright_runtime.tracing.log import EventLog
from tilewright_runtime.tracing.recording import RECORDER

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
        threads: The most threads to use, with the caller. The default is all usable cores.
        check_weights: Whether to verify the weights' checksum. The default does up to 512 MB.
        target: Which of the file's CPUs to use the kernels of. The default is the best that runs.
    """
    artifact = Artifact(path, check_weights, target)
    program = Program(artifact, threads)
    if artifact.manifest.gpu is not None:
        program._gpu_engine()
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
        self._has_one_result = self.signature.result == trees.TENSOR
        self._effects = Effects(self.signature)
        self._runner: NativeRunner | IreeRunner
        self._runner = (NativeRunner if artifact.native else IreeRunner)(artifact, _usable(threads))
        self._direct: Callable[[tuple[Any, ...]], list[Any] | None] | None = None
        """The native call, where nothing needs doing around it."""
        _programs.add(self)

    def __repr__(self) -> str:
        return f"<Program {self._artifact.manifest.name}{self.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_direct = not kwargs and RECORDER.get() is None
        if is_direct and self._direct and (results := self._direct(args)) is not None:
            return results[0] if self._has_one_result else self._nested(results)
        plain = self._takes_plain_tensors and not kwargs
        return self._nested(self.call_flat(args if plain else self.signature.flatten(args, kwargs)))

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like a call, but the results stay on the GPU, as `DeviceTensor`s."""
        self._gpu_engine()
        tensors = self.signature.flatten(args, kwargs)
        return self._nested(self._effects.call(partial(self._run, keep=True), tensors))

    def to_device(self, tensor: Any) -> DeviceTensor:
        """Copies a numpy array or a torch tensor to the program's GPU, to be passed many times."""
        if (dtype := find_dtype(getattr(tensor, "dtype", None))) is None:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise ArgumentError(f"expected a tensor of one of {', '.join(DTYPES)}, got {kind}")
        return self._gpu_engine().upload(tensor, dtype)

    def call_flat(self, tensors: Sequence[Any]) -> list[Any]:
        """Calls with the tensors of `signature.inputs`, and returns those of `outputs`."""
        return self._effects.call(self._run, tensors) if self._has_effects else self._run(tensors)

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

    @property
    def threads(self) -> int | None:
        """The most that a call uses; None is all usable cores. Native code follows a change."""
        return self._threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        check_threads(threads)
        self._threads = threads
        if isinstance(self._runner, NativeRunner):
            self._runner.native.started().set_threads(_usable(threads))

    def reset(self) -> None:
        """Gives the buffers that the model changes the values that they had at compile time."""
        with self._effects.lock:
            self._runner.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program's .vmfb file. An existing file is replaced whole or not at all."""
        self._artifact.save(path)

    def __getstate__(self) -> dict[str, Any]:
        """A copy carries the file's contents and the present state, so it needs no path."""
        with self._effects.lock:
            state = self._runner.save()
        return {"artifact": self._artifact, "threads": self._threads, "state": state}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        Program.__init__(self, pickled["artifact"], pickled["threads"])
        if pickled["state"]:
            self._runner.load(pickled["state"])

    def _run(self, tensors: Sequence[Any], keep: bool = False) -> list[Any]:
        runner, recorder = self._runner, RECORDER.get()
        run = (
            partial(runner.run, keep=True)
            if keep and isinstance(runner, IreeRunner)
            else runner.run
        )
        if recorder is not None:
            with EventLog(recorder, self.manifest, self.amounts(tensors)).call(keep) as log:
                return run(tensors, log)
        results = run(tensors)
        is_simple = tensors and self._takes_plain_tensors and not self._has_effects
        if self._direct is None and is_simple and isinstance(runner, NativeRunner):
            self._direct = runner.native.started().call
        return results

    def _gpu_engine(self) -> GpuEngine:
        if not isinstance(self._runner, IreeRunner) or self._runner.gpu is None:
            raise UsageError("the program runs on the CPU, whose tensors need no moving")
        return self._runner.gpu.started()

    def _nested(self, results: list[Any]) -> Any:
        result = self.signature.result
        return results[0] if result == trees.TENSOR else trees.unflatten(result, iter(results))


def _usable(threads: int | None) -> int:
    """A number that is asked for may exceed a container's quota, but not the CPUs."""
    return usable_threads() if threads is None else min(threads, len(usable_cpus()))


def _restart_after_fork() -> None:
    devices.forget()
    for program in _programs:
        program._effects.lock = threading.Lock()
        program._runner.after_fork()


os.register_at_fork(after_in_child=_restart_after_fork)
