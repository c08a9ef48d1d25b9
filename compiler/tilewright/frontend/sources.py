"""Imports any kind of source as a unit. PyTorch is loaded only for the sources that need it."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.core.unit import ENTRY, Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.entries import check_entries
from tilewright.frontend.import_mlir import import_mlir
from tilewright_runtime import CompileError, UsageError

MLIR_SUFFIXES = (".mlir", ".mlirbc")
HUGGING_FACE = "hf:"


def import_model(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    names: Mapping[tuple[int, int], str] | None = None,
    name: str | None = None,
) -> Unit:
    """Imports a function, a module, an ExportedProgram, or a mapping from names to `Entry`s.

    `names` has the user's names for axes of the inputs.
    """
    import torch

    from tilewright.frontend import export, import_torch

    if isinstance(model, Mapping):
        if len(args) or kwargs or dynamic_shapes is not None:
            raise UsageError("each Entry has its own examples and shapes; leave out the others")
        check_entries(model)
        owner = getattr(first := next(iter(model.values())).model, "__self__", first)
        return import_torch.import_torch(
            export.export_entries(model), name or export.model_name(owner)
        )
    if isinstance(model, torch.export.ExportedProgram):
        return import_torch.import_torch({ENTRY: model}, name or "model")
    if not callable(model):
        raise UsageError(
            "expected a function, an nn.Module, an ExportedProgram or a path, "
            f"got {type(model).__name__}"
        )
    program = export.export(model, args, kwargs, dynamic_shapes)
    name = name or export.model_name(model)
    return import_torch.import_torch({ENTRY: program}, name, {ENTRY: names or {}})


def is_hugging_face(source: object) -> bool:
    return isinstance(source, str) and source.startswith(HUGGING_FACE)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise CompileError(
            "an hf: source needs the package transformers; "
            "install Tilewright with its extra `hf`, as in pip install '.[hf]'"
        )


def import_hugging_face(source: str, caching: Caching) -> Unit:
    """Imports a checkpoint for its task. The source is `hf:` and then a hub name or a folder."""
    require_transformers()
    from tilewright.frontend.hugging_face.import_checkpoint import import_task

    return import_task(source.removeprefix(HUGGING_FACE), caching)


def is_forward_pass(source: str) -> bool:
    """Tells whether the source is a checkpoint without a task, so that it needs example inputs."""
    if not is_hugging_face(source):
        return False
    require_transformers()
    from tilewright.frontend.hugging_face import checkpoints

    with checkpoints.quiet():
        return checkpoints.open_checkpoint(source.removeprefix(HUGGING_FACE)).task is None


def load_hugging_face(source: str, caching: Caching) -> tuple[Any, str]:
    """Loads a checkpoint to compile its plain forward pass. Returns the model and its name."""
    require_transformers()
    from tilewright.frontend.hugging_face.import_checkpoint import load_forward_pass

    name = source.removeprefix(HUGGING_FACE)
    return load_forward_pass(name, caching), Path(name).resolve().name


def import_file(path: Path) -> Unit:
    """Imports a .pt2 file, linalg in a .mlir file, or the IR at which a compilation stopped."""
    if not path.is_file():
        raise UsageError(f"no such file: {path}")
    if path.suffix.lower() == ".pt2":
        from tilewright.frontend.export import load_exported

        return import_model(load_exported(path), (), {}, None, name=path.stem)
    if path.suffix.lower() not in MLIR_SUFFIXES:
        raise UsageError(f"cannot tell what {path} holds; expected a .pt2 or .mlir file")
    unit = Unit.read(path)
    return unit if unit.signatures else import_mlir(unit)


def import_any(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    caching: Caching,
) -> Unit:
    if is_hugging_face(model):
        if not (len(args) or kwargs or dynamic_shapes is not None):
            return import_hugging_face(str(model), caching)
        module, name = load_hugging_face(str(model), caching)
        return import_model(module, args, kwargs or {}, dynamic_shapes, name=name)
    caching.require_defaults()
    if isinstance(model, str | os.PathLike):
        return import_file(Path(model))
    return import_model(model, args, kwargs or {}, dynamic_shapes)
