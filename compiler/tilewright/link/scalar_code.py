"""Has IREE compile some of its dispatches as plain loops, where its vectorizer would go wrong."""

from tilewright.mlir import ir, ops

_PLAIN_LOOPS = "#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>"


def avoid_wrong_vectors(module: ir.Operation) -> None:
    """The vectorizer adds a term that is the same in every round once, instead of once a round."""
    for executable in ops.walk(module, "flow.executable"):
        if any(map(_reduces_a_constant, ops.walk(executable, "linalg.generic"))):
            use_plain_loops(executable)


def use_plain_loops(executable: ir.Operation) -> None:
    for function in ops.walk(executable, "func.func"):
        function.attributes["translation_info"] = ir.Attribute.parse(_PLAIN_LOOPS)


def _reduces_a_constant(op: ir.Operation) -> bool:
    if "reduction" not in str(op.attributes["iterator_types"]):
        return False
    arguments = list(ops.body(op).arguments)[: len(op.opview.inputs)]
    varies = [
        ops.users(argument) and not ops.producer(value, "linalg.fill", "arith.constant")
        for argument, value in zip(arguments, op.opview.inputs, strict=True)
    ]
    return not any(varies)
