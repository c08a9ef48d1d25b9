"""Forms the groups around contractions, attention and Winograd's transforms, once scheduled."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tilewright.analysis.contraction import TiledContraction, TiledOperand
from tilewright.analysis.dispatches import Kind
from tilewright.analysis.relayout import Relayout
from tilewright.analysis.winograd import cropped, estimated_side, first_point_axis
from tilewright.mlir import attributes, ir, memo, ops, tags, tensors
from tilewright.mlir.structured import Operand, as_structured
from tilewright.patterns.attention import Attention
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.views import reads_windows
from tilewright.schedule.cpu_heuristics import (
    depthwise_schedule,
    prologue_pays,
    prologue_schedule,
    share_scratch,
)
from tilewright.schedule.cpu_variants import Access, cpu_schedules
from tilewright.schedule.gpu_heuristics import share_registers
from tilewright.schedule.gpu_variants import gpu_schedule
from tilewright.schedule.schedules import record_schedules, recorded
from tilewright.schedule.winograd_blocks import LEAST_IMAGE_TILES, WinogradBlock
from tilewright.stages.dispatch.epilogue import choose_epilogue, results_of
from tilewright.stages.dispatch.fusions import Growth
from tilewright.stages.dispatch.outline import Group, describe_shape
from tilewright.stages.dispatch.prologue import choose_decoding, choose_prologue
from tilewright.targets import Cpu


@memo.reading_only()
def contraction_group(
    contraction: TiledContraction,
    others: dict[ir.Value, TiledContraction],
    taken: Collection[ir.Operation],
    cpus: Sequence[Cpu],
) -> Group:
    """Groups a contraction with its prologue, its epilogue, and any partners that it removes from
    `others`, the ungrouped contractions by their results. `cpus` is empty on a GPU."""
    epilogue = choose_epilogue(contraction.result.value, taken)
    contractions = [contraction]
    for value in dict.fromkeys(x for op in epilogue for x in op.operands if x in others):
        if _is_partner(others[value], contraction, epilogue):
            contractions.append(others.pop(value))
    count = len(contractions)
    for mmt4d in [each.mmt4d for each in contractions] if count > 1 else []:
        if cpus:
            record_schedules(mmt4d, [share_scratch(x, count) for x in cpu_schedules(mmt4d)])
        else:
            record_schedules(mmt4d, [share_registers(gpu_schedule(mmt4d), count)])
    members = [*(op for each in contractions for op in each.operations), *epilogue]
    prologue = _prologue(contractions, {*taken, *epilogue}, cpus) if cpus else []
    operands = [] if prologue else [("lhs", contraction.lhs)]
    operands += [("rhs", each.rhs) for each in contractions]
    is_batched = contraction.mmt4d.name == "linalg.batch_mmt4d" and not _is_convolution(contraction)
    return Group(
        Kind.CONTRACTION,
        _name(contraction),
        [*prologue, *members],
        results_of(contraction.result.value, epilogue),
        contraction.mmt4d.location,
        roles={each.value: _role(side, each) for side, each in operands},
        loose={x.value: x.source.groups[0] for _, x in operands if x.source and is_batched},
    )


def _prologue(
    contractions: list[TiledContraction], taken: Collection[ir.Operation], cpus: Sequence[Cpu]
) -> list[ir.Operation]:
    """Picks a norm or a depthwise convolution that only these contractions read, to be computed as
    they pack their rows. It may switch their schedules to packing the rows once."""
    first, source = contractions[0], contractions[0].lhs.source
    *_, depth, _, together = tensors.static_shape(first.lhs.tiles)
    if source is None or first.rhs.source or not depth or together != 1 or _is_convolution(first):
        return []
    if isinstance(tensors.element_type(source.value), ir.F64Type):  # rows are packed once in f32
        return []
    readers = [op for each in contractions for op in each.lhs.operations]
    rows = [axis for group in source.groups[:-1] for axis in group]
    grow = partial(choose_prologue, source.value, readers, taken)
    *_, height, width = tensors.static_shape(first.unpack.result)
    sizes = height, width or 1, depth
    if (norm := grow(rows)) and norm.reductions:
        growth, pays = norm, prologue_pays(*sizes, cpus[0])
        schedules = [prologue_schedule(*sizes, cpu) for cpu in cpus] if pays else []
    elif (depthwise := grow([*rows, *source.groups[-1]])) and _is_depthwise(depthwise, source):
        growth = depthwise
        schedules = list(filter(None, (depthwise_schedule(*sizes, cpu) for cpu in cpus)))
    else:
        return []
    if any(each.variants[-1].lhs is not Access.PACKED_ONCE for each in cpu_schedules(first.mmt4d)):
        is_float8 = tensors.is_float8(tensors.element_type(first.rhs.tiles))
        if first.rhs.quantized or is_float8 or not schedules:
            return []
        for each in contractions:
            record_schedules(each.mmt4d, schedules)
    return growth.members


def _is_depthwise(growth: Growth, source: Relayout) -> bool:
    """Whether the group's only reduction is a depthwise convolution whose innermost axis is K."""
    moving = [at for at, size in enumerate(tensors.static_shape(source.value)) if size != 1]
    contractions = filter(None, map(as_contraction, growth.members))
    is_innermost = list(source.groups[-1]) == moving[-1:]
    return growth.reductions == 1 and is_innermost and any(x.is_depthwise for x in contractions)


