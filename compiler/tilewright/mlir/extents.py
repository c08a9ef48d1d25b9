"""Sizes as products of symbols, so that two dynamic sizes can be known to be equal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from tilewright.mlir import arith, attributes, ir, ops, tensor
from tilewright.mlir.emit import Index
from tilewright.mlir.memo import query

Symbol: TypeAlias = tuple[ir.Value, int | None]
"""An unknown size: (tensor, axis) if it cannot be traced further back, or (index value, None)."""

Sizes: TypeAlias = Callable[[Symbol], Index]


@dataclass(frozen=True, eq=False)
class Extent:
    """A size as a constant factor times symbols. Equal extents have equal values in every call."""

    factor: int
    symbols: tuple[Symbol, ...] = ()

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Extent) or self.factor != other.factor:
            return False
        return self.symbols == other.symbols or Counter(self.symbols) == Counter(other.symbols)

    def __hash__(self) -> int:
        return hash((self.factor, frozenset(self.symbols))) if self.symbols else self.factor

    def __mul__(self, other: Extent) -> Extent:
        factor = self.factor * other.factor
        return Extent(factor, self.symbols + other.symbols if factor else ())

    def over(self, other: Extent) -> Extent | None:
        """Divides by `other`. Returns None unless the division is exact in every call."""
        own, others = Counter(self.symbols), Counter(other.symbols)
        if not other.factor or self.factor % other.factor or others - own:
            return None
        return Extent(self.factor // other.factor, tuple((own - others).elements()))

    def __neg__(self) -> Extent:
        return Extent(-self.factor, self.symbols)

    def __str__(self) -> str:
        return "D" if self.symbols else str(self.factor)

    def evaluate(self, sizes: Sizes) -> Index:
        return reduce(Index.__mul__, map(sizes, self.symbols), Index(self.factor))


ZERO, ONE = Extent(0), Extent(1)


def product(extents: Iterable[Extent]) -> Extent:
    return reduce(Extent.__mul__, extents, ONE)


def value_of(symbol: Symbol) -> Index:
    """Emits the symbol's value. The insertion point must be in the function that defines it."""
    value, axis = symbol
    if axis is None:
        return Index(value)
    return Index(tensor.dim(value, arith.constant(ir.IndexType.get(), axis)))


def of_index(index: ir.Value) -> Extent:
    if (number := ops.producer(index, "arith.constant")) is not None:
        return Extent(attributes.get(number, "value"))
    if (multiple := ops.producer(index, "arith.muli")) is not None:
        return product(map(of_index, multiple.operands))
    size = ops.producer(index, "tensor.dim")
    if size is not None and (axis := of_index(size.operands[1]).static) is not None:
        return of_axis(size.operands[0], axis)
    return Extent(1, ((index, None),))


def divisor(extent: Extent) -> int:
    """Returns a constant that divides the extent in every call."""
    # Looks through casts, since the frontend multiplies sizes as i64 and not as indices.

    def of(value: ir.Value) -> int:
        op = ops.producer(ops.origin(value, "arith.index_cast"), "arith.constant", "arith.muli")
        if op is None:
            return 1
        return math.prod(map(of, op.operands)) if op.operands else attributes.get(op, "value")

    return extent.factor * math.prod(of(value) for value, axis in extent.symbols if axis is None)


def of_axis(value: ir.Value, axis: int) -> Extent:
    """Returns the size of a tensor's axis, traced back through the operations that produce it."""
    while value.type.is_dynamic_dim(axis) and (op := ops.producer(value)):
        match op.name:
            case "tensor.empty":
                return mixed(value.type.shape, op.operands)[axis]
            case "tensor.expand_shape" | "flow.tensor.tie_shape":
                statics = attributes.get(op, "static_output_shape") or value.type.shape
                return mixed(statics, list(op.operands)[1:])[axis]
            case "tensor.collapse_shape":
                merged = attributes.get(op, "reassociation")[axis]
                return product(of_axis(op.operands[0], each) for each in merged)
            case "tensor.extract_slice" if op.operands[0].type.rank == value.type.rank:
                return window(op)[1][axis]
            case "tensor.cast" | "flow.tensor.clone" | "flow.tensor.transfer":
                value = op.operands[0]
            case "tensor.insert_slice" | "linalg.pack" | "linalg.unpack":
                value = op.operands[1]
            case name if name.startswith(("linalg.", "iree_linalg_ext.")):
                value = op.operands[len(op.operands) - len(op.results) + value.result_number]
            case _:
                break
    if value.type.is_dynamic_dim(axis):
        return Extent(1, ((value, axis),))
    return Extent(value.type.shape[axis])


@query
def shape_of(value: ir.Value) -> list[Extent]:
    sizes = enumerate(value.type.shape)  # a dynamic one is negative
    return [of_axis(value, axis) if size < 0 else Extent(size) for axis, size in sizes]


def mixed(statics: Iterable[int], dynamics: Iterable[ir.Value]) -> list[Extent]:
    """Merges an operation's static sizes (an attribute) with its dynamic ones (operands)."""
    remaining = iter(dynamics)
    return [
        of_index(next(remaining)) if ir.ShapedType.is_dynamic_size(each) else Extent(each)
        for each in statics
    ]


@query
def window(op: ir.Operation) -> list[list[Extent]]:
    """Returns the offsets, sizes and strides of a `tensor.extract_slice` or `insert_slice`."""
    return [
        mixed(attributes.get(op, f"static_{part}"), getattr(op.opview, part))
        for part in ("offsets", "sizes", "strides")
    ]
