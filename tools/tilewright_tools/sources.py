"""SOURCE: `file.py:name`, `pkg.module:name`, `model.pt2`, `file.mlir` or `hf:name`."""

import argparse
import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright import pipeline
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.frontend.sources import (
    import_file,
    import_hugging_face,
    import_model,
    is_hugging_face,
)
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.command.specs import Spec
from tilewright_runtime.examples import EXAMPLE_SIZE
from tilewright_runtime.signature import describe_tensor
from tilewright_tools.modules import import_by_name, import_by_path

_MODULE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def source_path(source: str) -> Path:
    file, colon, _ = source.rpartition(":")
    return Path(file if colon and file.lower().endswith(".py") else source)


def check_context(args: argparse.Namespace) -> None:
    if args.context is not None and not is_hugging_face(args.source):
        raise UsageError("--context sizes the cache of an hf: source; leave it out for others")


def is_python(source: str) -> bool:
    return source_path(source).suffix.lower() == ".py" or _names_a_module(source)


def _names_a_module(source: str) -> bool:
    is_other = is_hugging_face(source) or source_path(source).suffix.lower() == ".py"
    return not is_other and bool(_MODULE.fullmatch(source)) and not Path(source).exists()


def import_source(source: str, specs: Sequence[Spec], context: int | None = None) -> Unit:
    if is_hugging_face(source):
        if specs:
            raise UsageError("an hf: source has its own inputs; leave out --input")
        return import_hugging_face(source, context)
    if is_python(source):
        return _import_python(source, specs)
    path = source_path(source)
    unit = import_file(path)
    if specs:
        _check_specs(unit, specs)
    return unit


def input_names(source: str, context: int | None) -> list[str]:
    """It loads the source for this alone."""
    if is_python(source):
        model, _ = load_python(source, has_inputs=True)
        if exported := getattr(model, "graph_signature", None):
            return list(exported.user_inputs)
        return list(inspect.signature(getattr(model, "forward", model)).parameters)
    with pipeline.compilation(Options()):
        signature = import_source(source, [], context).signature
    assert signature is not None
    return signature.input_names


def load_python(source: str, has_inputs: bool) -> tuple[Any, str]:
    """The model, and its name."""
    load: Callable[[], ModuleType]
    if _names_a_module(source):
        place, _, name = source.partition(":")
        load = partial(import_by_name, place)
    else:
        path, name = source_path(source), source[source.lower().rindex(".py") + len(".py:") :]
        if not path.is_file():
            raise UsageError(f"no such file: {path}")
        if not name:
            raise UsageError(f"name the function or module to compile, as in {path}:model")
        place, load = str(path), partial(import_by_path, path)
    try:
        return _instantiate(_look_up(load(), place, name), has_inputs), name
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        stem, frames = Path(place).stem, traceback.extract_tb(error.__traceback__)
        names = (stem, place.rpartition(".")[2])
        lines = [f"{x.filename}:{x.lineno}" for x in frames if Path(x.filename).stem in names]
        raise CompileError(f"{[place, *lines][-1]}: {type(error).__name__}: {error}") from error


def _import_python(source: str, specs: Sequence[Spec]) -> Unit:
    model, name = load_python(source, has_inputs=bool(specs))
    import torch

    examples, dynamic = [], []
    names: dict[tuple[int, int], str] = {}
    for position, spec in enumerate(specs):
        examples.append(
            torch.empty(spec.example_shape, dtype=getattr(torch, spec.dtype.numpy.name))
        )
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
        _check_specs(unit, specs)
    return unit


def _look_up(module: ModuleType, place: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
            raise UsageError(f"{place} defines no '{name}'; it has: {', '.join(own) or 'nothing'}")
        found = getattr(found, part)
    return found


def _instantiate(found: Any, has_inputs: bool) -> Any:
    """A class, or a function without parameters, makes the model."""
    if inspect.isclass(found):
        model = found()
        return model.eval() if hasattr(model, "eval") else model
    if has_inputs and inspect.isfunction(found) and not inspect.signature(found).parameters:
        return found()
    return found


def _check_specs(unit: Unit, specs: Sequence[Spec]) -> None:
    """This kind of source fixes its own input types, so SPECs can only confirm them."""
    assert unit.signature is not None
    own = unit.signature.inputs
    agrees = len(own) == len(specs) and all(
        (a.dtype, len(a.shape)) == (b.dtype, len(b.shape))
        and all(x == y for x, y in zip(a.shape, b.shape, strict=True) if isinstance(x, int))
        for a, b in zip(own, specs, strict=True)
    )
    if not agrees:
        given = ", ".join(describe_tensor(spec.dtype, spec.shape) for spec in specs)
        taken = ", ".join(map(str, own))
        raise UsageError(f"the source already takes ({taken}), not ({given}); leave out --input")
