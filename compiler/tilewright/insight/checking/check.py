"""Compares a compiled model with eager PyTorch, bisects a mismatch, and ranks lossy layers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map

from tilewright import api
from tilewright.calibration.examples import Examples, tensor_calls
from tilewright.core.options import Options
from tilewright.frontend.export import summary
from tilewright.frontend.recording.generator import refusing_draws
from tilewright.insight.checking.bisection import Bisection, Divergence
from tilewright.insight.checking.differences import Difference, compare, tolerance_for
from tilewright.insight.checking.excerpts import Whole, copied, is_view
from tilewright.insight.checking.layer_errors import LayerError, rank_layers
from tilewright.toolchain.resolve_targets import HOST
from tilewright_runtime import Error, Program, RunError
from tilewright_runtime.tensors import as_torch

# The default tolerance of a lossy build. It catches only what rounding cannot cause: a NaN, an
# infinity, or an error as large as the values themselves.
LOSSY_TOLERANCE = 1.0


@dataclass(frozen=True)
class Subject:
    model: Callable[..., Any]
    exported: ExportedProgram
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    calibration: Examples | None = None
    """The calibration examples. They are iterated twice: to compile, and to rank the layers."""


@dataclass(frozen=True)
class Verdict:
    differences: dict[str, Difference]
    """The difference in each result, and in each argument that the model changes, by name."""
    tolerance: float
    matches: bool
    divergence: Divergence | None
    layers: list[LayerError]


@refusing_draws("its random numbers differ from eager PyTorch's, so no result can be compared")
def check(subject: Subject, options: Options, tolerance: float | None = None) -> Verdict:
    settings: dict[str, Any] = {"precision": options.precision, "weights": options.weights}
    is_lossy, target = settings != {"precision": "exact", "weights": None}, options.target or HOST
    log = options.tuning.log.path if options.tuning and options.tuning.log else None
    program = api.compile(
        subject.exported,
        target=target,
        tuning=log,
        place=dict(options.place),
        calibration=subject.calibration,
        exclude=options.exclude,
        **settings,
    )
    whole = Whole(subject.exported, tree_leaves((subject.args, subject.kwargs)))
    if tolerance is None:
        computed = {node.meta["val"].dtype for node in whole.steps if not is_view(node)}
        tolerance = LOSSY_TOLERANCE if is_lossy else tolerance_for(computed)
    differences = _differences(subject, program, is_lossy)
    matches, divergence = all(each.error <= tolerance for each in differences.values()), None
    # An excerpt has no submodules for `place` to match, so it is tried on each device in turn.
    for each in [] if matches else dict.fromkeys([target, *(x for _, x in options.place)]):
        bisection = Bisection(whole, {"target": each} | settings, tolerance)
        if divergence := bisection.first_divergence():
            break
    calls = subject.calibration and tensor_calls(subject.calibration, program.signature)
    examples = (list(map(as_torch, arrays)) for _, arrays in calls) if calls else None
    settings["target"] = target
    layers = rank_layers(whole, settings, options.exclude, examples) if is_lossy else []
    return Verdict(differences, tolerance, matches, divergence, layers)


def _differences(subject: Subject, program: Program, is_lossy: bool) -> dict[str, Difference]:
    """Calls both models and compares them. A second call checks any state that the first left."""
    signature, found = program.signature, dict[str, Difference]()
    changed = [at for at in signature.updates if at < len(signature.inputs)]

    def call(function: Callable[..., Any]) -> dict[str, Any]:
        args, kwargs = tree_map(copied, (subject.args, subject.kwargs))
        with torch.no_grad():
            results = [x for x in tree_leaves(function(*args, **kwargs)) if x is not None]
        arguments = signature.flatten(args, kwargs)
        named = {f"result{at}": copied(each) for at, each in enumerate(results)}
        return named | {signature.inputs[at].name: arguments[at] for at in changed}

    signature.check(signature.flatten(subject.args, subject.kwargs))
    with _buffers_restored(subject.exported):
        for turn in ["", " of a second call"][: 1 + bool(signature.state)]:
            try:
                expected = call(subject.model)
            except Exception as error:
                raise Error(f"eager PyTorch fails on these inputs: {summary(error)}") from error
            try:
                results = call(program)
            except RunError as error:
                return found | {f"the results{turn}": Difference(math.inf, str(error))}
            for name, wanted in expected.items():
                # A lossy build's integers are skipped: any rounding may change an argmax or a rank.
                if not is_lossy or (torch.is_tensor(wanted) and wanted.is_floating_point()):
                    found[name + turn] = compare(results.get(name), wanted)
    return found


@contextmanager
def _buffers_restored(exported: ExportedProgram) -> Iterator[None]:
    """Restores the exported graph's buffers on exit, since calling the eager model changes them."""
    buffers = [*exported.buffers(), *filter(torch.is_tensor, exported.constants.values())]
    saved = list(map(copied, buffers))
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, values in zip(buffers, saved, strict=True):
                if not torch.equal(buffer, values):
                    buffer.copy_(values)
