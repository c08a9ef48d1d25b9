"""Makes a unit from any kind of source. Only those that need PyTorch import it."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.core.unit import Unit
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
    """From a function, a module or an ExportedProgram. `names` names axes of the inputs."""
    import torch

    from tilewright.frontend import export, import_torch

    if isinstance(model, torch.export.ExportedProgram):
        return import_torch.import_torch(model, name or "model", {})
    if not callable(model):
        raise UsageError(
            "expected a function, an nn.Module, an ExportedProgram or a path, "
            f"got {type(model).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise UsageError(
            f"args must be a tuple of example arguments, got {type(args).__name__}; "
            "for one argument write (x,)"
        )
    program = export.export(model, args, kwargs, dynamic_shapes)
    return import_torch.import_torch(program, name or export.model_name(model), names or {})


def is_hugging_face(source: object) -> bool:
    return isinstance(source, str) and source.startswith(HUGGING_FACE)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise CompileError(
            "an hf: source needs the package transformers; "
            "install Tilewright with its extra `hf`, as in pip install '.[hf]'"
        )


def import_hugging_face(source: str, context: int | None) -> Unit:
    """From a causal language model: `hf:`, and then a name on the hub or a folder."""
    require_transformers()
    from tilewright.frontend.hugging_face.import_language_model import import_language_model

    return import_language_model(source.removeprefix(HUGGING_FACE), context)


def import_file(path: Path) -> Unit:
    """From a .pt2 file, linalg in a .mlir file, or the IR at which a compilation stopped."""
    if not path.is_file():
        raise UsageError(f"no such file: {path}")
    if path.suffix.lower() == ".pt2":
        from tilewright.frontend.export import load_exported

        return import_model(load_exported(path), (), {}, None, name=path.stem)
    if path.suffix.lower() not in MLIR_SUFFIXES:
        raise UsageError(f"cannot tell what {path} holds; expected a .pt2 or .mlir file")
    unit = Unit.read(path)
    return import_mlir(unit) if unit.signature is None else unit


def import_any(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    context: int | None,
) -> Unit:
    if is_hugging_face(model):
        if len(args) or kwargs or dynamic_shapes is not None:
            raise UsageError("an hf: source has its own inputs; leave out the examples and shapes")
        return import_hugging_face(str(model), context)
    if context is not None:
        raise UsageError("context sizes the cache of an hf: source; leave it out for other models")
    if isinstance(model, str | os.PathLike):
        return import_file(Path(model))
    return import_model(model, args, kwargs or {}, dynamic_shapes)
