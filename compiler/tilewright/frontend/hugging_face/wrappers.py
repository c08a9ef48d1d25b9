"""Imports a wrapper of a checkpoint's model so that the paths are those of the model itself."""

from collections.abc import Mapping
from pathlib import Path

from tilewright.core.unit import Unit
from tilewright.frontend import export, frames, import_torch
from tilewright.frontend.entries import Entry
from tilewright.frontend.signature import DimensionNames


def import_wrapped(
    name: str,
    entries: Mapping[str, Entry],
    names: Mapping[str, DimensionNames],
    attachments: Mapping[str, bytes],
) -> Unit:
    programs = export.export_entries(entries)
    for program in programs.values():
        frames.unwrap_paths(program, "model")
    unit = import_torch.import_torch(programs, Path(name).resolve().name, names, masks_isolate=True)
    for file, contents in attachments.items():
        unit.weights.attach(file, contents)
    return unit
