"""Moves a group of operations, with the views that they read, into a private function."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tilewright.analysis.dispatches import Kind
from tilewright.mlir import attributes, extents, flow, ir, memo, ops, tags, tensors, util
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, Symbol
from tilewright.mlir.structured import as_structured, is_tensor
from tilewright.patterns.views import View, is_window, view_of

MAX_OPERANDS = 16
"""A group's most operands. A dispatch takes 32 buffers and 32 scalars, some for its contraction."""


@dataclass
class Group:
    kind: Kind
    name: str
    """A description of the computation, which becomes part of the kernel's name."""
    members: list[ir.Operation]
    results: list[ir.Value]
    location: ir.Location
    roles: dict[ir.Value, str] = field(default_factory=dict)
    """The text that `inspect` shows for some operands. A `{}` in it stands for the layout."""
    loose: Mapping[ir.Value, Collection[int]] = field(default_factory=dict)
    """The axes of an operand along which the kernel can afford a division in its address."""
    computed: Collection[ir.Value] = ()
    """The members' results that the kernel computes even though they have a view or a role."""
    reason: str | None = None
    """The reason that `inspect` gives for a group that only moves data."""

    @property
    def last(self) -> ir.Operation:
        """The latest producer of a result, after which the call is inserted."""
        return ops.last_of(each.owner.operation for each in self.results)


def describe_shape(value: ir.Value) -> str:
    """Describes a tensor for a kernel's name, as in `Dx384_f32`, where D is a dynamic size."""
    sizes = "x".join(str(size or "D") for size in tensors.static_shape(value))
    return f"{sizes}_{tensors.element_type(value)}".removeprefix("_")


@dataclass(frozen=True)
class Operands:
    """The values that a group reads and the number that it exports, updated as members join."""

    read: frozenset[ir.Value] = frozenset()
    escaping: int = 0

    @property
    def count(self) -> int:
        return len(self.read) + self.escaping

    def with_member(self, op: ir.Operation, members: Collection[ir.Operation]) -> "Operands":
        """Adds a member. `members` must already hold all of its users that will ever join."""
        own = (
            value
            for value in ops.all_operands(op)
            if not ops.producer(value, "arith.constant", "tensor.empty")
            and ops.producer(value) not in members
        )
        escapes = any(user not in members for user in ops.users(op.result))
        return Operands(self.read.union(own) - {op.result}, self.escaping + escapes)


def count_operands(members: Sequence[ir.Operation]) -> int:
    inner = set(members)
    return reduce(lambda so_far, op: so_far.with_member(op, inner), inner, Operands()).count


def outline(
    group: Group, caller: ir.Operation, stored: Collection[ir.Value]
) -> tuple[ir.Operation, ir.Operation]:
    """Clones the group into a function, and returns that and its call. The originals stay, but
    their outside users read the call's results. `stored` has the results of groups still to
    outline."""
    contents = _Contents(group, stored)
    inputs, symbols = contents.inputs, list(dict.fromkeys(contents.symbols.values()))
    types = [*(each.type for each in inputs), *[ir.IndexType.get()] * len(symbols)]
    result_types = [each.type for each in group.results]
    with ir.InsertionPoint(caller), group.location:
        function_type = ir.TypeAttr.get(ir.FunctionType.get(types, result_types))
        function = util.FuncOp(group.name, function_type, sym_visibility="private").operation
        attributes.put(function, tags.KIND, group.kind)
        attributes.put(
            function, tags.DESCRIPTION, {"layouts": contents.layouts(), "reason": group.reason}
        )
        block = function.regions[0].blocks.append(*types)
        arguments = list(block.arguments)
        sizes = dict(zip(symbols, arguments[len(inputs) :], strict=True))

        def evaluate(extent: Extent) -> ir.Value:
            return extent.evaluate(lambda symbol: Index(sizes[contents.symbols[symbol]])).value

        with ir.InsertionPoint(block):
            mapping = {index: evaluate(extent) for index, extent in contents.indices.items()}
            for value, argument in zip(inputs, arguments, strict=False):
                dynamic = list(map(evaluate, _dynamic_extents(value)))
                mapping[value] = flow.tensor_tie_shape(argument, dynamic) if dynamic else argument
            for op in contents.operations:
                ops.clone(op, mapping)
            util.ReturnOp([mapping[each] for each in group.results])
    members = set(contents.operations)
    lines = [op.location for op in group.members if not _is_literal(op)]
    with ir.InsertionPoint.after(group.last), ir.Location.fused([group.location, *lines]):
        operands = [*inputs, *(extents.value_of(each).value for each in symbols)]
        call = util.CallOp(result_types, group.name, operands)
    for old, new in zip(group.results, call.results, strict=True):
        for use in list(old.uses):
            if use.owner.operation not in members:
                use.owner.operands[use.operand_number] = new
    return function, call.operation


