"""Tunes a model: profiles it, chooses algorithms, searches the kernels, and judges the whole."""

import math
import pickle
import re
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilewright import pipeline
from tilewright.analysis.module_devices import target_infos
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.schedule.tuning_choices import Choices, TuningWarning
from tilewright.schedule.tuning_log import TuningLog
from tilewright.stages.tiling.transform_convolutions import eligible_convolutions
from tilewright.targets import Targets
from tilewright.tuning.algorithms import choose_algorithms
from tilewright.tuning.display import Display
from tilewright.tuning.run import TuningRun
from tilewright.tuning.search import Search
from tilewright.tuning.summary import TunedKernel, Tuning
from tilewright.tuning.tasks import Extraction, Task
from tilewright.tuning.trials import Trials
from tilewright.tuning.verdicts import Verdicts
from tilewright.tuning.whole_model import WholeModel
from tilewright.tuning.workers import Failure, Workers
from tilewright.weights.constants import Constants
from tilewright_runtime import CompileError, Program, UsageError
from tilewright_runtime.calls.running import check_threads
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.variants import obstacle
from tilewright_runtime.system.threads import usable_cpus
from tilewright_runtime.tasks.inputs import default_inputs
from tilewright_runtime.tensors import checked_array

_LAST_SHARED_STAGE = "quantize"
# With more workers, a batch would try too many candidates before the search learns from any.
_MOST_WORKERS = 4
# The tolerances for the model's answers, relative to a result's largest magnitude. The second is
# for models that round, where another order of sums can change a rounding.
_TOLERANCE, _LOSSY_TOLERANCE = 1e-4, 5e-2
_DURATION = re.compile(r"(\d+(?:\.\d*)?) *(|s|m|min|h)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    log: Path
    budget: float
    threads: int | None = None
    timeout: float | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_threads(self.threads)
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and self.timeout > 0
        ):
            raise UsageError(f"timeout must be a positive number or None, got {self.timeout!r}")


def parse_budget(budget: float | str) -> float:
    """Returns the budget in seconds, given a number of seconds or a text such as `90s` or `5m`."""
    if isinstance(budget, str) and (found := _DURATION.fullmatch(budget.strip())):
        budget = float(found[1]) * {"m": 60, "h": 3600}.get(found[2][:1].lower(), 1)
    if not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise UsageError(f"expected a budget such as 120s, 5m or 1h, got {budget!r}")
    return budget


def tune(
    load: Callable[[], tuple[Unit, Sequence[Any]]], options: Options, request: Request
) -> Tuning:
    """Tunes the model that `load` imports. `load` also returns the tensors to call the model with,
    and if there are none, random ones are used."""
    deadline, cores = time.monotonic() + request.budget, len(usable_cpus())
    with (
        pipeline.compilation(options),
        TemporaryDirectory(prefix="tilewright-") as name,
        closing(Workers(min(cores, _MOST_WORKERS), folder := Path(name))) as workers,
    ):
        unit, tensors = load()
        target, options = _prepare(unit, options), replace(options, calibration=None)
        model = _save(unit, tensors, options, min(request.threads or cores, cores), folder)
        log, display = TuningLog.for_appending(request.log), Display(deadline, request.progress)
        for notice in log.notices:
            warnings.warn(f"{log.path}: {notice}", TuningWarning, stacklevel=3)
        limits = request.budget, deadline, request.timeout
        try:
            return _tune(TuningRun(model, target, log, workers, display, folder, *limits), unit)
        except Failure as failure:
            raise CompileError(f"the model fails before any tuning: {failure}") from None
        finally:
            display.clear()


