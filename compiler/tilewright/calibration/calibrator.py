"""Compiles a copy of a unit that also returns the probed tensors, and calls it on each example."""

import io
import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tilewright import pipeline, progress
from tilewright.analysis.module_devices import forget_devices
from tilewright.calibration.examples import Examples, as_examples
from tilewright.calibration.sessions import Session, sessions
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.locations import located
from tilewright.weights.statistics import Probe, Statistics
from tilewright_runtime import Program, RunError, UsageError
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.format import trees
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.signature import Signature, TensorSpec

# It takes any operands, which are then easy to find in a copy of the module.
_HOLDER = "builtin.unrealized_conversion_cast"


@dataclass(frozen=True)
class Calibrator:
    examples: Examples
    """The calibration inputs, which are read once and one at a time, so a generator will do."""

    def observe(self, unit: Unit, probes: Mapping[Probe, int]) -> dict[int, Statistics]:
        """Gathers statistics for each number. Probes with the same number add to the same ones."""
        signatures = unit.signatures
        pending = self._calls(unit)
        seen = {at: _statistics_for(x) for x, at in probes.items()}
        by_entry: dict[str, dict[Probe, Statistics]] = {name: {} for name in signatures}
        bodies = {ops.body(each): name for name, each in unit.entries.items()}
        for probe, at in probes.items():
            maker = ops.producer(probe.value)
            by_entry[bodies[maker.block if maker else probe.value.owner]][probe] = seen[at]
        count = f" of {len(self.examples)}" if isinstance(self.examples, list | tuple) else ""
        with progress.within_stage() as show, TemporaryDirectory(prefix="tilewright-") as folder:
            show("compiling for calibration")
            artifact = _build(_probing(unit, by_entry), Path(folder, "probing.vmfb"))
            program = _Observed(artifact, by_entry)
            program.seed(0)  # the same examples must give the same scales
            for index, session in pending:
                show(f"calibration example {index + 1}{count}")
                try:
                    program.reset()
                    session(program)
                except (RunError, UsageError) as error:
                    raise UsageError(f"calibration example {index}: {error}") from error
                del session
        return seen

    def _calls(self, unit: Unit) -> Iterator[Session]:
        """Starts the examples, so that a mistake in the first, or in a list, shows at once."""
        calls = partial(sessions, self.examples, unit)
        if isinstance(self.examples, list | tuple):
            deque(calls(), maxlen=0)
        pending = calls()
        return chain(iter([next(pending)]), pending)


class _Observed(Program):
    """A program whose calls add the probed tensors to their statistics, and return the rest."""

    def __init__(
        self, artifact: Artifact, probes: Mapping[str, Mapping[Probe, Statistics]]
    ) -> None:
        super().__init__(artifact)
        self._probes = probes

    def call_flat(self, tensors: Sequence[Any]) -> list[Any]:
        results, probes = super().call_flat(tensors), self._probes[self.manifest.entry]
        _add(results[len(results) - len(probes) :], probes)
        return results[: len(results) - len(probes)]


def calibrator_for(examples: Any) -> Calibrator | None:
    return None if examples is None else Calibrator(as_examples(examples))


def _statistics_for(probe: Probe) -> Statistics:
    width = math.prod(probe.value.type.shape[x] for x in probe.channels)
    return Statistics(width, probe.with_moments, probe.with_samples)


def _add(results: Sequence[np.ndarray], probes: Mapping[Probe, Statistics]) -> None:
    for values, (probe, statistics) in zip(results, probes.items(), strict=True):
        moved = np.moveaxis(values, probe.channels, range(-len(probe.channels), 0))
        rows = moved.reshape(-1, statistics.lows.shape[1]).astype(np.float32, copy=False)
        if not np.isfinite(rows).all():
            raise UsageError(located("a layer gets a NaN or an infinity", probe.value.location))
        statistics.add(rows)


def _probing(unit: Unit, probes: Mapping[str, Collection[Probe]]) -> Unit:
    """Copies the unit, and has each entry point return its probed tensors after its outputs."""
    holders = []
    for name, entry in unit.entries.items():
        with ops.before(ops.terminator(ops.body(entry))):
            values = [each.value for each in probes[name]]
            holders.append(ir.Operation.create(_HOLDER, [ir.IndexType.get()], values))
    unit.op.write_bytecode(stored := io.BytesIO())
    for holder in holders:
        holder.erase()

    copy = Unit(ir.Module.parse(stored.getvalue()))
    copy.weights = unit.weights.copy()
    for name, contents in unit.weights.attachments.items():
        copy.weights.attach(name, contents)
    copy.signatures = {k: _return_held(copy.entries[k], x) for k, x in unit.signatures.items()}
    return copy


def _return_held(entry: ir.Operation, signature: Signature) -> Signature:
    *_, holder, end = ops.operations(ops.body(entry))
    results, count = list(end.operands), len(signature.outputs)
    results[count:count] = holder.operands
    outputs = (*signature.outputs, *starmap(_spec, enumerate(holder.operands)))
    ops.set_returned(entry, results)
    holder.erase()
    return replace(signature, outputs=outputs, result={"tuple": [trees.TENSOR] * len(outputs)})


def _spec(number: int, value: ir.Value) -> TensorSpec:
    dtype = DTYPES[str(tensors.element_type(value))]
    return TensorSpec(f"probe{number}", dtype, tuple(tensors.static_shape(value)))


def _build(unit: Unit, path: Path) -> Artifact:
    """Compiles the unit for this machine and in exact precision, whatever the user's options."""
    options = Options()
    forget_devices(unit.op, unit.entries.values())
    pipeline.find_step("assign-devices").run(unit, options)
    pipeline.build(unit, path, options)
    return Artifact(path, check_weights=False)