@memo.reading_only()
def attention_group(op: Attention, taken: Collection[ir.Operation]) -> Group:
    epilogue = choose_epilogue(op.result.value, taken, before=op.modifiers)
    sizes = (op.batch, op.queries, op.keys, op.depth)
    shape = "x".join(str(op.extent(each)) for each in sizes)
    operands = {"query": op.query, "key": op.key, "value": op.value}
    is_apart = op.query.value != op.key.value
    prologue = is_apart and choose_prologue(op.query.value, [op.scores.op], {*taken, *epilogue})
    if prologue:
        del operands["query"]
    stored = (op.key, op.depth), (op.value, op.features)
    decoding = [x for each in stored for x in choose_decoding(*each, {*taken, *epilogue})]
    return Group(
        Kind.ATTENTION,
        f"attention_{shape}_{tensors.element_type(op.query.value)}",
        [
            *(prologue.members if prologue else []),
            *decoding,
            op.scores.op,
            *op.softmax,
            op.value_product.op,
            *epilogue,
        ],
        [*results_of(op.result.value, epilogue), *(each.value for each in op.shown)],
        op.value_product.op.location,
        roles={each.value: f"{name} {{}}" for name, each in operands.items()},
        loose={each.value: _axes_of(each, op.batch) for each in operands.values()},
        computed={each.result for each in decoding},
    )


def winograd_group(transform: ir.Operation, taken: Collection[ir.Operation]) -> Group:
    crop, matrix = cropped(transform), transform.operands[1].owner.operation
    result = (crop or [transform])[-1].result
    epilogue = choose_epilogue(result, taken) if crop else []
    name = f"winograd_{'output' if crop else 'input'}_{describe_shape(result)}"
    members = [matrix, transform, *crop, *epilogue]
    return Group(Kind.WINOGRAD, name, members, results_of(result, epilogue), transform.location)


def chained(
    groups: list[Group], contractions: dict[ir.Value, TiledContraction], cpus: Sequence[Cpu]
) -> list[Group]:
    """Merges the groups of Winograd's two transforms with their contraction, if that pays.

    The contraction is then taken out of `contractions`.
    """
    inputs, outputs = groups
    sums, at = outputs.members[1].operands[0], first_point_axis(outputs.members[1])
    points, _, depth, _, _ = contractions[sums].rhs.tiles.type.shape
    sizes, side = (points, depth, sums.type.shape[-1]), sums.type.shape[at] - 2
    batch, *counts = tensors.static_shape(sums)[:at]
    tiles = (batch or 1) * math.prod(each or estimated_side(depth) // side for each in counts)
    if tiles < LEAST_IMAGE_TILES or not all(WinogradBlock.choose(*sizes, cpu) for cpu in cpus):
        return groups
    members = [*inputs.members, *contractions.pop(sums).operations, *outputs.members]
    return [replace(outputs, name=outputs.name.replace("_output", ""), members=members)]


def _axes_of(operand: Operand, labels: Collection[object]) -> list[int]:
    return [axis for axis, label in enumerate(operand.axes) if label in labels]


def _is_partner(
    other: TiledContraction, contraction: TiledContraction, epilogue: list[ir.Operation]
) -> bool:
    """Whether one kernel can compute both contractions, as for a gated MLP's gate and up."""
    if any(each.lhs.source is None or each.rhs.source for each in (other, contraction)):
        return False

    def traits(each: TiledContraction) -> tuple[object, ...]:
        lhs = each.lhs.value, each.lhs.source and each.lhs.source.groups
        return (
            lhs,
            each.rhs.tiles.type,
            each.rhs.value.type,
            each.result.value.type,
            each.result.groups,
            recorded(each.mmt4d)[0],
            attributes.get(each.mmt4d, tags.NARROW_TERMS),
        )

    is_private = all(user in epilogue for user in ops.users(other.result.value))
    return traits(other) == traits(contraction) and is_private and _is_aligned(epilogue)


def _is_aligned(epilogue: list[ir.Operation]) -> bool:
    """Whether the epilogue transposes nothing, and so reads both partners at the same indices."""
    structured = filter(None, map(as_structured, epilogue))
    return all(x.moving == sorted(x.moving) for op in structured for x in [*op.inputs, op.init])


def _is_convolution(contraction: TiledContraction) -> bool:
    return contraction.lhs.source is not None and reads_windows(contraction.lhs.value)


def _name(contraction: TiledContraction) -> str:
    """Builds a name such as `mmt4d_Dx8640x3200_f32f16` from [batch,] M, N, K and the two types."""
    lhs, rhs = contraction.lhs.tiles, contraction.rhs.tiles
    *_, depth, _, together = tensors.static_shape(lhs)
    sizes = tensors.static_shape(contraction.unpack.result)
    sizes = [*sizes, tensors.static_product([depth, together])]
    shape = "x".join("D" if size is None else str(size) for size in sizes)
    quantized, kind = contraction.rhs.quantized, contraction.mmt4d.name.removeprefix("linalg.")
    weights = f"i{quantized.int_format.bits}" if quantized else rhs.type.element_type
    kind = "convolution" if _is_convolution(contraction) else kind
    return f"{kind}_{shape}_{lhs.type.element_type}{weights}"


def _role(side: str, operand: TiledOperand) -> str:
    if quantized := operand.quantized:
        bits = quantized.int_format.bits
        return f"{side} {operand.tiles.type}, quantized to int{bits} at compile time"
    return (
        f"{side} {{}}" if operand.source else f"{side} {operand.value.type}, packed at compile time"
    )
