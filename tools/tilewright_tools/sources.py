"""SOURCE: `file.py:name`, `pkg.module:name`, `model.pt2`, `file.mlir` or `hf:name`."""

import argparse
import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright import pipeline
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.entries import Entry, check_entries
from tilewright.frontend.sources import (
    import_file,
    import_hugging_face,
    import_model,
    is_hugging_face,
    load_hugging_face,
)
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.command.specs import Spec, admits
from tilewright_runtime.examples import EXAMPLE_SIZE
from tilewright_runtime.format.signature import choose_entry, describe_tensor
from tilewright_tools import flags
from tilewright_tools.modules import import_by_name, import_by_path

_MODULE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def source_path(source: str) -> Path:
    file, colon, _ = source.rpartition(":")
    return Path(file if colon and file.lower().endswith(".py") else source)


def check_caching(args: argparse.Namespace) -> None:
    if not is_hugging_face(args.source):
        flags.caching(args).require_defaults("--")


def is_python(source: str) -> bool:
    return source_path(source).suffix.lower() == ".py" or _names_a_module(source)


def _names_a_module(source: str) -> bool:
    is_other = is_hugging_face(source) or source_path(source).suffix.lower() == ".py"
    return not is_other and bool(_MODULE.fullmatch(source)) and not Path(source).exists()


def import_source(
    source: str, specs: Sequence[Spec], caching: Caching, entry: str | None = None
) -> Unit:
    """Imports a SOURCE as IR. If an entry point is named, the others are dropped."""
    unit = _import_whole(source, specs, caching, entry)
    if entry is not None:
        unit.keep_entry(entry)
    return unit


def _import_whole(source: str, specs: Sequence[Spec], caching: Caching, entry: str | None) -> Unit:
    if is_hugging_face(source) and not specs:
        return import_hugging_face(source, caching)
    if is_hugging_face(source):
        return _import_python(*load_hugging_face(source, caching), specs, entry)
    if is_python(source):
        return _import_python(*load_python(source, has_inputs=bool(specs)), specs, entry)
    path = source_path(source)
    unit = import_file(path)
    if specs:
        _check_specs(unit, specs, entry)
    return unit


def input_names(source: str, caching: Caching, entry: str | None) -> list[str]:
    """Loads a source only to return the names of its inputs."""
    if is_python(source):
        model, _ = load_python(source, has_inputs=True)
        if isinstance(model, Mapping):
            model = entry_of(model, entry).model
        if exported := getattr(model, "graph_signature", None):
            return list(exported.user_inputs)
        return list(inspect.signature(getattr(model, "forward", model)).parameters)
    with pipeline.compilation(Options()):
        signatures = import_source(source, [], caching).signatures
    return signatures[choose_entry(entry, list(signatures))].input_names


def entry_of(entries: Mapping[str, Entry], name: str | None) -> Entry:
    check_entries(entries)
    return entries[choose_entry(name, list(entries))]


def load_python(source: str, has_inputs: bool) -> tuple[Any, str]:
    """Runs a Python source, and returns the model that it names, with that name."""
    load: Callable[[], ModuleType]
    if _names_a_module(source):
        origin, _, name = source.partition(":")
        load = partial(import_by_name, origin)
    else:
        path, name = source_path(source), source[source.lower().rindex(".py") + len(".py:") :]
        if not path.is_file():
            raise UsageError(f"no such file: {path}")
        if not name:
            raise UsageError(f"name the function or module to compile, as in {path}:model")
        origin, load = str(path), partial(import_by_path, path)
    try:
        return _instantiate(_look_up(load(), origin, name), has_inputs), name
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        stem, frames = Path(origin).stem, traceback.extract_tb(error.__traceback__)
        names = (stem, origin.rpartition(".")[2])
        lines = [f"{x.filename}:{x.lineno}" for x in frames if Path(x.filename).stem in names]
        raise CompileError(f"{[origin, *lines][-1]}: {type(error).__name__}: {error}") from error


def _import_python(model: Any, name: str, specs: Sequence[Spec], entry: str | None) -> Unit:
    if isinstance(model, Mapping):  # entries have their own examples
        unit = import_model(model, (), {}, None)
        if specs:
            _check_specs(unit, specs, entry)
        return unit
    import torch

    examples, dynamic = [], []
    names: dict[tuple[int, int], str] = {}
    for position, spec in enumerate(specs):
        dtype = getattr(torch, spec.dtype.numpy.name)
        examples.append(torch.empty(spec.example_shape, dtype=dtype))
        free = {axis: size for axis, size in enumerate(spec.shape) if not isinstance(size, int)}
        dynamic.append(dict.fromkeys(free, torch.export.Dim.DYNAMIC))
        names |= {(position, axis): size for axis, size in free.items() if size}
    try:
        unit = import_model(model, examples, {}, tuple(dynamic), names, name)
    except CompileError as error:
        if any(dynamic) and re.search(rf"\b({EXAMPLE_SIZE}|s\d+)\b", str(error)):
            note = f"(dynamic sizes are traced as {EXAMPLE_SIZE}; one that is fixed needs a number)"
            raise CompileError(f"{error}\n{note}") from error
        raise
    if specs and isinstance(model, torch.export.ExportedProgram):
        _check_specs(unit, specs, entry)
    return unit


def _look_up(module: ModuleType, origin: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
            raise UsageError(f"{origin} defines no '{name}'; it has: {', '.join(own) or 'nothing'}")
        found = getattr(found, part)
    return found


def _instantiate(found: Any, has_inputs: bool) -> Any:
    """Calls a class or a function without parameters to make the model. Anything else is one."""
    if inspect.isclass(found):
        model = found()
        return model.eval() if hasattr(model, "eval") else model
    if has_inputs and inspect.isfunction(found) and not inspect.signature(found).parameters:
        return found()
    return found


def _check_specs(unit: Unit, specs: Sequence[Spec], entry: str | None) -> None:
    """Checks SPECs against a source that fixes its own input types."""
    signatures = unit.signatures
    own = signatures[choose_entry(entry, list(signatures))].inputs
    if len(own) != len(specs) or not all(map(admits, own, specs)):
        given = ", ".join(describe_tensor(spec.dtype, spec.shape) for spec in specs)
        taken = ", ".join(map(str, own))
        raise UsageError(f"the source already takes ({taken}), not ({given}); leave out --input")
