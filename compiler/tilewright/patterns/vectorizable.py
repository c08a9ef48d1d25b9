"""Tells which linalg operations our kernels can vectorize, and which are costly or free."""

from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.memo import query, spelling
from tilewright.mlir.structured import Structured, as_elementwise, as_structured, is_tensor
from tilewright_runtime.dtypes import DTYPES

# These could trap or loop forever on the arbitrary values in the lanes past a tensor's edge.
_UNSAFE = frozenset(
    [f"arith.{name}{sign}i" for name in ("div", "rem", "ceildiv") for sign in "su"]
    + ["arith.floordivsi", "math.ipowi"]
)
# The longest chain of operations that counts as free. A causal or sliding mask needs no more.
_MAX_FREE_DEPTH = 5


@query
def vectorizable(op: ir.Operation | None) -> Structured | None:
    structured = as_structured(op)
    if structured is None or not all(map(is_supported, ops.all_operands(structured.op))):
        return None
    for inner in ops.operations(structured.body)[:-1]:
        is_arithmetic = inner.name.startswith(("arith.", "math.")) and not _may_trap(inner)
        if not is_arithmetic and inner.name not in ("linalg.index", "tensor.extract"):
            return None
    return structured


def is_supported(value: ir.Value) -> bool:
    element = spelling(tensors.element_type(value))
    if not isinstance(value.type, ir.ShapedType):
        return element in DTYPES or element == "index"
    return is_tensor(value) and element in DTYPES and 0 not in value.type.shape


def is_costly(op: Structured) -> bool:
    names = [inner.name for inner in ops.operations(op.body)]
    return any(
        name.startswith(("math.", "arith.div", "arith.rem", "tensor.", "scf.")) for name in names
    )


def is_free(op: Structured | None) -> bool:
    """Whether each user should recompute it: a copy, a widening, a fill or a mask from indices."""
    if op is None or not op.is_elementwise:
        return False
    if is_costly(op):
        return _is_rearrangement(op)
    if op.moved_input("arith.extf") is not None or not op.inputs:
        return True
    return _has_only_positions(op, _MAX_FREE_DEPTH)


def _is_rearrangement(op: Structured) -> bool:
    """Whether it is a gather at unclamped indices that depend on no data, such as a flip."""
    names = {inner.name for inner in ops.operations(op.body)[:-1]}
    is_lookup = names - {"linalg.index", "arith.index_cast"} == {"tensor.extract"}
    return is_lookup and _reads_only_positions(op, _MAX_FREE_DEPTH)


def _has_only_positions(op: Structured, depth: int) -> bool:
    if is_costly(op) or isinstance(op.yielded.type, ir.FloatType):
        return False
    return _reads_only_positions(op, depth)


def _reads_only_positions(op: Structured, depth: int) -> bool:
    sources = [as_elementwise(ops.producer(x.value)) for x in op.inputs if is_tensor(x.value)]
    return all(x and depth and _has_only_positions(x, depth - 1) for x in sources)


def _may_trap(op: ir.Operation) -> bool:
    if op.name not in _UNSAFE:
        return False
    constant = ops.producer(op.operands[1], "arith.constant")
    return constant is None or attributes.get(constant, "value") <= 0
