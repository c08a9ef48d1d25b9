"""Finds attention, and gives its two contractions one schedule, so that they become one kernel.

    %scores = linalg.generic ins(%q, %k)
    %weights = softmax(mask(%scores))
    %y = linalg.generic ins(%weights, %v)

becomes

    %scores = linalg.generic {tilewright.attention} ins(%q, %k)
    %weights = softmax(mask(%scores))
    %y = linalg.generic {tilewright.attention, tilewright.schedule = [...]} ins(%weights, %v)
"""

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.attention import fusable_attention
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, tags, tensors
from tilewright.mlir.extents import ONE
from tilewright.mlir.structured import Operand
from tilewright.patterns.attention import Attention, Labels
from tilewright.patterns.views import view_of
from tilewright.schedule import gpu_heuristics
from tilewright.schedule.cpu_heuristics import attention_schedule
from tilewright.schedule.matrix_heuristics import units_for
from tilewright.schedule.schedules import record_schedules
from tilewright.targets import Cpu


def tile_attention(unit: Unit, _options: Options) -> None:
    affinities = Affinities(unit.op)
    for op in fusable_attention(unit):
        contraction = op.value_product
        queries, keys = op.extent(op.queries).static, op.extent(op.keys).static
        depth, width = op.extent(op.depth).factor, op.extent(op.features).factor
        if cpus := affinities.cpus(contraction.op):
            in_rows = _is_run(op.key, op.depth) and _is_run(op.value, op.features)
            heads = op.sharing if in_rows else None
            in_pairs = queries != 1 and _takes_pairs(op, cpus[0])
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


def _takes_pairs(op: Attention, cpu: Cpu) -> bool:
    """Tells whether both contractions multiply pairs of bf16, as stored or as a scheme allows."""
    operands = op.scores.lhs, op.scores.rhs, op.value_product.lhs, op.value_product.rhs
    are_narrow = all(str(tensors.element_type(each.value)) == "bf16" for each in operands)
    may_round = tags.MAY_ROUND in op.value_product.op.attributes
    return cpu.vectors.for_pairs().products > 1 and (are_narrow or may_round)


def _is_run(operand: Operand, labels: Labels) -> bool:
    return view_of(operand.value).address.along(map(operand.axes.index, labels)).stride == ONE
