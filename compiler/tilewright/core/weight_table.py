"""The weight table. The IR names each constant; its values stay here until the link stage."""

import os
import re
from pathlib import Path

import numpy as np

from tilewright.core.spill import Spill
from tilewright.mlir import ir, ops, tags, util
from tilewright_runtime import CompileError
from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.system.files import replacing

_SCOPE, _ATTACHED = "model", "attached:"
_REFERENCE = f'#flow.parameter.named<"{_SCOPE}"::'


class WeightTable:
    """Arrays by the name of their `util.global`. On disk it is an IREE parameter archive."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self.stored_at: Path | None = None
        """A file that holds the table as it is now."""
        self.spill = Spill()

    def __len__(self) -> int:
        return len(self._arrays)

    def declare(
        self, module: ir.Operation, name: str, tensor_type: ir.Type, values: np.ndarray
    ) -> ir.Operation:
        """Adds a weight and its global, under `name` or a free name close to it."""
        stem = symbol = re.sub(r"[^A-Za-z0-9_.]", "_", name)
        symbols, copies = ir.SymbolTable(module), 1
        while symbol in symbols or symbol in self._arrays:
            copies += 1
            symbol = f"{stem}_{copies}"
        self._arrays[symbol] = values
        self.stored_at = None
        reference = ir.Attribute.parse(f'{_REFERENCE}"{symbol}"> : {tensor_type}')
        with ir.InsertionPoint.at_block_begin(ops.body(module)):
            return util.GlobalOp(
                symbol,
                ir.TypeAttr.get(tensor_type),
                sym_visibility="private",
                initial_value=reference,
            ).operation

    def copy(self) -> "WeightTable":
        """Returns a table with the same arrays, which no pass changes, and no attachments."""
        table = WeightTable()
        table._arrays = {k: x for k, x in self._arrays.items() if not k.startswith(_ATTACHED)}
        return table

    def attach(self, name: str, contents: bytes) -> None:
        """Adds a file that the program carries but never reads, such as a tokenizer."""
        self._arrays[_ATTACHED + name] = np.frombuffer(contents, np.uint8)
        self.stored_at = None

    @property
    def attachments(self) -> dict[str, bytes]:
        return {
            name.removeprefix(_ATTACHED): array.tobytes()
            for name, array in self._arrays.items()
            if name.startswith(_ATTACHED)
        }

    def remove(self, declaration: ir.Operation) -> None:
        self._arrays.pop(_key(declaration), None)
        self.stored_at = None
        declaration.erase()

    def values(self, declaration: ir.Operation) -> np.ndarray:
        name, tensor_type = _key(declaration), declaration.attributes["type"].value
        if name not in self._arrays:
            raise CompileError(f"the weight table has no values for @{name}")
        array, dtype = self._arrays[name], DTYPES[str(tensor_type.element_type)].numpy
        if array.nbytes != np.prod(tensor_type.shape) * dtype.itemsize:
            raise CompileError(
                f"the weight table has {array.nbytes} bytes for @{name}, which is a {tensor_type}"
            )
        return array.view(dtype).reshape(tensor_type.shape)

    def detach(self) -> None:
        """Copies the arrays that are still a large model's own, so that it can be freed."""
        for name, array in self._arrays.items() if self.spill.is_in_use else ():
            if self.spill.range_of(array) is None:
                kept = self.spill.keep(array)
                self._arrays[name] = array.copy() if kept is array else kept

    def save(self, path: Path) -> None:
        index = hal.ParameterIndex()
        for name, array in self._arrays.items():
            index.add_buffer(name, as_bytes(array))
        with replacing(path) as draft:
            index.create_archive_file(os.fspath(draft))
        self.stored_at = path

    def load(self, path: Path) -> None:
        if not path.is_file():
            raise CompileError(f"the IR's weight table {path} is missing; keep the two together")
        index = hal.ParameterIndex()
        try:
            index.load(os.fspath(path), format="irpa")
        except (RuntimeError, ValueError, IndexError) as error:
            raise CompileError(f"the weight table {path} is damaged") from error
        for name, entry in index.items():
            self._arrays[name] = self.spill.keep(np.array(entry.file_view, np.uint8))


def _key(declaration: ir.Operation) -> str:
    """Returns the name in the table, which stays the same when IREE renames the global."""
    return str(declaration.attributes["initial_value"]).removeprefix(_REFERENCE).split('"')[1]


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def declarations(module: ir.Operation) -> dict[str, ir.Operation]:
    """Finds the immutable globals whose values are in the weight table, by name."""
    return {
        ops.symbol_name(op): op
        for op in ops.operations(ops.body(module))
        if op.name == "util.global"
        and "is_mutable" not in op.attributes
        and "initial_value" in op.attributes
        and str(op.attributes["initial_value"]).startswith(_REFERENCE)
    }


def record_model_scales(declaration: ir.Operation, scales: np.ndarray) -> None:
    """Records the scales that a weight was dequantized by. They must broadcast to its shape."""
    for axis in range(scales.ndim):
        first = scales.take([0], axis)
        scales = first if (scales == first).all() else scales
    values = np.ascontiguousarray(scales, np.float32)
    declaration.attributes[tags.MODEL_SCALES] = ir.DenseElementsAttr.get(values)


def load_weight(declaration: ir.Operation) -> ir.Value:
    tensor_type = declaration.attributes["type"].value
    return util.global_load(tensor_type, ops.symbol_name(declaration), is_immutable=True)


def loaded_name(value: ir.Value) -> str | None:
    """Returns the name of the global that `value` is a load of."""
    load = ops.producer(value, "util.global.load")
    return None if load is None else load.attributes["global"].value
