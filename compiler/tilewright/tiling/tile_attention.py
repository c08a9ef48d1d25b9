"""Finds attention, and gives its two products one schedule, so that they become one kernel.

    %scores = linalg.generic ins(%q, %k)
    %weights = softmax(mask(%scores))
    %y = linalg.generic ins(%weights, %v)

becomes

    %scores = linalg.generic {tilewright.attention} ins(%q, %k)
    %weights = softmax(mask(%scores))
    %y = linalg.generic {tilewright.attention, tilewright.schedule = [...]} ins(%weights, %v)
"""

from tilewright.devices.homes import Homes
from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.attention import Attention, Labels, as_attention
from tilewright.mlir.contraction import as_contraction, contractions
from tilewright.mlir.extents import ONE
from tilewright.mlir.structured import Operand
from tilewright.mlir.views import view_of
from tilewright.options import Options
from tilewright.tiling import gpu_heuristics
from tilewright.tiling.heuristics import attention_schedule
from tilewright.tiling.matrix_heuristics import units_for
from tilewright.tiling.schedule import Schedule, record_schedules
from tilewright.unit import Unit

ATTENTION = "tilewright.attention"

# With wider heads, a useful block of keys and values would not fit the scratch.
_MAX_FEATURES = 1024


def tile_attention(unit: Unit, _options: Options) -> None:
    homes = Homes(unit.op)
    for product in contractions(unit.op):
        op = as_attention(product) if product.is_normal and not product.obstacle() else None
        if op is None or ATTENTION in op.scores.op.attributes:
            continue
        queries, keys, depth, width = (
            op.extent(each).static for each in (op.queries, op.keys, op.depth, op.features)
        )
        if depth and width and max(depth, width) <= _MAX_FEATURES:
            if cpus := homes.cpus(product.op):
                in_rows = _is_run(op.key, op.depth) and _is_run(op.value, op.features)
                heads = op.sharing if in_rows else None
                sizes = queries, keys, depth, width, heads
                record_schedules(product.op, [attention_schedule(*sizes, cpu) for cpu in cpus])
            else:
                gpu, operands = homes.targets.gpu, (op.query, op.key, op.value)
                assert gpu is not None
                units = units_for(gpu, *(each.value for each in operands))
                schedule = gpu_heuristics.attention_schedule(queries, depth, width, gpu, units)
                schedule.record(product.op)
            for each in (op.scores, product):
                attributes.put(each.op, ATTENTION, True)


def _is_run(operand: Operand, labels: Labels) -> bool:
    return view_of(operand.value).address.along(map(operand.axes.index, labels)).stride == ONE


def scheduled_attention(root: ir.Operation) -> list[tuple[Attention, Schedule]]:
    found = []
    for op in ops.walk(root, "linalg.generic"):
        if (schedule := Schedule.of(op)) and (product := as_contraction(op)):
            attention = as_attention(product)
            assert attention is not None
            found.append((attention, schedule))
    return found
