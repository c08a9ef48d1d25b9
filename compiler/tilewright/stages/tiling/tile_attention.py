"""Finds attention, and gives its two contractions one schedule, so that they become one kernel.

    %scores = linalg.generic ins(%q, %k)
    %weights = softmax(mask(%scores))
    %y = linalg.generic ins(%weights, %v)

becomes

    %scores = linalg.generic {tilewright.attention} ins(%q, %k)
    %weights = softmax(mask(%scores))
    %y = linalg.generic {tilewright.attention, tilewright.schedule = [...]} ins(%weights, %v)

The attention kernel reads a constant in its plain layout. If another contraction will pack the same
constant, the attention stays two contractions, so that the constant is stored once.
"""

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, tags, tensors
from tilewright.mlir.extents import ONE
from tilewright.mlir.structured import Operand
from tilewright.patterns.attention import Attention, Labels, attentions
from tilewright.patterns.contraction import contractions
from tilewright.patterns.views import view_of
from tilewright.schedule import gpu_heuristics
from tilewright.schedule.cpu_heuristics import attention_schedule
from tilewright.schedule.matrix_heuristics import units_for
from tilewright.schedule.schedules import record_schedules
from tilewright.targets import Cpu
from tilewright.weights.constants import Constants

# With wider heads, a useful block of keys and values would not fit the scratch.
_MAX_FEATURES = 1024


def tile_attention(unit: Unit, options: Options) -> None:
    affinities = Affinities(unit.op)
    for op in _fusable(unit):
        contraction = op.value_product
        queries, keys = op.extent(op.queries).static, op.extent(op.keys).static
        depth, width = op.extent(op.depth).factor, op.extent(op.features).factor
        if cpus := affinities.cpus(contraction.op):
            in_rows = _is_run(op.key, op.depth) and _is_run(op.value, op.features)
            heads = op.sharing if in_rows else None
            in_pairs = queries != 1 and _takes_pairs(op, options, cpus[0])
            if in_pairs:
                attributes.put(contraction.op, tags.IN_PAIRS, True)
            sizes = queries, keys, depth, width, heads, in_pairs
            record_schedules(contraction.op, [attention_schedule(*sizes, cpu) for cpu in cpus])
        else:
            gpu, operands = affinities.targets.gpu, (op.query, op.key, op.value)
            assert gpu is not None
            units = units_for(gpu, *(each.value for each in operands))
            is_plain = op.scale is not None
            schedule = gpu_heuristics.attention_schedule(
                queries, depth, width, is_plain, gpu, units
            )
            record_schedules(contraction.op, [schedule])
        for each in (op.scores, contraction):
            attributes.put(each.op, tags.ATTENTION, True)


def _fusable(unit: Unit) -> list[Attention]:
    """Finds the attentions that become kernels. No contraction belongs to two of them."""
    chosen, fused = list[Attention](), set[ir.Operation]()
    for op in attentions(unit.op):
        sizes = [op.extent(each).static for each in (op.depth, op.features)]
        is_free = op.scores.op not in fused and tags.ATTENTION not in op.scores.op.attributes
        if is_free and all(size and size <= _MAX_FEATURES for size in sizes):
            chosen.append(op)
            fused |= {op.scores.op, op.value_product.op}
    return _without_packed_weights(chosen, unit) if chosen else []


def _without_packed_weights(chosen: list[Attention], unit: Unit) -> list[Attention]:
    """Drops those that share a weight with a contraction outside any attention kernel."""
    constants = Constants(unit)
    weights = {
        op.op: {constants.name(x.value) for x in (op.lhs, op.rhs) if x.value in constants}
        for op in contractions(unit.op)
        if tags.ATTENTION not in op.op.attributes
    }
    # The other weights of a dropped attention get packed too, which can rule out more.
    while True:
        fused = {each.op for op in chosen for each in (op.scores, op.value_product)}
        packed = {name for op, names in weights.items() if op not in fused for name in names}
        kept = [
            x for x in chosen if not packed & (weights[x.scores.op] | weights[x.value_product.op])
        ]
        if len(kept) == len(chosen):
            return kept
        chosen = kept


def _takes_pairs(op: Attention, options: Options, cpu: Cpu) -> bool:
    """Under `precision="int8"` too: bf16 adds little to its error, and needs no scales."""
    operands = op.scores.lhs, op.scores.rhs, op.value_product.lhs, op.value_product.rhs
    are_narrow = all(str(tensors.element_type(each.value)) == "bf16" for each in operands)
    may_round = options.precision != "exact" and not options.excludes(op.value_product.op)
    return cpu.vectors.for_pairs().products > 1 and (are_narrow or may_round)


def _is_run(operand: Operand, labels: Labels) -> bool:
    return view_of(operand.value).address.along(map(operand.axes.index, labels)).stride == ONE
