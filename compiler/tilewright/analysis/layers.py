"""The module's record of what each layer multiplies, which the manifest carries."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from tilewright.mlir import attributes, ir, tags
from tilewright.mlir.locations import module_path, source_line
from tilewright_runtime.format.manifest import LayerInfo


def describe_layer(op: ir.Operation, kind: str, error: float | None = None) -> LayerInfo:
    return LayerInfo(module_path(op.location), source_line(op.location), kind, error)


def record_layers(module: ir.Operation, layers: Iterable[LayerInfo]) -> None:
    if every := [*recorded_layers(module), *layers]:
        attributes.put(module, tags.LAYERS, json.dumps(list(map(asdict, every))))


def recorded_layers(module: ir.Operation) -> list[LayerInfo]:
    return [LayerInfo(**each) for each in json.loads(attributes.get(module, tags.LAYERS) or "[]")]
