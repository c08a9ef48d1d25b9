"""Groups elementwise operations, reductions and concatenations that one pass over memory can do.

A group grows backwards from its last operation. Reductions join it if they all keep the same axes
of that one's result, which is what every norm and every softmax looks like.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from tilewright.analysis.dispatches import Kind
from tilewright.analysis.fusions import ROW_SCALE, _moving_only, combiner_of, reads
from tilewright.mlir import attributes, extents, ir, ops
from tilewright.mlir.contraction import as_contraction
from tilewright.mlir.extents import ONE
from tilewright.mlir.scatters import as_scatter
from tilewright.mlir.structured import Axes, Operand, as_structured, is_blank, is_splat
from tilewright.mlir.vectorizable import is_costly, is_free, is_supported, vectorizable
from tilewright.mlir.views import RESHAPES, STORED, is_window
from tilewright.stages.dispatch.outline import MAX_OPERANDS, Group, count_operands, describe_shape

# Each reduction computes its terms anew, so the code grows with the product of these two.
_MAX_REDUCTIONS, _MAX_MEMBERS = 6, 64


def fusion_from(root: ir.Operation, taken: Collection[ir.Operation]) -> Group | None:
    """The group that ends with this operation, if it should have a kernel."""
    if not can_fuse(root) or is_splat(root.result):
        return None
    structured = as_structured(root)
    if structured and is_free(structured) and not _needs_memory(root.result):
        return None
    return Growth([root], taken, Limits()).group()


def domain_of(op: ir.Operation) -> ir.Value:
    """The tensor whose elements a fusion visits for this operation."""
    scatter = as_scatter(op)
    return scatter.updates if scatter else op.result


def can_fuse(op: ir.Operation) -> bool:
    if op.name == "tensor.insert_slice":
        return _is_concatenation(op)
    structured, contraction = vectorizable(op), as_contraction(op)
    if structured is None or is_window(op) or (contraction and not contraction.is_depthwise):
        return False
    return structured.is_elementwise or combiner_of(structured) is not None


def _is_concatenation(op: ir.Operation | None) -> bool:
    """Or a padding. An insertion into another tensor is better done in place."""
    while op is not None and op.name == "tensor.insert_slice":
        part, whole = op.operands[0], op.operands[1]
        if part.type.rank != whole.type.rank or any(x != ONE for x in extents.window(op)[2]):
            return False
        if not is_supported(part):
            return False
        if is_blank(whole):
            return True
        op = ops.producer(whole)
    return False


def _needs_memory(value: ir.Value) -> bool:
    """Otherwise its users are IREE's, which computes it inside them."""
    return any(
        _needs_memory(user.result)
        if user.name in RESHAPES
        else user.name.endswith((".call", ".return", ".clone", ".transfer"))
        for user in ops.users(value)
    )


@dataclass(frozen=True)
class _Request:
    """One way in which the group reads a value."""

    axes: Axes
    is_in_part: bool = False
    """Whether it is read for one part of a concatenation."""

    @property
    def labels(self) -> frozenset[Hashable]:
        return frozenset(self.axes) - {None}


@dataclass(frozen=True)
class Limits:
    """What a group may have."""

    reductions: int = _MAX_REDUCTIONS
    operands: int = MAX_OPERANDS
    other_results: bool = True
    kept: frozenset[Hashable] | None = None
    """The axes that reductions must keep. None leaves the choice to the first."""


