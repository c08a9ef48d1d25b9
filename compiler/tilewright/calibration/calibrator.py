"""Compiles a copy of a unit that also returns the probed tensors, and calls it on each example."""

import io
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tilewright import pipeline
from tilewright.analysis.module_devices import forget_devices
from tilewright.calibration.examples import Call, Examples, as_examples, tensor_calls, text_calls
from tilewright.core import progress
from tilewright.core.options import Options
from tilewright.core.statistics import Probe, Statistics
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.locations import located
from tilewright_runtime import Program, RunError, UsageError, trees
from tilewright_runtime.artifact import LANGUAGE, Artifact
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.language.model import Model
from tilewright_runtime.signature import Signature, TensorSpec

# It takes any operands, which are then easy to find in a copy of the module.
_HOLDER = "builtin.unrealized_conversion_cast"


@dataclass(frozen=True)
class Calibrator:
    examples: Examples
    """They are read once, one at a time."""

    def observe(self, unit: Unit, probes: Sequence[Probe]) -> list[Statistics]:
        assert unit.signature is not None
        pending = self._calls(unit.signature, unit.weights.attachments)
        widths = [math.prod(each.value.type.shape[x] for x in each.channels) for each in probes]
        seen = [
            Statistics(n, x.with_moments, x.with_samples)
            for n, x in zip(widths, probes, strict=True)
        ]
        count = f" of {len(self.examples)}" if isinstance(self.examples, list | tuple) else ""
        with progress.within_stage() as show, TemporaryDirectory(prefix="tilewright-") as folder:
            show("compiling for calibration")
            program = _build(_probing(unit, probes), Path(folder, "probing.vmfb"))
            for index, arguments in pending:
                show(f"calibration example {index + 1}{count}")
                try:
                    program.reset()
                    _add(program.call_flat(arguments)[len(unit.signature.outputs) :], probes, seen)
                except (RunError, UsageError) as error:
                    raise UsageError(f"calibration example {index}: {error}") from error
                del arguments
        return seen

    def _calls(self, signature: Signature, attachments: Mapping[str, bytes]) -> Iterator[Call]:
        """A mistake in the first example, or in a list, shows before anything is compiled."""

        def calls() -> Iterator[Call]:
            if LANGUAGE in attachments:
                return text_calls(self.examples, Model.of(signature, attachments))
            return tensor_calls(self.examples, signature)

        if isinstance(self.examples, list | tuple):
            deque(calls(), maxlen=0)
        pending = calls()
        return chain(iter([next(pending)]), pending)


def calibrator_for(examples: Any) -> Calibrator | None:
    return None if examples is None else Calibrator(as_examples(examples))


def _add(results: Sequence[np.ndarray], probes: Sequence[Probe], seen: list[Statistics]) -> None:
    for values, probe, statistics in zip(results, probes, seen, strict=True):
        moved = np.moveaxis(values, probe.channels, range(-len(probe.channels), 0))
        rows = moved.reshape(-1, statistics.lows.shape[1]).astype(np.float32, copy=False)
        if not np.isfinite(rows).all():
            raise UsageError(located("a layer gets a NaN or an infinity", probe.value.location))
        statistics.add(rows)


def _probing(unit: Unit, probes: Sequence[Probe]) -> Unit:
    """The copy returns the probed tensors after the outputs."""
    signature = unit.signature
    assert signature is not None
    with ops.before(ops.terminator(ops.body(unit.entry))):
        holder = ir.Operation.create(_HOLDER, [ir.IndexType.get()], [each.value for each in probes])
    unit.op.write_bytecode(stored := io.BytesIO())
    holder.erase()

    copy = Unit(ir.Module.parse(stored.getvalue()))
    copy.weights = unit.weights.copy()
    *_, holder, end = ops.operations(body := ops.body(copy.entry))
    results, count = list(end.operands), len(signature.outputs)
    results[count:count] = holder.operands
    with ops.before(end):
        ir.Operation.create(end.name, [], results)
    end.erase()
    holder.erase()
    types = ([each.type for each in values] for values in (body.arguments, results))
    copy.entry.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
    outputs = (*signature.outputs, *(_spec(at, each.value) for at, each in enumerate(probes)))
    copy.signature = replace(
        signature, outputs=outputs, result={"tuple": [trees.TENSOR] * len(outputs)}
    )
    return copy


def _spec(number: int, value: ir.Value) -> TensorSpec:
    dtype = DTYPES[str(tensors.element_type(value))]
    return TensorSpec(f"probe{number}", dtype, tuple(tensors.static_shape(value)))


def _build(unit: Unit, path: Path) -> Program:
    """For this machine, whatever the target, and with nothing rounded."""
    options = Options()
    forget_devices(unit.op, unit.entry)
    pipeline.find_step("assign-devices").run(unit, options)
    pipeline.build(unit, path, options)
    return Program(Artifact(path, check_weights=False))
