"""Has IREE compile the reduction of a constant as plain loops.

Its vectorizer adds a term that is the same in every round only once, so `ones(5).sum()` is 1.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops

_PLAIN_LOOPS = "#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>"


def avoid_wrong_vectors(unit: Unit, _options: Options) -> None:
    for executable in ops.walk(unit.op, "flow.executable"):
        for function in ops.walk(executable, "func.func"):
            for op in filter(_reduces_a_constant, ops.walk(function, "linalg.generic")):
                function.attributes["translation_info"] = ir.Attribute.parse(_PLAIN_LOOPS)
                _inline_fills(op)


def _inputs(op: ir.Operation) -> list[tuple[ir.Value, ir.BlockArgument]]:
    return list(zip(op.opview.inputs, ops.body(op).arguments, strict=False))


def _reduces_a_constant(op: ir.Operation) -> bool:
    return "reduction" in str(op.attributes["iterator_types"]) and all(
        not ops.users(argument) or ops.producer(value, "linalg.fill", "arith.constant")
        for value, argument in _inputs(op)
    )


def _inline_fills(op: ir.Operation) -> None:
    """Replaces filled inputs by their scalar. Plain loops would fill a tensor on the stack."""
    for position, (value, argument) in enumerate(_inputs(op)):
        if fill := ops.producer(value, "linalg.fill"):
            argument.replace_all_uses_with(fill.operands[0])
            op.operands[position] = fill.operands[1]