class Growth:
    """The group that ends with the roots, which have one shape. The first comes last."""

    def __init__(
        self, roots: Sequence[ir.Operation], taken: Collection[ir.Operation], limits: Limits
    ) -> None:
        self._root, self._taken, self._limits = roots[0], taken, limits
        domain = domain_of(self._root)
        self._axes = _moving_only(Operand(domain, tuple(range(domain.type.rank))))
        self._all, self._kept = frozenset(self._axes) - {None}, limits.kept
        self.members: list[ir.Operation] = []
        self._shared: set[ir.Operation] = set()
        """Free members that others compute again."""
        self._results, self.reductions = [root.result for root in roots], 0
        self._requests: dict[ir.Operation, set[_Request]] = {}
        for root in roots:
            self._add(root, {_Request(self._axes)})
        while self._requests:
            self._consider(ops.last_of(self._requests))

    def _consider(self, op: ir.Operation) -> None:
        """All its users that will be members are by now."""
        requests, structured = self._requests.pop(op), as_structured(op)
        if op in self._taken or not can_fuse(op) or len(self.members) >= _MAX_MEMBERS:
            return
        if STORED in op.attributes or count_operands([*self.members, op]) > self._limits.operands:
            return
        users = ops.users(op.result)
        others = [x for x in users if x not in self.members or x in self._shared]
        if structured and is_free(structured):
            self._shared.update([op] if others else [])
        elif any(each.is_in_part for each in requests) and len(users) > 1:
            return
        elif structured and not structured.is_elementwise:
            if others or not self._can_reduce(requests):
                return
        elif ROW_SCALE in op.attributes and self._limits.other_results:
            self._results += [op.result] if others else []
        elif not self._is_done_once(op, requests) or (
            others and not self._can_store(requests, others)
        ):
            return
        elif others:
            self._results.append(op.result)
        self._add(op, requests)

    def group(self) -> Group:
        work = [as_structured(op) for op in self.members]
        moves = all(x is None or x.moved_input() is not None or is_splat(x.op.result) for x in work)
        name = "copy" if moves else "reduction" if self.reductions else "elementwise"
        name = f"{name}_{describe_shape(self._root.result)}"
        reason = self._why_moved() if moves else None
        return Group(
            Kind.FUSION, name, self.members, self._results, self._root.location, reason=reason
        )

    def _add(self, op: ir.Operation, requests: set[_Request]) -> None:
        self.members.append(op)
        structured = as_structured(op)
        for each in requests:
            if structured and not structured.is_elementwise:
                self._kept = each.labels
            for value, axes in reads(op, each.axes):
                producer = ops.producer(value)
                if producer is not None and producer.block == op.block:
                    request = _Request(axes, each.is_in_part or op.name == "tensor.insert_slice")
                    self._requests.setdefault(producer, set()).add(request)
        self.reductions += bool(structured and not structured.is_elementwise)

    def _can_reduce(self, requests: set[_Request]) -> bool:
        first, *_ = requests
        is_one_place = all(x.axes == first.axes and not x.is_in_part for x in requests)
        fits = first.labels <= self._all if self._kept is None else first.labels == self._kept
        return is_one_place and fits and self.reductions < self._limits.reductions

    def _is_done_once(self, op: ir.Operation, requests: set[_Request]) -> bool:
        """Or else cheaply. Work for a whole row is hoisted out of the row's loop."""
        structured = as_structured(op)
        innermost = next((x for x in reversed(self._axes) if x is not None), None)
        return (structured is not None and not is_costly(structured)) or all(
            len(x.labels) >= len(self._all) or (innermost not in x.labels and x.labels <= self._all)
            for x in requests
        )

    def _can_store(self, requests: set[_Request], users: list[ir.Operation]) -> bool:
        """As another result, for users that come after the whole group."""
        if not self._limits.other_results:
            return False
        outer = [x for x in requests if x.labels <= self._all]
        own = [x for x in self._axes if x is not None]
        is_alike = all([x for x in each.axes if x is not None] == own for each in outer)
        root = self._root
        are_later = all(x.block == root.block and root.is_before_in_block(x) for x in users)
        return bool(outer) and is_alike and are_later and not any(x.is_in_part for x in requests)

    def _why_moved(self) -> str:
        if stored := attributes.get(self._root, STORED):
            return stored
        if any(op.name == "tensor.insert_slice" for op in self.members):
            return "a concatenation or a padding that its users need in memory"
        value = self._root.result
        while views := [each for each in ops.users(value) if each.name in RESHAPES]:
            value = views[0].result
        if any(user.name.endswith(".return") for user in ops.users(value)):
            return "a result must be row-major"
        return "its user merges axes that are not neighbours in memory, or reads it at random"
