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
from tilewright.analysis.attention import ATTENTION, IN_PAIRS
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, tensors
from tilewright.mlir.attention import Attention, Labels, attentions
from tilewright.mlir.extents import ONE
from tilewright.mlir.structured import Operand
from tilewright.mlir.views import view_of
from tilewright.schedule import gpu_heuristics
from tilewright.schedule.cpu_heuristics import attention_schedule
from tilewright.schedule.matrix_heuristics import units_for
from tilewright.schedule.schedules import record_schedules
from tilewright.targets import Cpu

# With wider heads, a useful block of keys and values would not fit the scratch.
_MAX_FEATURES = 1024


def tile_attention(unit: Unit, options: Options) -> None:
    affinities = Affinities(unit.op)
    for op in attentions(unit.op):
        if ATTENTION in op.scores.op.attributes:
            continue
        contraction = op.weighing
        queries, keys, depth, width = (
            op.extent(each).static for each in (op.queries, op.keys, op.depth, op.features)
        )
        if depth and width and max(depth, width) <= _MAX_FEATURES:
            if cpus := affinities.cpus(contraction.op):
                in_rows = _is_run(op.key, op.depth) and _is_run(op.value, op.features)
                heads = op.sharing if in_rows else None
                in_pairs = queries != 1 and _takes_pairs(op, options, cpus[0])
                if in_pairs:
                    attributes.put(contraction.op, IN_PAIRS, True)
                sizes = queries, keys, depth, width, heads, in_pairs
                record_schedules(contraction.op, [attention_schedule(*sizes, cpu) for cpu in cpus])
            else:
                gpu, operands = affinities.targets.gpu, (op.query, op.key, op.value)
                assert gpu is not None
                units = units_for(gpu, *(each.value for each in operands))
                schedule = gpu_heuristics.attention_schedule(queries, depth, width, gpu, units)
                record_schedules(contraction.op, [schedule])
            for each in (op.scores, contraction):
                attributes.put(each.op, ATTENTION, True)


def _takes_pairs(op: Attention, options: Options, cpu: Cpu) -> bool:
    """Under `precision="int8"` too: bf16 adds little to its error, and needs no scales."""
    operands = op.scores.lhs, op.scores.rhs, op.weighing.lhs, op.weighing.rhs
    are_narrow = all(str(tensors.element_type(each.value)) == "bf16" for each in operands)
    may_round = options.precision != "exact" and not options.excludes(op.weighing.op)
    return cpu.vectors.for_pairs().products > 1 and (are_narrow or may_round)


def _is_run(operand: Operand, labels: Labels) -> bool:
    return view_of(operand.value).address.along(map(operand.axes.index, labels)).stride == ONE
