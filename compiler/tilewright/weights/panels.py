"""A weight in panels of 16 rows: how it is made, and how one element is read from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.mlir import attributes, ir, ops, tags, tensor, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Operand, convert_float, generic
from tilewright.patterns.primitive import loop_index
from tilewright.weights.constants import Constants
from tilewright.weights.integer_formats import GROUP, IntegerFormat
from tilewright.weights.uses import hoisted

Groups = list[list[int]]
"""A tensor's axes for the batch, if there is one, for the rows and for K."""


@dataclass(frozen=True)
class Panels:
    """Floats as `[batch, panel, K / together, row, together]`, where the batch is optional."""

    values: ir.Value

    @staticmethod
    def make(constants: Constants, weight: ir.Value, groups: Groups, of: ir.Type) -> "Panels":
        *_, width, together = of.shape
        packed = _in_panels(_as_matrices(constants.values(weight), groups), width, together)
        name, layout = f"{constants.name(weight)}.packed", f"panels of {width}, from {weight.type}"
        return Panels(constants.load(name, packed.reshape(of.shape), of.element_type, layout))

    def near(self, user: ir.Operation) -> "Panels":
        return Panels(hoisted(self.values, user))

    def tiles(self, _of: ir.Type) -> ir.Value:
        return self.values

    def element(self, batch: Index, row: Index, k: Index) -> ir.Value:
        *_, width, together = self.values.type.shape
        position = [batch, row // width, k // together, row % width, k % together]
        return _read(self.values, position[-self.values.type.rank :])


@dataclass(frozen=True)
class QuantizedPanels:
    """Words and scales, each as `[batch, panel, along K, row]`."""

    words: ir.Value
    scales: ir.Value
    int_format: IntegerFormat

    @staticmethod
    def make(
        constants: Constants,
        weight: ir.Value,
        groups: Groups,
        width: int,
        int_format: IntegerFormat,
        encoded: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "QuantizedPanels":
        """Encodes the weight, unless calibration has `encoded` it already, and packs it."""
        matrices, name = _as_matrices(constants.values(weight), groups), constants.name(weight)
        encoded = encoded or int_format.encode(matrices.reshape(-1, matrices.shape[2]))
        words, scales = (
            _in_panels(each.reshape(*matrices.shape[:2], -1), width, 1)[..., 0] for each in encoded
        )
        layout = f"int{int_format.bits} in panels of {width}, from {weight.type}"
        return QuantizedPanels(
            constants.load(f"{name}.codes", words, integer(32), layout),
            constants.load(f"{name}.scales", scales, ir.BF16Type.get(), f"one for each {GROUP}"),
            int_format,
        )

    @staticmethod
    def behind(tiles: ir.Value) -> "QuantizedPanels | None":
        """Recovers the panels from the result of the method `tiles`."""
        op = ops.producer(tiles)
        if op is None or tags.DECODES not in op.attributes:
            return None
        words, scales = (each.operands[0] for each in ops.walk(op, "tensor.extract"))
        return QuantizedPanels(words, scales, IntegerFormat(attributes.get(op, tags.DECODES)))

    def near(self, user: ir.Operation) -> "QuantizedPanels":
        return replace(self, words=hoisted(self.words, user), scales=hoisted(self.scales, user))

    def tiles(self, of: ir.Type) -> ir.Value:
        """Builds the decoded tiles that an mmt4d reads. Its kernel reads the integers instead."""

        def decode(_old: ir.Value) -> ir.Value:
            *batch, panel, k, row, _ = (Index(loop_index(axis)) for axis in range(of.rank))
            value = self.element(sum(batch, Index(0)), panel * of.shape[-2] + row, k)
            return convert_float(value, of.element_type)

        blank = tensors.empty(list(map(Index, of.shape)), of.element_type)
        decoded = generic([], Operand(blank, tuple(range(of.rank))), decode)
        attributes.put(decoded.owner, tags.DECODES, self.int_format.bits)
        return decoded

    def element(self, batch: Index, row: Index, k: Index) -> ir.Value:
        int_format, width, f32 = self.int_format, self.words.type.shape[-1], ir.F32Type.get()
        word, scale = (
            Scalar(_read(each, [batch, row // width, k // count, row % width]))
            for each, count in ((self.words, int_format.per_word), (self.scales, GROUP))
        )
        shift = Scalar.of_index(k % int_format.per_word * int_format.bits).to(word.type)
        code = (word >> shift & 2 * int_format.zero - 1) - int_format.zero
        return (code.to(f32) * scale.to(f32)).value


def matrix_indices(
    indices: Sequence[ir.Value], shape: Sequence[int], groups: Groups
) -> list[Index]:
    """Returns the batch, the row and the position along K of an element of the weight."""
    position = []
    for group in [[], *groups][-3:]:
        position.append(Index(0))
        for axis in group:
            position[-1] = position[-1] * shape[axis] + Index(indices[axis])
    return position


def _read(source: ir.Value, position: Sequence[Index]) -> ir.Value:
    return tensor.extract(source, [each.value for each in position])


def _as_matrices(values: np.ndarray, groups: Groups) -> np.ndarray:
    """Rearranges a weight as [batch, rows, K]."""
    order = [axis for group in groups for axis in group]
    units = [axis for axis in range(values.ndim) if axis not in order]
    *_, rows, depth = (math.prod(values.shape[axis] for axis in group) for group in groups)
    return values.transpose([*order, *units]).reshape(-1, rows, depth)


def _in_panels(matrices: np.ndarray, width: int, together: int) -> np.ndarray:
    """Packs [batch, rows, K] as [batch, panel, K / together, row, together], padding with zeros."""
    count, rows, depth = matrices.shape
    steps, (whole, rest) = (depth // together, together), divmod(rows, width)
    panels = np.zeros((count, whole + bool(rest), steps[0], width, together), matrices.dtype)
    by_row = panels.swapaxes(2, 3)
    by_row[:, :whole] = matrices[:, : whole * width].reshape(count, whole, width, *steps)
    if rest:
        by_row[:, whole, :rest] = matrices[:, whole * width :].reshape(count, rest, *steps)
    return panels
