"""Groups the elementwise operations, reductions, gathers and concatenations of one kernel.

A group grows backwards from its last operation. A producer joins it if computing it wherever the
group reads it costs less than storing it. A producer that other kernels need too is either
recomputed by each, or stored by this kernel as a further result. The range check of any indices
that a member reads also joins, with its flag as a result.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tilewright.analysis.dispatches import Kind
from tilewright.loops.coordinates import estimate, subscript_of
from tilewright.loops.cost_model import elements_of
from tilewright.loops.fusion import domain_of
from tilewright.mlir import attributes, ir, memo, ops, tags
from tilewright.mlir.extents import ONE, Extent, shape_of
from tilewright.mlir.structured import as_structured, is_splat
from tilewright.patterns.checks import as_range_check, join
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.segments import has_segments
from tilewright.patterns.views import RESHAPES, as_pad, is_window
from tilewright.stages.dispatch.checks import KernelAxes, checks_of, kernel_axes
from tilewright.stages.dispatch.fusable import (
    CLONE,
    INSERT,
    all_follow,
    can_fuse,
    costs_nothing,
    is_long_reduction,
    is_view,
    needs_stored,
    reduced_length,
    reduces_along_memory,
    statement_of,
)
from tilewright.stages.dispatch.outline import MAX_OPERANDS, Group, Operands, describe_shape
from tilewright.stages.dispatch.recomputation import Cone, Estimates, Read, traffic
from tilewright.targets import Cpu, Gpu
from tilewright.targets.costs import ANY_CPU, costs_of

# These bound a kernel's code size. Each pass of reductions has its own copy of its terms' code.
_MAX_REDUCTIONS, _MAX_MEMBERS, _MAX_RECOMPUTED = 16, 160, 32
# With fewer iterations than this around it, a long reduction would leave most threads idle.
_FEW_ITERATIONS = 8
# A reduction of this many elements takes longer than several launches.
_LARGE_REDUCTION = 1 << 15
# The share of a tensor's write that is charged to this group if no other user needs it stored yet.
_SHARE_OF_WRITING = 0.5


@dataclass(frozen=True)
class Limits:
    """The limits on what may join a group."""

    processor: Cpu | Gpu | None = None
    """The kernel's processor, or None for a prologue, which runs in another kernel's loops."""
    reductions: int = _MAX_REDUCTIONS
    operands: int = MAX_OPERANDS
    other_results: bool = True
    kept: frozenset[Hashable] | None = None
    """The axes that every reduction of a prologue must keep."""
    unrolled: frozenset[Hashable] | None = None
    """The axes that a kernel with fixed loops unrolls, or None if the scheduler decides."""
    checks: bool = False
    """Whether range checks of the indices that the group reads may join it."""


class _Role(Enum):
    """What becomes of a producer that joins a group."""

    OWN = auto()
    RESULT = auto()
    """The kernel stores it for later users."""
    SHARED = auto()
    """The kernel computes a copy, and the original stays for its other users."""


class Growth:
    """Grows a group backwards from its roots, which have one shape. `roots[0]` is the latest."""

    @memo.reading_only()
    def __init__(
        self, roots: Sequence[ir.Operation], taken: Collection[ir.Operation], limits: Limits
    ) -> None:
        self._root, self._taken, self._limits, self._kept = roots[0], taken, limits, limits.kept
        is_check = limits.checks and as_range_check(self._root) is not None
        self._domain = self._root.operands[0] if is_check else domain_of(self._root)
        self._sizes = sizes = dict[Hashable, Extent](enumerate(shape_of(self._domain)))
        axes = tuple(None if size == ONE else at for at, size in enumerate(sizes.values()))
        self._subscript = subscript_of(axes)
        self._costs = costs_of(limits.processor) if limits.processor else ANY_CPU
        self._is_scheduled = isinstance(limits.processor, Cpu)
        unrolled = limits.unrolled if self._is_scheduled else frozenset()
        self._estimates = Estimates(sizes, self._costs, unrolled)
        self._roles: dict[ir.Operation, _Role] = {}
        self._operands, self.is_crowded = Operands(), False
        """Whether a producer was left out because the group would have had too many operands."""
        self._directions: dict[frozenset[Hashable], bool] = {}
        """Whether the reductions run along memory, for each set of axes that reductions keep."""
        self.read: dict[ir.Value, set[Hashable]] = {}
        """Each tensor that a member reads, with the axes that its coordinates follow."""
        self._requests: dict[ir.Operation, dict[Read, None]] = {}
        self._checks: dict[ir.Operation, KernelAxes] = {self._root: axes} if is_check else {}
        for root in roots:
            self._add(root, [Read(self._subscript)], _Role.RESULT)
        while self._requests:
            op = ops.last_of(self._requests)  # latest first, so its users have all been decided
            reads = list(self._requests.pop(op))
            if self._can_join(op) and (role := self._role(op, reads)):
                self._add(op, reads, role)
        self._drop_outer_views()

    @property
    def members(self) -> list[ir.Operation]:
        return list(self._roles)

    @property
    def reductions(self) -> int:
        return sum(reduced_length(op) is not None for op in self._roles if op not in self._checks)

    def join_checks(self) -> dict[ir.Value, str]:
        """Marks the group's checks as fused, and returns the description of each one's flag."""
        flags = (join(op, axes, at) for at, (op, axes) in enumerate(self._checks.items()))
        return dict.fromkeys(flags, "flag of a check, in place")

    @property
    def results(self) -> list[ir.Value]:
        return [op.result for op, role in self._roles.items() if role is _Role.RESULT]

    def group(self) -> Group:
        work = [as_structured(op) for op in self._roles if op not in self._checks]
        moves = all(x is None or x.moved_input() is not None or is_splat(x.op.result) for x in work)
        name = "copy" if moves else "reduction" if self.reductions else "elementwise"
        if self._root in self._checks:
            name, moves = "check", False
        name = f"{name}_{describe_shape(self._domain)}"
        return Group(
            Kind.FUSION,
            name,
            self.members,
            self.results,
            self._root.location,
            roles=self.join_checks(),
            reason=self._why_moved() if moves else None,
        )

    def _add(self, op: ir.Operation, reads: Sequence[Read], role: _Role) -> None:
        self._operands = self._operands.with_member(op, self._roles)
        self._roles[op] = role
        if is_long_reduction(op) and op not in self._checks:
            self._directions.setdefault(reads[0].axes, reduces_along_memory(op))
            self._kept = reads[0].axes
        if scatter := as_scatter(op):
            found = [(x, Read(self._subscript[: x.type.rank])) for x in scatter.read]
        elif op in self._checks:
            found = [(op.operands[0], reads[0])]
        else:
            found = [x for each in reads for x in self._estimates.reads(op, each)]
        for value, read in found:
            self.read.setdefault(value, set()).add(tuple(each.axes for each in read.subscript))
            if (producer := ops.producer(value)) is not None and producer.block == op.block:
                self._requests.setdefault(producer, {})[read] = None
            for check in checks_of(value, self._root) if self._limits.checks else []:
                axes = kernel_axes(value, read.subscript, self._sizes)
                if axes is not None and check not in self._roles and self._can_join(check):
                    self._checks[check] = axes
                    self._add(check, [read], _Role.RESULT)

    def _can_join(self, op: ir.Operation) -> bool:
        if op in self._taken or tags.STORED in op.attributes or len(self._roles) >= _MAX_MEMBERS:
            return False
        if not (can_fuse(op) or (self._limits.processor and is_view(op))):
            return False
        fits = self._operands.with_member(op, self._roles).count <= self._limits.operands
        self.is_crowded |= not fits
        return fits

    def _role(self, op: ir.Operation, reads: Sequence[Read]) -> _Role | None:
        """Decides how a producer joins the group. Returns None to leave it to another kernel."""
        users = (
            x if (x := statement_of(each)) in self._roles else each for each in ops.users(op.result)
        )
        others = [x for x in users if self._roles.get(x, _Role.SHARED) is _Role.SHARED]
        if costs_nothing(op) or self._is_fused_product(op):
            return _Role.SHARED if others else _Role.OWN
        if not self._has_loops_for(op, reads):
            return None
        if tags.ROW_SCALE in op.attributes and self._limits.other_results:
            return _Role.RESULT if others else _Role.OWN
        cone = Cone(op, self._is_in_cone, self._estimates.cycles_of)
        estimates, repeated = self._estimates.best_order(op.result, reads, cone)
        role = self._cheapest(op, reads, others, cone, repeated)
        is_hoisted = role is not None and estimates.hoists(reads)
        if is_hoisted and (
            is_long_reduction(op) or elements_of(op.result) * cone.cycles > self._costs.launch
        ):
            estimates.rely_on_hoisting(reads)
        self._estimates = estimates if role else self._estimates
        return role

    def _cheapest(
        self,
        op: ir.Operation,
        reads: Sequence[Read],
        others: Sequence[ir.Operation],
        cone: Cone,
        repeated: float,
    ) -> _Role | None:
        """Picks the cheapest role for a producer whose `others` users are outside the group, or
        None. `repeated` is the cycles that the group would spend on recomputing its elements."""
        costs, own = self._costs, traffic(op.result, self._costs)

        def fetched(is_common: bool) -> float:
            """Prices the cone's inputs that the group also reads (`is_common`), or the others."""
            return sum(traffic(x, costs) for x in cone.leaves if (x in self.read) == is_common)

        def saves(passes: int) -> bool:
            return not repeated or repeated <= costs.launch + passes * own + fetched(True)

        if not others:
            return _Role.OWN if saves(2) else None
        is_stored = any(needs_stored(each, self._taken, self._roles) for each in others)
        can_store = self._can_store(reads, others) and saves(1)
        if is_stored and can_store:
            return _Role.RESULT
        again = repeated + elements_of(op.result) * cone.cycles + fetched(False)
        if self._can_recompute(op) and again < own * (1 if is_stored else 1 + _SHARE_OF_WRITING):
            return _Role.SHARED
        return _Role.RESULT if can_store else None

    def _is_in_cone(self, op: ir.Operation) -> bool:
        return op not in self._taken and (is_view(op) or can_fuse(op)) and not is_long_reduction(op)

    def _has_loops_for(self, op: ir.Operation, reads: Sequence[Read]) -> bool:
        """Whether the kernel can run a reduction where it is read, on vectors and all threads."""
        length, is_prologue = reduced_length(op), self._limits.processor is None
        is_large = length is not None and length.factor >= _LARGE_REDUCTION
        if is_large and self._is_scheduled and as_range_check(op):
            return False  # in a kernel of its own, all the threads share it
        if has_segments(op):
            return not is_prologue and self._limits.reductions > 0
        if length is None or not (is_prologue or is_long_reduction(op)):
            return True
        long = [x for x in self._roles if x not in self._checks and is_long_reduction(x)]
        if (self.reductions if is_prologue else len(long)) >= self._limits.reductions:
            return False
        first, axes = reads[0], {each.axis for each in self._subscript}
        if not self._is_scheduled:
            # A GPU's team of threads, like a prologue's row, computes one result of each reduction.
            is_one_element = all(
                x.subscript == first.subscript and x.guarded is None for x in reads
            )
            is_plain = all(each.axis in axes or each.static is not None for each in first.subscript)
            return is_one_element and is_plain and self._kept in (None, first.axes)
        # Two passes could sum it in different orders, and in a branch it cannot be vectorized.
        if any(x.is_in_branch or (len(reads) > 1 and not x.axes <= axes) for x in reads):
            return False
        results = elements_of(op.result)
        is_serial = any(
            self._estimates.parallel_iterations(x) < min(results, _FEW_ITERATIONS) for x in reads
        )
        is_crossed = self._directions.get(first.axes) not in (None, reduces_along_memory(op))
        return not (is_serial or is_crossed) or results * estimate(length) < _LARGE_REDUCTION

    def _is_fused_product(self, op: ir.Operation) -> bool:
        """Whether it is the product in a recomputed multiply-add, whose copies must round alike."""
        structured, users = as_structured(op), ops.users(op.result)
        if structured is None or len(users) > 1 or self._roles.get(users[0]) is not _Role.SHARED:
            return False
        is_alike = shape_of(op.result) == shape_of(users[0].result)
        return is_alike and structured.is_elementwise and bool(structured.only_op("arith.mulf"))

    def _can_recompute(self, op: ir.Operation) -> bool:
        """Whether a copy may join. No long reduction may: two kernels could sum it differently."""
        if self._limits.processor is None or is_long_reduction(op):
            return False
        shared = (x for x, role in self._roles.items() if role is _Role.SHARED)
        return sum(not costs_nothing(each) for each in shared) < _MAX_RECOMPUTED

    def _can_store(self, reads: Sequence[Read], users: Sequence[ir.Operation]) -> bool:
        """Whether the kernel can store a tensor as another result, for users after the group."""
        if not self._limits.other_results or not all(each.is_whole for each in reads):
            return False
        own = [each for each in self._subscript if each.terms]
        outer = [
            x.subscript for x in reads if all(each in own or not each.terms for each in x.subscript)
        ]
        is_alike = all([each for each in subscript if each.terms] == own for subscript in outer)
        return bool(outer) and is_alike and all_follow(users, self._root)

    def _drop_outer_views(self) -> None:
        """Drops the views of tensors from outside the group, which `outline` adds for any operand.

        A clone stays a member, since outside the group it would really copy its operand.
        """
        for op, role in reversed([*self._roles.items()]):
            is_padded = as_pad(op.result) and all(map(is_window, ops.users(op.result)))
            moves = role is not _Role.RESULT and (is_view(op) or is_padded) and op.name != CLONE
            if moves and ops.producer(op.operands[0]) not in self._roles:
                del self._roles[op]

    def _why_moved(self) -> str:
        if stored := attributes.get(self._root, tags.STORED):
            return stored
        if any(op.name == INSERT for op in self._roles):
            return "a concatenation or a padding that its users need in memory"
        value = self._root.result
        while views := [each for each in ops.users(value) if each.name in RESHAPES]:
            value = views[0].result
        if any(user.name.endswith(".return") for user in ops.users(value)):
            return "a result must be row-major"
        return "its user merges axes that are not neighbours in memory, or reads it at random"
