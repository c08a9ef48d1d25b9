"""Builders and readers for IREE's scan and top-k operations, which have no Python bindings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.mlir import attributes, ir, linalg, tags, tensors
from tilewright.mlir.attributes import to_attribute
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer

SCAN, TOP_K = "iree_linalg_ext.scan", "iree_linalg_ext.topk"

Combine: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]


@dataclass(frozen=True)
class Scan:
    """An inclusive scan: the running totals along an axis."""

    op: ir.Operation
    axis: int
    source: ir.Value
    neutral: ir.Value
    """The initial totals: a tensor of the combiner's identity, without the scanned axis."""
    result: ir.Value


@dataclass(frozen=True)
class TopK:
    """A selection of the smallest integer keys of each row, in ascending order and stable.

    A sort is the case that keeps all the keys.
    """

    op: ir.Operation
    keys: ir.Value
    indices: ir.Value
    """The result: the position of each selected key in its row, as i32."""


def as_scan(op: ir.Operation) -> Scan | None:
    if op.name != SCAN or tags.OPERATOR_NAME not in op.attributes:
        return None
    return Scan(op, attributes.get(op, "dimension"), op.operands[0], op.operands[2], op.results[0])


def as_top_k(op: ir.Operation) -> TopK | None:
    return TopK(op, op.operands[0], op.results[1]) if op.name == TOP_K else None


def build_scan(
    name: str, source: ir.Value, axis: int, neutral: ir.Value, combine: Combine
) -> ir.Value:
    sizes, element = tensors.shape(source), tensors.element_type(source)
    totals = linalg.fill(
        neutral, outs=[tensors.empty([*sizes[:axis], *sizes[axis + 1 :]], element)]
    )
    settings = {"dimension": to_attribute(axis), "inclusive": to_attribute(True)}
    op = build(SCAN, [source], [tensors.empty(sizes, element), totals], settings, combine)
    attributes.put(op, tags.OPERATOR_NAME, name)
    return op.results[0]


def build_top_k(keys: ir.Value, sizes: Sequence[Index]) -> ir.Value:
    """Returns the positions of each row's smallest keys. `sizes` is the result's shape."""
    # The outputs start as the largest integers, so that every real element displaces them.
    largest = (
        Scalar.constant(2 ** (of.width - 1) - 1, of).value
        for of in (tensors.element_type(keys), integer(32))
    )
    outputs = [linalg.fill(x, outs=[tensors.empty(sizes, x.type)]) for x in largest]
    settings = {"dimension": to_attribute(1)}
    op = build(TOP_K, [keys], outputs, settings, lambda a, b: (Scalar(a) < Scalar(b)).value)
    return op.results[1]


def build(
    name: str,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    settings: dict[str, ir.Attribute],
    body: Combine,
) -> ir.Operation:
    """Creates an `iree_linalg_ext` operation whose region applies `body` to two elements."""
    types = [each.type for each in outputs]
    op = ir.Operation.create(name, types, [*inputs, *outputs], settings, regions=1)
    block = op.regions[0].blocks.append(*[types[0].element_type] * 2)
    with ir.InsertionPoint(block):
        ir.Operation.create("iree_linalg_ext.yield", operands=[body(*block.arguments)])
    return op
