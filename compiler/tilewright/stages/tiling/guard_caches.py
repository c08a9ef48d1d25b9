"""Lets attention skip the masked slots of a cache in the state, by tracking what is written to it.

    %keys = iree_linalg_ext.scatter ins(%new, %rows) outs(%cache)
    %logits = linalg.generic ins(%mask, %scores)

becomes

    %keys = iree_linalg_ext.scatter ins(%new, %rows) outs(%cache)
    %largest = max(%largest_so_far, max(abs(%keys[%rows])))
    %logits = linalg.generic {tilewright.guarded} ins(%mask, %scores, %largest)

A masked slot counts if it holds an extreme value (see `analysis.masked_keys`), and a decoding step
would take as long to search the slot as to use it. So the state gains one number, the largest
magnitude written to any such cache, and the kernels skip while that is not extreme.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.masked_keys import EXTREME, exposed_operands
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, ir, ops, tags, tensors
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, as_elementwise, as_structured, generic, rebuild
from tilewright.patterns.attention import Attention
from tilewright.patterns.primitive import loop_index, read
from tilewright.patterns.scatters import Scatter, as_scatter, storage_of
from tilewright.patterns.views import viewed
from tilewright.weights.constants import Constants
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.format.signature import INITIAL_STATE, Signature, TensorSpec

_LARGEST = TensorSpec("(largest cached value)", DTYPES["f32"], ())

_Part = int | None
"""A position in the state, or None for a tensor that lies elsewhere."""


def guard_caches(unit: Unit, _options: Options) -> None:
    signatures = unit.signatures
    # The caches of a program with two devices may lie on both, and the number only on one.
    if not any(each.in_place for each in signatures.values()) or Affinities(unit.op).is_split:
        return
    entries = [_Entry(function, signatures[name]) for name, function in unit.entries.items()]
    initial, constants = ir.SymbolTable(unit.op)[INITIAL_STATE].operation, Constants(unit)

    def can_track(part: _Part) -> bool:
        if part is None or not all(entry.only_scatters_to(part) for entry in entries):
            return False
        first_value = _source(ops.returned(initial)[part])
        return part in entries[0].signature.zeroed or _is_moderate(first_value, constants)

    guarded, caches = dict[ir.Operation, Attention](), set[_Part]()
    for op, parts in (reader for entry in entries for reader in entry.readers()):
        if all(map(can_track, parts - caches)):
            guarded[op.value_product.op], caches = op, caches | parts
    if not guarded:
        return
    for entry in entries:
        entry.track(caches, guarded)
    with ops.before(ops.terminator(ops.body(initial))):
        zero = _zero()
    ops.set_returned(initial, [*ops.returned(initial), zero])
    unit.signatures = {name: _with_largest(each) for name, each in signatures.items()}


class _Entry:
    """An entry point, and the versions of the state in it."""

    def __init__(self, function: ir.Operation, signature: Signature) -> None:
        self.function, self.signature, self._body = function, signature, ops.body(function)
        self._state = list(self._body.arguments)[len(signature.inputs) :]
        self._finals = ops.returned(function)[-len(signature.state) :]

    def only_scatters_to(self, part: int) -> bool:
        return part in self.signature.in_place or self._finals[part] == self._state[part]

    def readers(self) -> list[tuple[Attention, set[_Part]]]:
        """Lists each attention whose masked keys count, with the parts that hold those."""
        found = [
            (op, {self._part_of(x.value) for x in exposed_operands(op) if x is not op.query})
            for op in scheduled_attention(self.function)
        ]
        return [
            (op, parts) for op, parts in found if parts and op.value_product.op.block == self._body
        ]

    def track(self, caches: Collection[_Part], guarded: Mapping[ir.Operation, Attention]) -> None:
        """Threads the largest magnitude through the function, and hands it to each attention."""
        scalar, end = tensors.tensor_type([], ir.F32Type.get()), ops.terminator(self._body)
        largest = self._body.add_argument(scalar, self.function.location)
        # Rows are read back as late as possible, so that keys and values still share a dispatch,
        # but before the next write to their cache, which IREE would otherwise copy.
        unread: dict[_Part, Scatter] = {}
        for op in ops.operations(self._body):
            scatter = as_scatter(op)
            part = self._part_of(scatter.target) if scatter else None
            if op in guarded or part in unread or op == end:
                with ops.before(op):
                    largest, unread = _raised(largest, list(unread.values())), {}
            if op in guarded:
                _attach(largest, guarded[op])
            if scatter and part in caches:
                unread[part] = scatter
        ops.set_returned(self.function, [*ops.returned(self.function), largest])

    def _part_of(self, value: ir.Value) -> _Part:
        source = _source(value)
        return self._state.index(source) if source in self._state else None


def _source(value: ir.Value) -> ir.Value:
    """Sees through views, lookups, widening and scatters to the tensor that holds the elements."""
    while True:
        op = ops.producer(value := storage_of(value))
        if scatter := as_scatter(op):
            value = scatter.target
        elif (earlier := viewed(op) or _copied(op)) is not None:
            value = earlier
        else:
            return value


def _copied(op: ir.Operation | None) -> ir.Value | None:
    """Returns the tensor whose elements an operation widens or looks up."""
    if (copy := as_elementwise(op)) is None:
        return None
    element = ops.origin(copy.yielded, "arith.extf")
    if lookup := ops.producer(element, "tensor.extract"):
        return lookup.operands[0]
    source = copy.source(element)
    return source.value if source else None


def _is_moderate(value: ir.Value, constants: Constants) -> bool:
    if value not in constants:
        return False
    with np.errstate(invalid="ignore"):
        return float(np.abs(constants.values(value)).max(initial=0)) < EXTREME


def _raised(largest: ir.Value, scatters: Sequence[Scatter]) -> ir.Value:
    """Builds the maximum of `largest` and of the magnitudes in the rows that scatters wrote."""
    if not scatters:
        return largest
    terms = [Operand(each, ()) for each in (largest, *map(_largest_written, scatters))]
    result = Operand(tensors.empty([], ir.F32Type.get()), ())
    return generic(terms, result, lambda *x: reduce(arith.maximumf, x[:-1]))


def _largest_written(scatter: Scatter) -> ir.Value:
    """Reduces the rows from the cache, since updates with a second user would need a dispatch."""
    f32, axes = ir.F32Type.get(), tuple(range(scatter.updates.type.rank))
    outer = scatter.rows.type.rank

    def magnitude(row: ir.Value, _old: ir.Value) -> ir.Value:
        indices = [Scalar(row).to_index().value, *map(loop_index, axes[outer:])]
        return abs(read(scatter.op.result, indices).to(f32)).value

    blank = tensors.empty(tensors.shape(scatter.updates), f32)
    magnitudes = generic([Operand(scatter.rows, axes[:outer])], Operand(blank, axes), magnitude)
    largest = generic([Operand(magnitudes, axes)], Operand(_zero(), ()), arith.maximumf)
    combiner = ops.operations(ops.body(largest.owner))[0]
    combiner.attributes[tags.SHORT_IN_PRACTICE] = ir.UnitAttr.get()
    return largest


def _attach(largest: ir.Value, op: Attention) -> None:
    """Gives the last modifier an input that its body ignores, and that the kernel reads.

    The values may be written after the softmax, so that first moves down to the product with them.
    """
    last = as_structured(op.modifiers[-1])
    assert last is not None
    for each in (last.op, *op.softmax):
        each.move_before(op.value_product.op)
    with ops.before(last.op):
        logits = rebuild(last.op, [*last.inputs, Operand(largest, ())], last.init)
    attributes.put(logits.owner, tags.GUARDED, True)
    ops.replace(last.op, [logits])


def _zero() -> ir.Value:
    return tensors.zeros([], ir.F32Type.get())


def _with_largest(signature: Signature) -> Signature:
    part = len(signature.state)
    return replace(
        signature,
        state=(*signature.state, _LARGEST),
        updates=(*signature.updates, len(signature.inputs) + part),
        zeroed=(*signature.zeroed, part),
    )
