"""Lets the writes to a program's state happen in place, by running every check before them.

    %new = iree_linalg_ext.scatter ins(%keys, %rows) outs(%cache)
    ...
    %failed = linalg.generic ins(%positions) { out of range }

becomes

    %failed = linalg.generic ins(%positions) { out of range }
    %passed = linalg.generic ins(%failed) { not }
    %new = iree_linalg_ext.scatter ins(%keys, %rows, %passed) outs(%cache)

The host still reads the flag once, at the end. If a check depends on a write, it cannot come
first, and the writes go to copies, unless the module's state is marked as a mere cache.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, extents, ir, ops, tags, tensors
from tilewright.mlir.extents import ZERO, shape_of
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Operand, generic
from tilewright.patterns.primitive import position
from tilewright.patterns.scatters import SCATTER, as_scatter, build_scatter
from tilewright.patterns.views import RESHAPES, is_block
from tilewright_runtime.format.signature import Signature

_INSERT = "tensor.insert_slice"


def guard_writes(unit: Unit, _options: Options) -> None:
    is_cache = tags.STATE_IS_CACHE in unit.op.attributes
    if signatures := unit.signatures:
        unit.signatures = {
            name: replace(each, in_place=_guard(ops.body(unit.entries[name]), each, is_cache))
            for name, each in signatures.items()
        }


def _guard(body: ir.Block, signature: Signature, is_cache: bool) -> tuple[int, ...]:
    """Gates the writes on the checks, and returns which parts of the state are then in place."""
    if not signature.state:
        return ()
    first = len(signature.inputs)
    finals = list(ops.terminator(body).operands)[len(signature.outputs) :]
    histories = {
        at - first: history
        for at, final in zip(signature.updates, finals, strict=True)
        if at >= first and (history := _history(body.arguments[at], final))
    }
    scatters = {op for history in histories.values() for op in history}
    checks = ops.walk(body.owner, "cf.assert")
    if is_cache:
        late = _after(scatters, body) if scatters & _needed_by(checks, body) else set()
        checks = [each for each in checks if each.block == body and each not in late]
    if not scatters or scatters & _needed_by(checks, body) or any(x.block != body for x in checks):
        return ()
    passed = None
    if checks:
        with ops.before(checks[-1]):
            passed = _all_hold([each.operands[0] for each in checks])
        needed = {passed.owner.operation, *_needed_by([passed.owner.operation], body)}
        start = next(op for op in ops.operations(body) if op in scatters)
        for op in ops.operations(body):
            if op in needed and start.is_before_in_block(op):
                op.move_before(start)
    for op in [op for op in ops.operations(body) if op in scatters]:
        with ops.before(op):
            ops.replace(op, [_guarded(op, passed)])
    return tuple(histories)


def _history(initial: ir.Value, final: ir.Value) -> list[ir.Operation]:
    """Lists the writes that turn `initial` into `final`, last first. Returns none if another kind
    of operation intervenes, or if some version of the tensor has another writer."""
    history, value = [], ops.origin(final, *RESHAPES)
    while value != initial:
        op = ops.producer(value)
        if op is None or not (as_scatter(op) or (op.name == _INSERT and is_block(op))):
            return []
        history.append(op)
        value = ops.origin(_target(op), *RESHAPES)
    versions = [initial, *(op.result for op in history)]
    return history if all(op in history for x in versions for op in _writers(x)) else []


def _target(op: ir.Operation) -> ir.Value:
    return op.operands[1 if op.name == _INSERT else len(op.operands) - 1]


def _writers(value: ir.Value) -> Iterator[ir.Operation]:
    for user in ops.users(value):
        if user.name in (*RESHAPES, "tensor.extract_slice", "flow.tensor.clone"):
            yield from _writers(user.result)
        elif user.name in (_INSERT, SCATTER) and _target(user) == value:
            yield user


def _needed_by(users: Sequence[ir.Operation], block: ir.Block) -> set[ir.Operation]:
    found, pending = set(), list(users)
    while pending:
        for op in filter(None, map(ops.producer, ops.all_operands(pending.pop()))):
            if op not in found and op.block == block:
                found.add(op)
                pending.append(op)
    return found


def _after(sources: set[ir.Operation], block: ir.Block) -> set[ir.Operation]:
    """Returns the sources and all the operations that depend on them."""
    found = set(sources)
    for op in ops.operations(block):
        if any(ops.producer(each) in found for each in ops.all_operands(op)):
            found.add(op)
    return found


def _all_hold(conditions: Sequence[ir.Value]) -> ir.Value:
    """Builds a boolean tensor of rank 0 that is true if all conditions hold. The host's scalar
    arithmetic is cloned into its body, so that a kernel can compute it without the host."""
    mapping: dict[ir.Value, ir.Value] = {}
    steps: dict[ir.Operation, None] = {}
    numbers: dict[ir.Value, Operand] = {}

    def visit(value: ir.Value) -> None:
        op = ops.producer(value)
        if op is not None and op.name == "tensor.extract" and len(op.operands) == 1:
            numbers[value] = Operand(op.operands[0], ())
        elif op is not None and op.name.startswith(("arith.", "math.")) and op not in steps:
            for operand in op.operands:
                visit(operand)
            steps[op] = None

    def compute(*elements: ir.Value) -> ir.Value:
        mapping.update(zip(numbers, elements, strict=False))
        for op in steps:
            ops.clone(op, mapping)
        return reduce(arith.andi, (mapping.get(each, each) for each in conditions))

    for each in conditions:
        visit(each)
    return generic(list(numbers.values()), Operand(tensors.empty([], integer(1)), ()), compute)


def _guarded(op: ir.Operation, passed: ir.Value | None) -> ir.Value:
    def gate(rows: ir.Value) -> ir.Value | None:
        if passed is None:
            return None
        result = tensors.empty(tensors.shape(rows), integer(1))
        axes = tuple(range(rows.type.rank))
        return generic([Operand(passed, ())], Operand(result, axes), lambda x, _: x)

    if scatter := as_scatter(op):
        rows = scatter.rows
        return build_scatter(scatter.target, rows, scatter.updates, gate(rows), scatter.combine)
    part, whole = op.operands[0], op.operands[1]
    rows, sizes = _rows_of(op), tensors.shape(whole)
    counts = [rows.type.rank, *[1] * (whole.type.rank - rows.type.rank)]
    table = build_scatter(tensors.merge_axes(whole, counts), rows, part, gate(rows))
    return tensors.split_axes(table, [sizes[: counts[0]], *([x] for x in sizes[counts[0] :])])


def _rows_of(insertion: ir.Operation) -> ir.Value:
    """Builds the indices of the rows that an `insert_slice` writes, where a row is made of the
    trailing axes that it writes whole."""
    part, shape = insertion.operands[0], shape_of(insertion.result)
    offsets, lengths, _ = extents.window(insertion)
    partial = [at for at, size in enumerate(shape) if (offsets[at], lengths[at]) != (ZERO, size)]
    axes = tuple(range(max(partial, default=0) + 1))
    starts = [Scalar.of_index(offsets[axis].evaluate(extents.value_of)) for axis in axes]
    sizes = [shape[axis].factor for axis in axes]

    def row(_old: ir.Value) -> ir.Value:
        terms = ((position(at) + starts[at]) * math.prod(sizes[at + 1 :]) for at in axes)
        return reduce(Scalar.__add__, terms).min(math.prod(sizes) - 1).max(0).value

    outer = tensors.shape(part)[: len(axes)]
    return generic([], Operand(tensors.empty(outer, integer(64)), axes), row)
