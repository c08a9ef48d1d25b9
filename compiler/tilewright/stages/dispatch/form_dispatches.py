"""Outlines each group of operations that one kernel will run into a private function.

    %tiles = linalg.mmt4d ins(%lhs, %rhs)
    %sums = linalg.unpack %tiles
    %y = linalg.generic ins(%sums, %bias) { addf }

becomes

    %y = util.call @model_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w, %bias, %rows)

Products and attention choose their epilogues first, and sweeps share out what is left. A function
is the reference for its kernel: if `generate-kernels` does not run, IREE compiles it.
"""

import itertools

from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.dispatches import KIND, dispatch_calls, record_digest
from tilewright.analysis.homes import AFFINITY, Homes, affinity
from tilewright.analysis.product import read_product, scheduled_ops
from tilewright.analysis.winograd import WINOGRAD
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.primitive import in_memory
from tilewright.mlir.structured import as_structured
from tilewright.mlir.vectorizable import is_free
from tilewright.mlir.writes import as_write
from tilewright.stages.dispatch.heavy import attention_group, product_group, winograd_group
from tilewright.stages.dispatch.outline import Group, outline
from tilewright.stages.dispatch.sweeps import sweep_from
from tilewright.stages.dispatch.writes import write_group


def form_dispatches(unit: Unit, _options: Options) -> None:
    numbers, homes = itertools.count(1), Homes(unit.op)
    for caller in [each for each in unit.functions() if KIND not in each.attributes]:
        for group, function, call in reversed(_outline_all(caller, homes)):
            name = f"{unit.name}_dispatch_{next(numbers)}_{group.name}"
            attributes.put(function, "sym_name", name)
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(name)
            function.move_before(caller)
        _separate_insertions(caller)
    ops.erase_unused(unit.op)
    for _, function in dispatch_calls(unit):
        record_digest(function)


def _outline_all(
    caller: ir.Operation, homes: Homes
) -> list[tuple[Group, ir.Operation, ir.Operation]]:
    """From the last operation back, so that sizes can still be traced through their producers."""
    taken: set[ir.Operation] = set()
    heavy = {group.last: group for group in _heavy_groups(caller, taken, homes)}
    stored, formed = {x for group in heavy.values() for x in group.results}, []
    pending = ops.statements(caller)
    while pending:
        if ops.is_unused(op := pending.pop()):
            op.erase()
            continue
        if write := as_write(op):
            heavy[op], copies = write_group(write, taken)
            stored.update(heavy[op].roles)
            pending += copies
        if group := heavy.pop(op, None) or (None if op in taken else sweep_from(op, taken)):
            function, call = outline(group, caller, stored)
            if homes.is_split:
                call.attributes[AFFINITY] = affinity(homes.device(op))
            formed.append((group, function, call))
            op.erase()
    return formed


def _heavy_groups(caller: ir.Operation, taken: set[ir.Operation], homes: Homes) -> list[Group]:
    products = {each.sums.value: each for each in map(read_product, scheduled_ops(caller))}
    taken.update(op for each in products.values() for op in each.operations)
    groups = []

    def add(group: Group) -> None:
        groups.append(group)
        for op in group.members:
            structured = as_structured(op)
            if not structured or not is_free(structured) or op.result in group.results:
                taken.add(op)

    for attention in scheduled_attention(caller):
        add(attention_group(attention, taken))
    for op in ops.walk(caller, "linalg.generic"):
        if WINOGRAD in op.attributes:
            add(winograd_group(op, taken))
    for sums in list(products):
        if product := products.pop(sums, None):
            add(product_group(product, products, taken, homes.cpus(product.mmt4d)))
    return groups


def _separate_insertions(caller: ir.Operation) -> None:
    """Where IREE fuses an insertion with its producer, unit axes can displace the others."""
    for op in ops.walk(caller, "tensor.insert_slice"):
        with ops.before(op):
            op.operands[0] = in_memory(op.operands[0])
