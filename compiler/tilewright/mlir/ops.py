"""Walking, querying and erasing operations."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from tilewright.mlir import ir
from tilewright.mlir.memo import query

_PURE_DIALECTS = ("affine.", "arith.", "math.", "tensor.", "linalg.", "torch_c.")
_PURE_OPERATIONS = (
    "util.global.load",
    "flow.tensor.clone",
    "flow.tensor.tie_shape",
    "flow.tensor.transfer",
    *(f"iree_linalg_ext.{name}" for name in ("scan", "scatter", "topk")),
)


def walk(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """Lists the operations nested in `root` in program order, filtered by `names` if given."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:] if found and found[0] == root.operation else found


def statements(op: ir.Operation) -> list[ir.Operation]:
    """Like `walk`, but without the scalar code inside linalg operations."""
    found = []
    for inner in (x for region in op.regions for block in region.blocks for x in operations(block)):
        found += [inner] if inner.name.startswith("linalg.") else [inner, *statements(inner)]
    return found


def statement_of(op: ir.Operation) -> ir.Operation:
    """Returns the ancestor of `op`, or `op` itself, that lies directly in a function's body."""
    while op.parent.parent.name != "builtin.module":
        op = op.parent
    return op


def last_of(candidates: Iterable[ir.Operation]) -> ir.Operation:
    """Returns the candidate that comes last in program order. All must be in one block."""
    return reduce(lambda a, b: b if a.is_before_in_block(b) else a, candidates)


def body(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def operations(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def returned(function: ir.Operation) -> list[ir.Value]:
    return list(terminator(body(function)).operands)


def set_returned(function: ir.Operation, values: Sequence[ir.Value]) -> None:
    """Makes the function return `values`, and updates its type from them and its arguments."""
    with before(end := terminator(body(function))):
        ir.Operation.create(end.name, [], list(values))
    end.erase()
    types = ([each.type for each in side] for side in (body(function).arguments, values))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """Returns the operation that defines `value`, or None if it has none of the given `names`."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return None
    return owner.operation if not names or owner.operation.name in names else None


def origin(value: ir.Value, *names: str, operand: int = 0) -> ir.Value:
    """Follows `value` back through operations with these names, and returns the chain's input."""
    while (op := producer(value, *names)) is not None:
        value = op.operands[operand]
    return value


@query
def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def symbol_name(op: ir.Operation) -> str:
    return op.attributes["sym_name"].value


def launched(dispatch: ir.Operation, symbols: ir.SymbolTable) -> ir.Operation:
    """Returns the executable that a `flow.dispatch` launches."""
    return symbols[dispatch.attributes["entry_points"][0].value[0]].operation


def tied_operands(dispatch: ir.Operation) -> list[int]:
    """Lists for each result of a `flow.dispatch` the argument that it overwrites, or else -1."""
    tied = dispatch.attributes.get("tied_operands")
    return [each.value for each in tied] if tied else [-1] * len(dispatch.results)


def is_inside(value: ir.Value, op: ir.Operation) -> bool:
    """Tells whether `value` is defined in one of the regions of `op`."""
    defining = producer(value)
    holder = value.owner.owner.operation if defining is None else defining.parent
    while holder is not None and holder != op:
        holder = holder.parent
    return holder is not None


@query
def all_operands(op: ir.Operation) -> list[ir.Value]:
    """Lists the operands of `op`, and then the outer values that its regions capture."""
    inner = walk(op) if op.regions else []
    blocks = [block for each in [op, *inner] for region in each.regions for block in region.blocks]
    own = {x for each in inner for x in each.results} | {x for b in blocks for x in b.arguments}
    nested = [value for each in inner for value in each.operands if value not in own]
    return list(dict.fromkeys([*op.operands, *nested]))


def clone(op: ir.Operation, mapping: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Clones `op` at the insertion point with remapped operands. Adds its results to `mapping`."""
    copy = op.clone().operation
    substitute(copy, mapping)
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def substitute(op: ir.Operation, mapping: Mapping[ir.Value, ir.Value]) -> None:
    """Replaces the operands of `op`, and of the operations nested in it, by `mapping`."""
    for inner in [op, *walk(op)]:
        for position, operand in enumerate(list(inner.operands)):
            if operand in mapping:
                inner.operands[position] = mapping[operand]


@contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """Inserts new operations before `op`, and gives them its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def after(value: ir.Value) -> Iterator[None]:
    """Inserts new operations right after `value` is defined, where they can fuse with it."""
    op = producer(value)
    with ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(value.owner):
        yield


def replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def erase_unused(
    root: ir.Operation, forget: Callable[[ir.Operation], object] = lambda _: None
) -> None:
    """Erases the pure operations that nothing uses. Unlike `canonicalize`, it rewrites nothing.

    A handle to an erased operation or its result dangles, so each is first passed to `forget`.
    """
    for op in reversed(walk(root)):
        if is_unused(op):
            forget(op)
            op.erase()


def is_unused(op: ir.Operation) -> bool:
    if not op.results or any(next(iter(result.uses), None) for result in op.results):
        return False
    return op.name.startswith(_PURE_DIALECTS) or op.name in _PURE_OPERATIONS
