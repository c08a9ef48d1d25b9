"""Lets a pass read the values of weights, and add the new ones that it derives from them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.core import weight_table
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.structured import Axes, Operand
from tilewright.patterns.views import before_reshapes
from tilewright_runtime.dtypes import DTYPES, find_dtype


class Constants:
    def __init__(self, unit: Unit) -> None:
        self._unit, self._declared = unit, weight_table.declarations(unit.op)
        self._shared = _shared_weights(unit)

    def __contains__(self, value: ir.Value) -> bool:
        """Tells whether a tensor is a weight, as it is or reshaped."""
        return self.name(value) in self._declared and value.type.has_static_shape

    def name(self, value: ir.Value) -> str:
        return weight_table.loaded_name(before_reshapes(value)[-1]) or ""

    def declaration(self, value: ir.Value) -> ir.Operation:
        return self._declared[self.name(value)]

    def values(self, value: ir.Value) -> np.ndarray:
        return self._unit.weights.values(self.declaration(value)).reshape(value.type.shape)

    def is_exclusive(self, value: ir.Value) -> bool:
        """Tells whether a tensor is a weight with one user, so a changed copy can replace it."""
        is_own = value in self and self.name(value) not in self._shared
        return is_own and all(len(ops.users(each)) == 1 for each in before_reshapes(value))

    @property
    def has_model_scales(self) -> bool:
        return any(tags.MODEL_SCALES in each.attributes for each in self._declared.values())

    def model_scales(self, value: ir.Value) -> np.ndarray | None:
        """Returns each element's scale, if a quantized model has dequantized the weight."""
        declaration = self.declaration(value)
        if (scales := declaration.attributes.get(tags.MODEL_SCALES)) is None:
            return None
        shape = declaration.attributes["type"].value.shape
        return np.broadcast_to(np.array(scales), shape).reshape(value.type.shape)

    def load(
        self, name: str, values: np.ndarray, element: ir.Type, layout: str | None = None
    ) -> ir.Value:
        """Adds a weight, rounded to `element`."""
        declaration = self._declare(name, values, element)
        if layout:
            attributes.put(declaration, tags.LAYOUT, layout)
        return weight_table.load_weight(declaration)

    def assign(self, op: ir.Operation, scheme: str, parameters: Mapping[str, Any]) -> None:
        """Records a scheme on an operation. Arrays among its parameters join the weight table."""
        fields, arrays = {"name": scheme}, {}
        for key, value in parameters.items():
            if isinstance(value, np.ndarray):
                element = ir.Type.parse(str(find_dtype(value.dtype)))
                arrays[key] = ops.symbol_name(
                    self._declare(f"chosen.{key}.{len(self._declared)}", value, element)
                )
            else:
                fields[key] = value
        attributes.put(op, tags.SCHEME, {**fields, "arrays": arrays})

    def assignment(self, op: ir.Operation) -> dict[str, Any]:
        """Returns the parameters that `assign` has recorded, with the scheme's `name`, if any."""
        fields = attributes.get(op, tags.SCHEME) or {}
        arrays = fields.pop("arrays", {}).items()
        return fields | {key: self._unit.weights.values(self._declared[x]) for key, x in arrays}

    def drop_unused(self) -> None:
        """Erases dead code, and the weights that neither a load nor a live assignment names."""
        ops.erase_unused(self._unit.op)
        loads = ops.walk(self._unit.op, "util.global.load")
        used = self._declared.keys() & {weight_table.loaded_name(op.result) for op in loads}
        schemes = filter(None, [attributes.get(self._declared[x], tags.SCHEME) for x in used])
        used.update(name for each in schemes for name in each["arrays"].values())
        for name in self._declared.keys() - used:
            self._unit.weights.remove(self._declared.pop(name))

    def arranged(self, operand: Operand, loops: Axes, of: np.ndarray | None = None) -> np.ndarray:
        """Gives a weight, or an array `of` its shape, an axis for each loop, even if unused."""
        values, moving = (
            (self.values(operand.value) if of is None else of).squeeze(),
            operand.moving,
        )
        values = values.transpose([moving.index(loop) for loop in loops if loop in moving])
        return np.expand_dims(values, [at for at, loop in enumerate(loops) if loop not in moving])

    def _declare(self, name: str, values: np.ndarray, element: ir.Type) -> ir.Operation:
        table, of = self._unit.weights, tensors.tensor_type(values.shape, element)
        values = table.spill.keep(values.astype(DTYPES[str(element)].numpy, copy=False))
        declaration = table.declare(self._unit.op, name, of, values)
        self._declared[ops.symbol_name(declaration)] = declaration
        return declaration


def _shared_weights(unit: Unit) -> set[str | None]:
    """Names the weights that several entry points load."""
    if len(entries := unit.entries) < 2:
        return set()
    loads = (ops.walk(each, "util.global.load") for each in entries.values())
    counts = Counter(
        x for each in loads for x in {weight_table.loaded_name(op.result) for op in each}
    )
    return {name for name, count in counts.items() if count > 1}
