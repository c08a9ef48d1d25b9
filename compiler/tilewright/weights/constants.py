"""The weights, as a pass that computes new ones from them sees them."""

from collections import Counter

import numpy as np

from tilewright.core import weight_table
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.structured import Axes, Operand
from tilewright.patterns.views import before_reshapes
from tilewright_runtime.dtypes import DTYPES


class Constants:
    def __init__(self, unit: Unit) -> None:
        self._unit, self._declared = unit, weight_table.declarations(unit.op)
        self._shared = _shared_weights(unit)

    def __contains__(self, value: ir.Value) -> bool:
        """Whether it is a weight, as it is or reshaped."""
        return self.name(value) in self._declared and value.type.has_static_shape

    def name(self, value: ir.Value) -> str:
        return weight_table.loaded_name(before_reshapes(value)[-1]) or ""

    def declaration(self, value: ir.Value) -> ir.Operation:
        return self._declared[self.name(value)]

    def values(self, value: ir.Value) -> np.ndarray:
        return self._unit.weights.values(self.declaration(value)).reshape(value.type.shape)

    def is_exclusive(self, value: ir.Value) -> bool:
        """Whether it is a weight with one user, so that a changed copy takes its place."""
        is_own = value in self and self.name(value) not in self._shared
        return is_own and all(len(ops.users(each)) == 1 for each in before_reshapes(value))

    def load(
        self, name: str, values: np.ndarray, element: ir.Type, layout: str | None = None
    ) -> ir.Value:
        """Adds a weight, rounded to `element`."""
        values = self._unit.weights.spill.keep(
            values.astype(DTYPES[str(element)].numpy, copy=False)
        )
        of = tensors.tensor_type(values.shape, element)
        declaration = self._unit.weights.declare(self._unit.op, name, of, values)
        self._declared[ops.symbol_name(declaration)] = declaration
        if layout:
            attributes.put(declaration, tags.LAYOUT, layout)
        return weight_table.load_weight(declaration)

    def drop_unused(self) -> None:
        ops.erase_unused(self._unit.op)
        loads = ops.walk(self._unit.op, "util.global.load")
        for name in self._declared.keys() - {weight_table.loaded_name(op.result) for op in loads}:
            self._unit.weights.remove(self._declared.pop(name))

    def arranged(self, operand: Operand, loops: Axes) -> np.ndarray:
        """A weight with one axis for each loop, of size 1 where it does not follow that loop."""
        values, moving = self.values(operand.value).squeeze(), operand.moving
        values = values.transpose([moving.index(loop) for loop in loops if loop in moving])
        return np.expand_dims(values, [at for at, loop in enumerate(loops) if loop not in moving])


def _shared_weights(unit: Unit) -> set[str | None]:
    """Those that several entry points load."""
    if len(entries := unit.entries) < 2:
        return set()
    loads = (ops.walk(each, "util.global.load") for each in entries.values())
    counts = Counter(
        x for each in loads for x in {weight_table.loaded_name(op.result) for op in each}
    )
    return {name for name, count in counts.items() if count > 1}
