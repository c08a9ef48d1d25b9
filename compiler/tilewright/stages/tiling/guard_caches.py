"""Lets attention skip the masked slots of a cache in the state, by tracking what is written to it.

    %keys = iree_linalg_ext.scatter ins(%new, %rows) outs(%cache)
    %logits = linalg.generic ins(%mask, %scores)

becomes

    %keys = iree_linalg_ext.scatter ins(%new, %rows) outs(%cache)
    %largest = max(%largest_so_far, max(abs(%keys[%rows])))
    %logits = linalg.generic {tilewright.guarded} ins(%mask, %scores, %largest)

A masked slot counts if it holds an extreme value (see `analysis.masked_keys`), and looking for one
would take a decoding step as long as using the slot. So the state gains one number, the largest
magnitude written to any such cache, and the kernel skips while that is not extreme.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.masked_keys import EXTREME, GUARDED, exposed_operands
from tilewright.core.constants import Constants
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, ir, ops, tensor, tensors
from tilewright.mlir.attention import Attention
from tilewright.mlir.primitive import loop_index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.scatters import Scatter, as_scatter
from tilewright.mlir.structured import Operand, as_elementwise, as_structured, generic, rebuild
from tilewright.mlir.views import viewed
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.signature import INITIAL_STATE, Signature, TensorSpec

_LARGEST = TensorSpec("(largest cached value)", DTYPES["f32"], ())


def guard_caches(unit: Unit, _options: Options) -> None:
    signatures = unit.signatures
    if not any(each.in_place for each in signatures.values()) or Affinities(unit.op).is_split:
        return
    entries = [_Entry(function, signatures[name]) for name, function in unit.entries.items()]
    initial = ir.SymbolTable(unit.op)[INITIAL_STATE].operation
    constants, zeroed = Constants(unit), entries[0].signature.zeroed

    def can_track(part: int | None) -> bool:
        if part is None or not all(entry.only_scatters_to(part) for entry in entries):
            return False
        return part in zeroed or _is_moderate(_source(ops.returned(initial)[part]), constants)

    readers = [(op, parts) for entry in entries for op, parts in entry.readers()]
    caches = {x for x in {part for _, parts in readers for part in parts} if can_track(x)}
    guarded = {op.modifiers[-1]: parts for op, parts in readers if parts <= caches}
    if not guarded:
        return
    for entry in entries:
        entry.track(set().union(*guarded.values()), guarded)
    with ops.before(ops.terminator(ops.body(initial))):
        zero = _zero()
    ops.set_returned(initial, [*ops.returned(initial), zero])
    unit.signatures = {name: _with_largest(each) for name, each in signatures.items()}


class _Entry:
    def __init__(self, function: ir.Operation, signature: Signature) -> None:
        self.function, self.signature, self._body = function, signature, ops.body(function)
        self._state = list(self._body.arguments)[len(signature.inputs) :]
        self._first_final = len(signature.results) - len(signature.state)

    def part_of(self, value: ir.Value) -> int | None:
        """The position in the state of the buffer whose elements the tensor has."""
        source = _source(value)
        return self._state.index(source) if source in self._state else None

    def only_scatters_to(self, part: int) -> bool:
        final = ops.returned(self.function)[self._first_final + part]
        return part in self.signature.in_place or final == self._state[part]

    def readers(self) -> list[tuple[Attention, set[int | None]]]:
        """Each attention whose masked keys count, with the parts that hold its keys and values."""
        found = [
            (op, {self.part_of(x.value) for x in exposed_operands(op) if x is not op.query})
            for op in scheduled_attention(self.function)
        ]
        return [(op, parts) for op, parts in found if parts and op.weighing.op.block == self._body]

    def track(self, caches: Collection[int | None], guarded: Collection[ir.Operation]) -> None:
        """Threads the largest magnitude through the function, and hands it to the guarded."""
        largest = self._body.add_argument(
            tensors.tensor_type([], ir.F32Type.get()), self.function.location
        )
        # Rows are read back as late as possible, so that keys and values still share a dispatch.
        unread: dict[int | None, Scatter] = {}
        for op in ops.operations(self._body):
            scatter = as_scatter(op)
            part = self.part_of(scatter.target) if scatter else None
            with ops.before(op):
                if op in guarded or part in unread or op == ops.terminator(self._body):
                    largest, unread = _raised(largest, list(unread.values())), {}
                if op in guarded:
                    _attach(largest, op)
            if scatter and part in caches:
                unread[part] = scatter
        ops.set_returned(self.function, [*ops.returned(self.function), largest])


def _source(value: ir.Value) -> ir.Value:
    """Sees through views, lookups, widening and scatters to the tensor that holds the elements."""
    while True:
        op = ops.producer(value)
        if scatter := as_scatter(op):
            value = scatter.target
        elif (earlier := viewed(op) or _copied(op)) is not None:
            value = earlier
        else:
            return value


def _copied(op: ir.Operation | None) -> ir.Value | None:
    """The tensor whose elements an operation widens or looks up."""
    if (copy := as_elementwise(op)) is None:
        return None
    element = ops.origin(copy.yielded, "arith.extf")
    if lookup := ops.producer(element, "tensor.extract"):
        return lookup.operands[0]
    source = copy.source(element)
    return source.value if source else None


def _is_moderate(initial: ir.Value, constants: Constants) -> bool:
    if initial not in constants:
        return False
    with np.errstate(invalid="ignore"):
        return float(np.abs(constants.values(initial)).max(initial=0)) < EXTREME


def _raised(largest: ir.Value, scatters: Sequence[Scatter]) -> ir.Value:
    """The maximum of `largest` and of the magnitudes in the rows that the scatters have written."""
    if not scatters:
        return largest
    terms = [Operand(each, ()) for each in (largest, *map(_largest_written, scatters))]
    result = Operand(tensors.empty([], ir.F32Type.get()), ())
    return generic(terms, result, lambda *x: reduce(arith.maximumf, x[:-1]))


def _largest_written(scatter: Scatter) -> ir.Value:
    """Reads the rows back, since updates with a second user would need a dispatch of their own."""
    f32, axes = ir.F32Type.get(), tuple(range(scatter.updates.type.rank))
    outer = scatter.rows.type.rank

    def magnitude(row: ir.Value, _old: ir.Value) -> ir.Value:
        place = [Scalar(row).to_index().value, *map(loop_index, axes[outer:])]
        return abs(Scalar(tensor.extract(scatter.op.result, place)).to(f32)).value

    blank = tensors.empty(tensors.shape(scatter.updates), f32)
    magnitudes = generic([Operand(scatter.rows, axes[:outer])], Operand(blank, axes), magnitude)
    return generic([Operand(magnitudes, axes)], Operand(_zero(), ()), arith.maximumf)


def _attach(largest: ir.Value, modifier: ir.Operation) -> None:
    """Adds an input that the operation's body ignores, and that its kernel reads."""
    old = as_structured(modifier)
    assert old is not None
    new = rebuild(modifier, [*old.inputs, Operand(largest, ())], old.init)
    attributes.put(new.owner, GUARDED, True)
    ops.replace(modifier, [new])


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
