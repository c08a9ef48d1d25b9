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
from tilewright_runtime.gpus.cuda.engine import CudaEngine
from tilewright_runtime.gpus.engine import GpuEngine
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.manifest import Manifest
from tilewright_runtime.runners import NativeRunner, runner_for
from tilewright_runtime.signature import ENTRY, Signature, default_entry, require_entry
from tilewright_runtime.threads import usable_cpus, usable_threads
from tilewright_runtime.tracing.log import EventLog
from tilewright_runtime.tracing.recording import RECORDER

_running: "weakref.WeakSet[_Running]" = weakref.WeakSet()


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


class _Running:
    """What the entry points of one program share."""

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        check_threads(threads)
        self.artifact, self.threads, self.lock = artifact, threads, threading.Lock()
        self.changes = 0
        self.manifests = artifact.manifest.by_entry()
        self.runner = runner_for(artifact, _usable(threads))
        _running.add(self)


class Program:
    """A compiled function: torch tensors in, torch tensors out; numpy in, numpy out.

    Of several entry points, `program["name"]` is one. It shares the weights and the state.
    """

    __iter__ = None

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._enter(_Running(artifact, threads), None)

    def _enter(self, running: _Running, entry: str | None) -> None:
        """Without a name, the program is its only entry point, or else `main` if there is one."""
        self._running, self._runner, self._chosen = running, running.runner, entry
        self.entries: tuple[str, ...] = tuple(running.manifests)
        """The names of the entry points."""
        self._entry = entry or default_entry(self.entries)
        self._manifest = running.manifests[self._entry or self.entries[0]]
        self._views: dict[str, Program] = {}
        self.signature: Signature = self._manifest.signature
        self.attachments: Mapping[str, bytes] = running.artifact.attachments
        """Files that the program carries, such as a language model's tokenizer."""
        self._takes_plain_tensors = not self.signature.keywords and all(
            tree == trees.TENSOR for tree in self.signature.positional
        )
        self._has_effects = bool(self.signature.updates or self.signature.repeats)
        self._has_one_result = self.signature.result == trees.TENSOR
        self._effects = Effects(self.signature)
        self._direct: Callable[[tuple[Any, ...]], list[Any] | None] | None = None
        """The native call, where nothing needs doing around it."""

    def __repr__(self) -> str:
        if self._entry is None:
            return f"<Program {self._manifest.name} with the entries {', '.join(self.entries)}>"
        return f"<Program {self._manifest.title}{self.signature}>"

    def __getitem__(self, entry: str) -> "Program":
        if entry not in self._views:
            require_entry(entry, self.entries)
            vars(view := object.__new__(type(self))).update(vars(self))
            view._enter(self._running, entry)
            self._views[entry] = view
        return self._views[entry]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_direct = not kwargs and RECORDER.get() is None
        if is_direct and self._direct and (results := self._direct(args)) is not None:
            return results[0] if self._has_one_result else self._nested(results)
        self._require_entry()
        return self._nested(self._call_flat(self._flatten(args, kwargs)))

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like a call, but the results stay on the GPU, as `DeviceTensor`s."""
        self._gpu_engine()
        self._require_entry()
        return self._nested(self._call_flat(self._flatten(args, kwargs), keep=True))

    def to_device(self, tensor: Any) -> DeviceTensor:
        """Copies a numpy array or a torch tensor to the program's GPU, to be passed many times."""
        if (dtype := find_dtype(getattr(tensor, "dtype", None))) is None:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise ArgumentError(f"expected a tensor of one of {', '.join(DTYPES)}, got {kind}")
        return self._gpu_engine().upload(tensor, dtype)

    def call_flat(self, tensors: Sequence[Any]) -> list[Any]:
        """Calls with the tensors of `signature.inputs`, and returns those of `outputs`."""
        self._require_entry()
        return self._call_flat(tensors)

    @property
    def manifest(self) -> Manifest:
        """What the file says about the program, and about this entry point or else the first."""
        return self._manifest

    @property
    def target(self) -> str | None:
        """The CPU whose kernels it runs, or None if all of it is for a GPU."""
        return self.manifest.target.cpu if self.manifest.target else None

    def amounts(self, tensors: Sequence[Any]) -> Amounts:
        """Evaluates the manifest's formulas for a call with the tensors of `signature.inputs`."""
        amounts = Amounts.of_call(self.signature, tensors)
        if LANGUAGE in self.attachments and self.entries == (ENTRY,):
            named = zip(self.signature.inputs, tensors, strict=True)
            parts = [np.asarray(x) for spec, x in named if spec.name.endswith("positions")]
            amounts.set_positions(np.concatenate(parts).tolist())
        return amounts

    @property
    def threads(self) -> int | None:
        """The most that a call uses; None is all usable cores. Native code follows a change."""
        return self._running.threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        check_threads(threads)
        self._running.threads = threads
        if isinstance(self._runner, NativeRunner):
            self._runner.native.started().set_threads(_usable(threads))

    @property
    def changes(self) -> int:
        """How many calls and resets may have changed the state."""
        return self._running.changes

    def reset(self) -> None:
        """Gives the buffers that the model changes the values that they had at compile time."""
        with self._running.lock:
            self._running.changes += 1
            self._runner.reset()

    def seed(self, seed: int) -> None:
        """Starts the random numbers anew. They then depend on the seed and the calls alone.

        A program starts with the seed 0, and `reset` goes back to it.
        """
        if not isinstance(seed, int | np.integer) or not -(2**63) <= seed < 2**64:
            raise UsageError(f"the seed must be an integer of 64 bits, got {seed!r:.80}")
        if (position := self.signature.generator) is not None:
            state = np.array([int(seed) % 2**64, 0], np.uint64).view(np.int64)
            with self._running.lock:
                self._runner.write(position, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program's .vmfb file. An existing file is replaced whole or not at all."""
        self._running.artifact.save(path)

    def __getstate__(self) -> dict[str, Any]:
        """A copy carries the file's contents and the present state, so it needs no path."""
        with self._running.lock:
            state = self._runner.save()
        shared = {
            "artifact": self._running.artifact,
            "threads": self._running.threads,
            "state": state,
        }
        return shared | {"entry": self._chosen}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._enter(_Running(pickled["artifact"], pickled["threads"]), pickled.get("entry"))
        if pickled["state"]:
            self._runner.load(pickled["state"])

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        is_flat = self._takes_plain_tensors and not kwargs
        return args if is_flat else self.signature.flatten(args, kwargs)

    def _call_flat(self, tensors: Sequence[Any], keep: bool = False) -> list[Any]:
        if self._has_effects:
            return self._effects.call(partial(self._run, keep=keep), tensors, self._running.lock)
        return self._run(tensors, keep)

    def _run(self, tensors: Sequence[Any], keep: bool = False) -> list[Any]:
        runner, recorder, entry = self._runner, RECORDER.get(), self._manifest.entry
        self._running.changes += self._has_effects
        run = (
            partial(runner.run, keep=True)
            if keep and not isinstance(runner, NativeRunner)
            else runner.run
        )
        if recorder is not None:
            with EventLog(recorder, self.manifest, self.amounts(tensors)).call(keep) as log:
                return run(entry, tensors, log)
        results = run(entry, tensors)
        is_simple = tensors and self._takes_plain_tensors and not self._has_effects
        if self._direct is None and is_simple and isinstance(runner, NativeRunner):
            self._direct = runner.native.started().entries[entry].call
        return results

    def _require_entry(self) -> None:
        if self._entry is None:
            raise UsageError(
                f"the program has the entry points {', '.join(self.entries)}; "
                f"call one, as in program[{self.entries[0]!r}](...)"
            )

    def _gpu_engine(self) -> GpuEngine | CudaEngine:
        if isinstance(self._runner, NativeRunner) or self._runner.gpu is None:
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
    for each in _running:
        each.lock = threading.Lock()
        each.runner.after_fork()


os.register_at_fork(after_in_child=_restart_after_fork)
