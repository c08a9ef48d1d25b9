"""The public function `tilewright.tune`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.calibration.calibrator import calibrator_for
from tilewright.core.options import Options, parse_patterns
from tilewright.core.unit import Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.sources import import_any
from tilewright.tuning import tuner
from tilewright.tuning.summary import Tuning
from tilewright_runtime.format.signature import choose_entry


def tune(
    model: Callable[..., Any] | str | os.PathLike[str] | Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "host",
    precision: str = "exact",
    weights: str | None = None,
    *,
    calibration: Iterable[Any] | os.PathLike[str] | None = None,
    exclude: Iterable[str] | str = (),
    log: str | os.PathLike[str] = "tuning.jsonl",
    budget: float | str = 120,
    context: int | None = None,
    streams: int | None = None,
    cache: str | None = None,
    threads: int | None = None,
    timeout: float | None = None,
    entry: str | None = None,
    progress: bool = True,
) -> Tuning:
    """Searches for schedules that run the model faster on this machine, and logs them.

    The model and its settings are those of `compile`, which takes the log as `tuning`. The model is
    called with the example arguments, or with random ones if it needs no examples.

    Args:
        log: The file to append to. What it has already is not measured again.
        budget: The time for all of it: seconds, or a text such as "90s" or "5m".
        threads: The most workers that the model will run on.
        timeout: Seconds after which compiling or running one candidate counts as hung.
        entry: Of several entry points, the one to tune. One log serves them all.
        progress: Whether to say on standard error how it is going.

    Raises:
        UsageError: An option is wrong, or the target does not run on this machine.
        CompileError: The model cannot be compiled.
    """

    def load() -> tuple[Unit, list[Any]]:
        unit = import_any(model, args, kwargs, dynamic_shapes, Caching(context, streams, cache))
        unit.keep_entry(name := choose_entry(entry, list(unit.entries)))
        given = (
            (model[name].args, model[name].kwargs) if isinstance(model, Mapping) else (args, kwargs)
        )
        has_examples = len(given[0]) or given[1]
        return unit, unit.signatures[name].flatten(given[0], given[1] or {}) if has_examples else []

    request = tuner.Request(Path(log), tuner.parse_budget(budget), threads, timeout, progress)
    options = Options(
        target,
        precision=precision,
        weights=weights,
        calibration=calibrator_for(calibration),
        exclude=parse_patterns(exclude),
    )
    return tuner.tune(load, options, request)
