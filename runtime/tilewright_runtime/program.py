"""A loaded program: the object that users call."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright_runtime.backends.runner import DirectCall, Runner
from tilewright_runtime.calls import effects, gradients
from tilewright_runtime.calls.dynamo import hide_frames, untraced
from tilewright_runtime.calls.running import Running
from tilewright_runtime.dtypes import DTYPES, find_dtype
from tilewright_runtime.errors import ArgumentError, UsageError
from tilewright_runtime.format import trees
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.signature import Signature, default_entry, require_entry
from tilewright_runtime.format.variants import check_runs_here
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.tracing.log import EventLog
from tilewright_runtime.tracing.recording import RECORDER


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
        check_weights: False skips the check of the weights against their checksum.
        target: Which of the file's CPUs to use the kernels of. The default is the best that runs.
    """
    artifact = Artifact(path, check_weights, target)
    program = Program(artifact, threads)
    if artifact.manifest.gpu is not None:
        program._running.started()
    elif artifact.manifest.target is not None:
        check_runs_here(artifact.manifest.target)
    return program


class Program:
    """A compiled function: torch tensors in, torch tensors out; numpy in, numpy out.

    Of several entry points, `program["name"]` is one. It shares the weights and the state.
    """

    __iter__ = None

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._enter(Running(artifact, threads), None)

    def _enter(self, running: Running, entry: str | None) -> None:
        """Points this handle at an entry point. The default is the only one, or else `main`."""
        hide_frames()
        self._running, self._chosen = running, entry
        self.entries: tuple[str, ...] = tuple(running.manifests)
        """The names of the entry points."""
        self._entry = entry or default_entry(self.entries)
        self.manifest: Manifest = running.manifests[self._entry or self.entries[0]]
        """The file's description of the program and of this entry point, or else of the first."""
        self._views: dict[str, Program] = {}
        self.signature: Signature = self.manifest.signature
        self.attachments: Mapping[str, bytes] = running.artifact.attachments
        """Files that the program carries, such as a language model's tokenizer."""
        self._takes_plain_tensors = not self.signature.keywords and all(
            tree == trees.TENSOR for tree in self.signature.positional
        )
        self._has_effects = bool(self.signature.updates or self.signature.repeats)
        self._has_one_result = self.signature.result == trees.TENSOR
        self._may_be_direct = bool(self.signature.inputs)
        self._direct_flat: DirectCall | None = None
        """The built-in function that runs a call, known after the first, if no Python is needed."""
        self._direct: DirectCall | None = None
        """The same function as `_direct_flat`, if the arguments need no flattening either."""

    def __repr__(self) -> str:
        if self._entry is None:
            return f"<Program {self.manifest.name} with the entries {', '.join(self.entries)}>"
        return f"<Program {self.manifest.title}{self.signature}>"

    def __getitem__(self, entry: str) -> "Program":
        if entry not in self._views:
            require_entry(entry, self.entries)
            vars(view := object.__new__(type(self))).update(vars(self))
            view._enter(self._running, entry)
            self._views[entry] = view
        return self._views[entry]

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        direct = None if kwargs else self._direct
        if direct is not None and RECORDER.get() is None and (results := direct(args)) is not None:
            return results[0] if self._has_one_result else self._nested(results)
        self._require_entry()
        return self._nested(self._call_flat(self._flatten(args, kwargs)))

    @untraced
    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the program, and leaves the results on the GPU as `DeviceTensor`s."""
        self._require_gpu()
        self._require_entry()
        return self._nested(self._call_flat(self._flatten(args, kwargs), keep=True))

    @untraced
    def to_device(self, tensor: Any) -> DeviceTensor:
        """Copies a numpy array or a torch tensor to the program's GPU, to be passed many times."""
        if (dtype := find_dtype(getattr(tensor, "dtype", None))) is None:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise ArgumentError(f"expected a tensor of one of {', '.join(DTYPES)}, got {kind}")
        self._require_gpu()
        runner, sources = self._runner, gradients.sources([tensor])
        with self._running.turn():
            uploaded = runner.upload(tensor, dtype)
        if sources:
            gradients.block(sources, [uploaded])
        return uploaded

    @untraced
    def call_flat(self, tensors: Sequence[Any]) -> list[Any]:
        """Calls with the tensors of `signature.inputs`, and returns those of `outputs`."""
        self._require_entry()
        return self._call_flat(tensors)

    @property
    def target(self) -> str | None:
        """The CPU whose kernels it runs, or None if all of it is for a GPU."""
        return self.manifest.target.cpu if self.manifest.target else None

    def amounts(self, tensors: Sequence[Any]) -> Amounts:
        """Evaluates the manifest's formulas for a call with the tensors of `signature.inputs`."""
        return Amounts.of_call(self.signature, tensors, self.manifest.query_positions)

    @property
    def threads(self) -> int | None:
        """The most threads of a call, or None for all usable cores.

        Native code follows a change.
        """
        return self._running.threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._running.set_threads(threads)

    @property
    def changes(self) -> int:
        """The number of calls and resets that may have changed the state."""
        return self._running.changes

    @property
    def needs_reset(self) -> bool:
        """True if calls are refused, since one was interrupted or failed as it wrote the state."""
        with self._running.turn():
            return self._running.is_half_written

    def reset(self) -> None:
        """Gives the buffers that the model changes the values that they had at compile time.

        The random numbers start again from the last `seed`, or else from a new random seed.
        """
        self._running.reset()

    def seed(self, seed: int) -> None:
        """Starts the random numbers anew. They then depend on the seed and the calls alone.

        Until then, each loaded, copied or forked program has a seed of its own from the system.
        """
        if not isinstance(seed, int | np.integer) or not -(2**63) <= seed < 2**64:
            raise UsageError(f"the seed must be an integer of 64 bits, got {seed!r:.80}")
        self._running.seed(int(seed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program's .vmfb file. An existing file is replaced whole or not at all."""
        self._running.artifact.save(path)

    def __getstate__(self) -> dict[str, Any]:
        return self._running.snapshot() | {"entry": self._chosen}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._enter(Running.from_snapshot(pickled), pickled["entry"])

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        is_flat = self._takes_plain_tensors and not kwargs
        return args if is_flat else self.signature.flatten(args, kwargs)

    def _call_flat(self, tensors: Sequence[Any], keep: bool = False) -> list[Any]:
        direct, running = self._direct_flat, self._running
        if direct and RECORDER.get() is None and (results := direct(tuple(tensors))) is not None:
            return results
        sources, turn = gradients.sources(tensors), running.turn()
        with running.state_lock, turn:
            if sources or (running.history and sys.modules["torch"].is_grad_enabled()):
                return self._run_under_autograd(tensors, keep, running.with_history(sources))
            return self._run(tensors, keep)

    def _run_under_autograd(
        self, tensors: Sequence[Any], keep: bool, sources: Sequence[Any]
    ) -> list[Any]:
        with sys.modules["torch"].no_grad():
            results = self._run(tensors, keep)
        if sources:
            own = [each for each in results if not any(each is x for x in tensors)]
            gradients.block(sources, own, [tensors[at] for at in self.signature.changed])
        return results

    def _run(self, tensors: Sequence[Any], keep: bool) -> list[Any]:
        running, signature = self._running, self.signature
        if not self._has_effects:
            results = self._invoke(tensors, keep)
            if self._may_be_direct:
                self._direct_flat = running.started().direct_call(self.manifest.entry)
                self._direct = self._direct_flat if self._takes_plain_tensors else None
                self._may_be_direct = False
            return results
        if signature.changed:
            effects.check(signature, tensors)
        running.begin_call()
        try:
            values = self._invoke(tensors, keep)
        except Exception as error:
            running.fail_call(error)
            raise
        results = effects.apply(signature, tensors, values)
        running.end_call()
        return results

    def _invoke(self, tensors: Sequence[Any], keep: bool) -> list[Any]:
        entry = self.manifest.entry
        if (recorder := RECORDER.get()) is None:
            return self._running.started().run(entry, tensors, None, keep)
        with EventLog(recorder, self.manifest, self.amounts(tensors)).call(keep) as log:
            return self._running.started(log).run(entry, tensors, log, keep)

    def _require_entry(self) -> None:
        if self._entry is None:
            raise UsageError(
                f"the program has the entry points {', '.join(self.entries)}; "
                f"call one, as in program[{self.entries[0]!r}](...)"
            )

    def _require_gpu(self) -> None:
        if self.manifest.gpu is None:
            raise UsageError("the program runs on the CPU, whose tensors need no moving")

    @property
    def _runner(self) -> Runner:
        return self._running.started()

    def _nested(self, results: list[Any]) -> Any:
        result = self.signature.result
        return results[0] if result == trees.TENSOR else trees.unflatten(result, iter(results))
