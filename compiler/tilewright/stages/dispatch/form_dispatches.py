"""Outlines each group of operations that one kernel will run into a private function.

    %tiles = linalg.mmt4d ins(%lhs, %rhs)
    %acc = linalg.unpack %tiles
    %y = linalg.generic ins(%acc, %bias) { addf }

becomes

    %y = util.call @model_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w, %bias, %rows)

Contractions and attention choose their epilogues first, and elementwise and reduction fusions share
out what is left. A function is the reference for its kernel: if `generate-kernels` does not run,
IREE compiles it.
"""

import itertools

from tilewright.analysis.affinities import AFFINITY, Affinities, affinity
from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.contraction import read_contraction, scheduled_ops
from tilewright.analysis.dispatches import Kind, dispatch_calls, record_digest
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.mlir.extensions import as_scan, as_top_k
from tilewright.mlir.structured import as_elementwise, as_structured
from tilewright.patterns.fourier import as_fourier
from tilewright.patterns.primitive import in_memory
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.vectorizable import is_free
from tilewright.stages.dispatch.anchors import (
    attention_group,
    chained,
    contraction_group,
    winograd_group,
)
from tilewright.stages.dispatch.orders import fourier_group, scan_group, top_k_group
from tilewright.stages.dispatch.outline import Group, outline
from tilewright.stages.dispatch.scatters import scatter_group
from tilewright.stages.dispatch.siblings import fusion_from


def form_dispatches(unit: Unit, _options: Options) -> None:
    numbers, affinities = itertools.count(1), Affinities(unit.op)
    for caller in [each for each in unit.functions() if tags.KIND not in each.attributes]:
        for group, function, call in reversed(_outline_all(caller, affinities)):
            name = f"{unit.name}_dispatch_{next(numbers)}_{group.name}"
            attributes.put(function, "sym_name", name)
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(name)
            function.move_before(caller)
        _separate_insertions(caller)
    ops.erase_unused(unit.op)
    for _, function in dispatch_calls(unit):
        record_digest(function)


def _outline_all(
    caller: ir.Operation, affinities: Affinities
) -> list[tuple[Group, ir.Operation, ir.Operation]]:
    """Outlines every group, and returns each with its function and its call. It works from the last
    operation back, so that sizes can still be traced through their producers."""
    _mark_shared_products(caller)
    taken: set[ir.Operation] = set()
    anchored = {group.last: group for group in _anchored_groups(caller, taken, affinities)}
    stored, formed = {x for group in anchored.values() for x in group.results}, []
    # Key by result, since an operation's own hash changes with its operands.
    pending = {next(iter(op.results)): op for op in ops.statements(caller) if op.results}
    while pending:
        if ops.is_unused(op := pending.popitem()[1]):
            op.erase()
            continue
        processor = affinities.processor(op)
        if scatter := as_scatter(op):
            anchored[op], copies = scatter_group(scatter, taken, processor)
            stored.update(anchored[op].roles)
            pending |= {each.result: each for each in copies}
        elif fourier := as_fourier(op):
            anchored[op] = fourier_group(fourier, taken, processor)
        if group := anchored.pop(op, None) or fusion_from(op, taken, processor):
            function, call = outline(group, caller, stored)
            if affinities.is_split:
                call.attributes[AFFINITY] = affinity(affinities.device(op))
            formed.append((group, function, call))
            has_pending = group.kind in (Kind.FUSION, Kind.FOURIER)
            inner = [each for each in group.members if each != op] if has_pending else []
            op.erase()
            # Erase dead members now, or the next group would count them as users of its values.
            for member in inner:
                if ops.is_unused(member) and pending.pop(member.result, None):
                    member.erase()
    return formed


def _mark_shared_products(caller: ir.Operation) -> None:
    for op in filter(None, map(as_elementwise, ops.statements(caller))):
        if len(ops.users(op.op.result)) > 1 and ops.producer(op.yielded, "arith.mulf"):
            attributes.put(op.op, tags.SHARED, True)


def _anchored_groups(
    caller: ir.Operation, taken: set[ir.Operation], affinities: Affinities
) -> list[Group]:
    contractions = {
        each.result.value: each for each in map(read_contraction, scheduled_ops(caller))
    }
    taken.update(op for each in contractions.values() for op in each.operations)
    groups = []

    def add(group: Group) -> None:
        groups.append(group)
        for op in group.members:
            if not is_free(as_structured(op)) or op.result in group.results:
                taken.add(op)

    for attention in scheduled_attention(caller):
        add(attention_group(attention, taken))
    transforms = [op for op in ops.walk(caller, "linalg.generic") if tags.WINOGRAD in op.attributes]
    for pair in zip(transforms[::2], transforms[1::2], strict=True):
        apart = [winograd_group(each, taken) for each in pair]
        for group in chained(apart, contractions, affinities.cpus(pair[0])):
            add(group)
    for sums in list(contractions):
        if contraction := contractions.pop(sums, None):
            cpus = affinities.cpus(contraction.mmt4d)
            add(contraction_group(contraction, contractions, taken, cpus))
    for op in ops.statements(caller):
        if scan := as_scan(op):
            add(scan_group(scan, taken))
        elif top := as_top_k(op):
            add(top_k_group(top))
    return groups


def _separate_insertions(caller: ir.Operation) -> None:
    """Keeps IREE from fusing an `insert_slice` with its producer, where it can confuse unit axes
    with the others."""
    for op in ops.walk(caller, "tensor.insert_slice"):
        with ops.before(op):
            op.operands[0] = in_memory(op.operands[0])