def _prepare(unit: Unit, options: Options) -> str:
    """Runs the stages that no schedule affects, checks the target, and returns its name."""
    # Calibration that only chooses the integers of weights changes no kernel.
    if not any(each.calibrates == "activations" for each in options.schemes):
        options = replace(options, calibration=None)
    pipeline.run_stages(unit, options, _LAST_SHARED_STAGE)
    targets = Targets.of(unit.op)
    if targets.gpu:
        raise UsageError(f"only kernels for a CPU can be tuned, and {targets.gpu.name} is a GPU")
    if targets.fallbacks:
        raise UsageError("tune one target at a time; one log can hold them all")
    (target,) = target_infos(unit.op)
    if problem := obstacle(target):
        raise UsageError(f"{target.cpu} cannot be tuned on this machine: {problem}")
    return targets.cpus[0].name


def _save(
    unit: Unit, tensors: Sequence[Any], options: Options, threads: int, folder: Path
) -> WholeModel:
    (signature,) = unit.signatures.values()
    tensors = tensors or default_inputs(signature, unit.task, unit.weights.attachments)
    signature.check(tensors)
    specs = zip(tensors, signature.inputs, strict=True)
    inputs = [checked_array(tensor, spec.dtype) for tensor, spec in specs]
    (folder / "inputs").write_bytes(pickle.dumps(inputs))
    unit.write(folder / "model.mlir")
    is_short = any(each.dtype.numpy.itemsize < 4 for each in signature.outputs)
    is_lossy = options.schemes or is_short
    tolerance = _LOSSY_TOLERANCE if is_lossy else _TOLERANCE
    return WholeModel(folder / "model.mlir", folder / "inputs", options, threads, tolerance)


def _tune(run: TuningRun, unit: Unit) -> Tuning:
    earlier = len(run.log.records)
    run.display.step("building the model")
    run.build(Choices())
    best = Choices.of(run.log.records).best.values()
    known = [each for each in best if each.target == run.target and (each.speedup or 1) > 1]
    convolutions = eligible_convolutions(unit, Constants(unit))
    names = {workload for _, workload, _ in convolutions}
    accepted = Choices().adding(x for x in known if x.workload in names)
    algorithms = choose_algorithms(run, unit, accepted)

    tasks, seconds = _extract(run, unit, accepted.adding(algorithms))
    searches = [Search(x, run.records_of(x.space.workload, x.setting.sizes)) for x in tasks]
    skipped = sum(each.tries for each in searches)
    names = {each.space.workload for each in tasks}
    accepted = accepted.adding(x for x in known if x.workload in names)
    verdicts = Verdicts(run, searches, accepted, algorithms)
    Trials(run, searches).until(run.deadline - verdicts.seconds_needed)
    whole = verdicts.decide()

    chosen, total = Choices.of(run.log.records), sum(each.seconds for each in tasks)
    kernels = []
    for search in searches:
        speedup = chosen.speedup(run.target, workload := search.task.space.workload)
        kernels.append(TunedKernel(workload, search.task.seconds / total, search.tries, speedup))
    outcomes = Counter(each.outcome for each in run.log.records[earlier:] if not each.is_verdict)
    seconds, speedup = (
        (statistics.median(whole.rival_times), whole.speedup) if whole else (seconds, 1)
    )
    return Tuning(run.log.path, run.target, kernels, outcomes, skipped, seconds, speedup)


def _extract(run: TuningRun, unit: Unit, algorithms: Choices) -> tuple[list[Task], float]:
    """Profiles the model with its default schedules, and returns the tasks and a call's time."""
    run.display.step("profiling the model")
    (path,) = run.build(algorithms)
    (timing,) = run.time([path], by_dispatch=True, share=0.1)
    pipeline.run_stages(unit, replace(run.model.options, tuning=algorithms), "dispatch")
    program = Program(Artifact(path, check_weights=False))
    amounts = program.amounts(pickle.loads(run.model.inputs.read_bytes()))
    numbers = range(len(program.manifest.dispatches))
    seconds = {number: statistics.median(timing.of([number])) for number in numbers}
    found = Extraction(unit, program.manifest, amounts, seconds, run.model.threads, run.folder)
    return found.tasks(), sum(seconds.values())
