"""Makes a unit from any kind of source. Only those that need PyTorch import it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.frontend.import_mlir import import_mlir
from tilewright.unit import Unit
from tilewright_runtime import UsageError

MLIR_SUFFIXES = (".mlir", ".mlirbc")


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

    from tilewright.frontend import export, import_torch, signature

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
    names = names or signature.names_of_dims(args, dynamic_shapes)
    return import_torch.import_torch(program, name or export.model_name(model), names)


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