class _Contents:
    """The operations to clone into the function, definitions first, and the values to pass it."""

    @memo.reading_only()
    def __init__(self, group: Group, stored: Collection[ir.Value]) -> None:
        self._group, self._included = group, set(group.members)
        self.operations: list[ir.Operation] = []
        self.inputs: list[ir.Value] = []
        self.indices: dict[ir.Value, Extent] = {}
        self._views: dict[ir.Value, View] = {}
        self._seen: set[ir.Value] = set()
        members = set(group.members)
        for value in (x for op in group.members for x in ops.all_operands(op) if is_tensor(x)):
            if ops.producer(value) not in members or value in group.roles:
                self._views[value] = view_of(value, group.loose.get(value, ()), stored)
                self._included.update(self._views[value].operations)
        # These are read from memory, even if the group would otherwise compute them.
        self._bases = {
            x.base for value, x in self._views.items() if x.chain or value in group.roles
        }.difference(group.computed)
        for result in group.results:
            self._visit(result)
        sizes = [*self.indices.values(), *(x for v in self.inputs for x in _dynamic_extents(v))]
        self.symbols = {symbol: symbol for each in sizes for symbol in each.symbols}
        """A map from each size symbol to the representative of all that are known to equal it."""
        for op in self.operations:
            self._unify(op)

    def layouts(self) -> list[str]:
        def layout(value: ir.Value, view: View) -> str:
            if any(map(is_window, view.chain)):
                return f"windows of {view.base.type}, in place"
            storage = f"a view of {view.base.type}" if view.chain else "row-major"
            return f"{value.type}, {storage}"

        roles = self._group.roles
        read = {x: view for x, view in self._views.items() if view.base in self.inputs}
        ordered = sorted(read, key=lambda x: (x not in roles, self.inputs.index(read[x].base)))
        operands = [roles.get(x, "operand {}").format(layout(x, read[x])) for x in ordered]
        return operands + [f"result {each.type}, row-major" for each in self._group.results]

    def _visit(self, value: ir.Value) -> None:
        if value in self._seen:
            return
        self._seen.add(value)
        op = ops.producer(value)
        is_inside = op is not None and (op in self._included or _is_literal(op))
        if op is not None and is_inside and value not in self._bases:
            for operand in ops.all_operands(op):
                self._visit(operand)
            self.operations.append(op)
        elif isinstance(value.type, ir.IndexType):
            self.indices[value] = extents.of_index(value)
        else:
            self.inputs.append(value)

    def _unify(self, op: ir.Operation) -> None:
        """Unifies the sizes that one loop of `op` runs over, so a kernel can merge their axes."""
        structured, first = as_structured(op), dict[int, Symbol]()
        for operand in [*structured.inputs, structured.init] if structured else []:
            for axis, loop in enumerate(operand.axes):
                size = extents.of_axis(operand.value, axis)
                if loop is not None and size.factor == 1 and len(size.symbols) == 1:
                    own = self.symbols[size.symbols[0]]
                    shared = self.symbols[first.setdefault(loop, own)]
                    self.symbols = {k: shared if x == own else x for k, x in self.symbols.items()}


def _dynamic_extents(value: ir.Value) -> list[Extent]:
    sizes = tensors.static_shape(value) if is_tensor(value) else []
    return [extents.of_axis(value, axis) for axis, size in enumerate(sizes) if size is None]


def _is_literal(op: ir.Operation) -> bool:
    """Whether the operation is cloned into each function that uses it, instead of being passed."""
    if op.name == "arith.constant":
        value = op.attributes["value"]
        is_splat = isinstance(value, ir.DenseElementsAttr) and value.is_splat
        return is_splat or not isinstance(op.result.type, ir.ShapedType)
    if op.name.startswith(("arith.", "math.")):  # IREE's host code lacks much float arithmetic
        return any(isinstance(each.type, ir.FloatType) for each in [*op.operands, *op.results])
    return op.name in ("tensor.empty", "linalg.fill")
