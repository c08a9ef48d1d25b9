"""Lets a contraction write its result in the order that its only user transposes it to.

    %y = linalg.generic {indexing_maps = [(m, k), (k, n), (m, n)]} ins(%a, %b)
    %t = linalg.transpose ins(%y) permutation = [1, 0]

becomes

    %t = linalg.generic {indexing_maps = [(m, k), (k, n), (n, m)]} ins(%a, %b)
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.structured import Axes, as_elementwise
from tilewright.patterns.contraction import Contraction, build_contraction, contractions


def fold_result_transposes(unit: Unit, _options: Options) -> None:
    for contraction in contractions(unit.op):
        if not contraction.is_supported or contraction.is_convolution:
            continue
        if found := _only_transpose(contraction):
            transpose, axes = found
            with ops.before(contraction.op):
                sums = build_contraction(contraction.lhs, contraction.rhs, axes, ir.F32Type.get())
                ops.replace(transpose, [sums])
    ops.erase_unused(unit.op)


def _only_transpose(contraction: Contraction) -> tuple[ir.Operation, Axes] | None:
    """Matches a sole user that transposes, and returns it with the loop for each of its axes."""
    users = ops.users(contraction.op.result)
    copy = as_elementwise(users[0]) if len(users) == 1 else None
    if copy is None or len(copy.inputs) != 1 or copy.moved_input() != 0:
        return None
    source = copy.inputs[0]
    if source.value != contraction.op.result or set(source.axes) != set(copy.init.axes):
        return None
    if any(x is None or source.static_size(x) != copy.init.static_size(x) for x in source.axes):
        return None
    loops = dict(zip(source.axes, contraction.init.axes, strict=True))
    return copy.op, tuple(loops[axis] for axis in copy.init.axes)
