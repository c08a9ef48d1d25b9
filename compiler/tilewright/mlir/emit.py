"""Index arithmetic and control flow that read like Python and emit `arith` and `scf`.

Whatever is known at compile time is folded on the spot, so one piece of generator code serves
static and dynamic sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from tilewright.mlir import arith, ir, scf

Condition: TypeAlias = bool | ir.Value


class Index:
    """A size or a position that is never negative: a constant, plus an SSA value if it is dynamic.

    Sums and multiples keep the constant apart and add it last. Neighbouring addresses then share
    one register, and differ only in the displacements of their instructions.
    """

    def __init__(self, source: IndexLike | ir.Value, plus: int = 0) -> None:
        self._variable: ir.Value | None = None
        self._number: int = plus
        if isinstance(source, Index):
            self._variable, self._number = source._variable, source._number + plus
        elif isinstance(source, int):
            self._number += source
        else:
            self._variable = source

    @property
    def static(self) -> int | None:
        return self._number if self._variable is None else None

    @property
    def value(self) -> ir.Value:
        if self._variable is not None and not self._number:
            return self._variable
        number = arith.constant(ir.IndexType.get(), self._number)
        return number if self._variable is None else arith.addi(self._variable, number)

    def __add__(self, other: IndexLike) -> Index:
        other = Index(other)
        if self._variable is None:
            return Index(other, self._number)
        if other._variable is None:
            return Index(self, other._number)
        return Index(arith.addi(self._variable, other._variable), self._number + other._number)

    def __sub__(self, other: IndexLike) -> Index:
        other = Index(other)
        if other.static is not None:
            return Index(self, -other.static)
        return Index(arith.subi(self.value, other.value))

    def __mul__(self, other: IndexLike) -> Index:
        factor = Index(other).static
        if factor is None:
            if self.static is not None:
                return Index(other) * self
            return Index(arith.muli(self.value, Index(other).value))
        if self._variable is None or factor == 0:
            return Index(self._number * factor)
        if factor == 1:
            return self
        return Index(arith.muli(self._variable, Index(factor).value), self._number * factor)

    def __floordiv__(self, other: IndexLike) -> Index:
        if self.static == 0 or Index(other).static == 1:
            return self
        return Index(self._apply(other, operator.floordiv, arith.divui))

    def __mod__(self, other: IndexLike) -> Index:
        if self.static == 0 or Index(other).static == 1:
            return Index(0)
        return Index(self._apply(other, operator.mod, arith.remui))

    def __xor__(self, other: IndexLike) -> Index:
        if Index(other).static == 0:
            return self
        return Index(self._apply(other, operator.xor, arith.xori))

    def ceildiv(self, other: IndexLike) -> Index:
        return (self + (Index(other) - 1)) // other

    def min(self, other: IndexLike) -> Index:
        return Index(self._apply(other, min, arith.minui))

    def max(self, other: IndexLike) -> Index:
        return Index(self._apply(other, max, arith.maxui))

    def __lt__(self, other: IndexLike) -> Condition:
        return self._apply(other, operator.lt, partial(arith.cmpi, arith.CmpIPredicate.ult))

    def __le__(self, other: IndexLike) -> Condition:
        return self._apply(other, operator.le, partial(arith.cmpi, arith.CmpIPredicate.ule))

    def equals(self, other: IndexLike) -> Condition:
        return self._apply(other, operator.eq, partial(arith.cmpi, arith.CmpIPredicate.eq))

    def _apply(self, other: IndexLike, fold: Callable[..., int], build: Callable[..., Any]) -> Any:
        """Returns `fold` of the numbers if both are static, and else `build` of the SSA values."""
        other = Index(other)
        if self.static is not None and other.static is not None:
            return fold(self.static, other.static)
        return build(self.value, other.value)


IndexLike: TypeAlias = Index | int


def select(condition: Condition, then: IndexLike, otherwise: IndexLike) -> Index:
    if isinstance(condition, bool):
        return Index(then if condition else otherwise)
    return Index(arith.select(condition, Index(then).value, Index(otherwise).value))


def positive(index: Index) -> Index:
    """Returns max(index, 0), for a difference that may have gone negative."""
    if index.static is not None:
        return Index(max(index.static, 0))
    return Index(arith.maxsi(index.value, Index(0).value))


def negate(condition: Condition) -> Condition:
    if isinstance(condition, bool):
        return not condition
    return arith.xori(condition, arith.constant(condition.type, 1))


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else arith.andi(a, b)


def any_of(*conditions: Condition) -> Condition:
    if any(each is True for each in conditions):
        return True
    unknown = [each for each in conditions if each is not False]
    return reduce(arith.ori, unknown) if unknown else False


def loop(start: IndexLike, stop: IndexLike, step: int = 1) -> Iterator[Index]:
    """`for i in loop(...)` emits its body once, inside an `scf.for`."""
    first, last = Index(start).static, Index(stop).static
    if first is not None and last is not None and last - first <= step:
        yield from map(Index, range(first, last, step))
        return
    op = scf.ForOp(Index(start).value, Index(stop).value, Index(step).value)
    with ir.InsertionPoint(op.body):
        yield Index(op.induction_variable)
        scf.YieldOp([])


def blocks(extent: IndexLike, size: int) -> Iterator[tuple[Index, Index]]:
    """Emits a loop over blocks of `size`, and yields (start, length). The last may be short."""
    extent = Index(extent)
    even = extent.static is not None and extent.static % size == 0
    for start in loop(0, extent, size):
        yield start, Index(size) if even else (extent - start).min(size)


def accumulate(
    start: IndexLike,
    stop: IndexLike,
    step: int,
    initial: Sequence[ir.Value],
    advance: Callable[[Index, list[ir.Value]], list[ir.Value]],
) -> list[ir.Value]:
    """Emits a loop in which `advance` updates the carried values, and returns the final ones."""
    first, last = Index(start).static, Index(stop).static
    if first is not None and last is not None and last - first <= step:
        return advance(Index(first), list(initial)) if first < last else list(initial)
    op = scf.ForOp(Index(start).value, Index(stop).value, Index(step).value, list(initial))
    with ir.InsertionPoint(op.body):
        scf.YieldOp(advance(Index(op.induction_variable), list(op.inner_iter_args)))
    return list(op.results)


def accumulate_hot(
    stop: Index,
    step: int,
    initial: Sequence[ir.Value],
    advance: Callable[[Index, list[ir.Value]], list[ir.Value]],
) -> list[ir.Value]:
    """Like `accumulate` from 0, but marks the loop as hot, so that its values stay in registers.

    LLVM assumes the same trip count for every loop. It would take an epilogue, which is nested
    deeper, for the hotter code, and spill the accumulators to hold the epilogue's constants.
    """
    if stop.static is not None and stop.static <= step:
        return accumulate(0, stop, step, initial, advance)
    values = [Index(0).value, *initial]
    types = [each.type for each in values]
    op = scf.WhileOp(types, values)
    with ir.InsertionPoint(test := op.before.blocks.append(*types)):
        goes_on = Index(test.arguments[0]) < stop
        assert isinstance(goes_on, ir.Value)
        operands = [goes_on, arith.constant(goes_on.type, 1)]
        expected = ir.Operation.create("llvm.intr.expect", [goes_on.type], operands)
        scf.ConditionOp(expected.result, list(test.arguments))
    with ir.InsertionPoint(body := op.after.blocks.append(*types)):
        index, *carried = body.arguments
        results = advance(Index(index), carried)
        scf.YieldOp([(Index(index) + step).value, *results])
    return list(op.results)[1:]


def repeat_while(
    initial: Sequence[Index],
    test: Callable[..., tuple[Condition, Sequence[Index]]],
    advance: Callable[..., Sequence[Index]],
) -> list[Index]:
    """Emits an `scf.while` over indices.

    `test` returns the condition, and the values that go to `advance` or become the results.
    """
    types = [ir.IndexType.get()] * len(initial)
    op = scf.WhileOp(types, [each.value for each in initial])
    with ir.InsertionPoint(before := op.before.blocks.append(*types)):
        goes_on, passed = test(*map(Index, before.arguments))
        scf.ConditionOp(goes_on, [each.value for each in passed])
    with ir.InsertionPoint(after := op.after.blocks.append(*types)):
        scf.YieldOp([each.value for each in advance(*map(Index, after.arguments))])
    return list(map(Index, op.results))


def through_last(count: Index, holds: Callable[[Index], Condition]) -> Index:
    """Emits a backward search. Returns 1 + the last index below `count` that `holds`, or 0."""
    truth = ir.IntegerType.get_signless(1)

    def fails(end: Index) -> tuple[Condition, list[Index]]:
        arms = (lambda: negate(holds(end - 1))), (lambda: arith.constant(truth, 0))
        return choose(Index(0) < end, *arms, truth), [end]

    return repeat_while([count], fails, lambda end: [end - 1])[0]


def choose(
    condition: ir.Value,
    then: Callable[[], ir.Value],
    otherwise: Callable[[], ir.Value],
    of: ir.Type,
) -> ir.Value:
    """Emits an `scf.if` that yields one value. Unlike `select`, it runs only one arm."""
    return choose_all(condition, lambda: [then()], lambda: [otherwise()], [of])[0]


def choose_all(
    condition: Condition,
    then: Callable[[], Sequence[ir.Value]],
    otherwise: Callable[[], Sequence[ir.Value]],
    types: Sequence[ir.Type],
) -> list[ir.Value]:
    """Emits an `scf.if` whose arms each yield several values."""
    if isinstance(condition, bool):
        return list(then() if condition else otherwise())
    op = scf.IfOp(condition, list(types), has_else=True)
    for block, arm in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp(list(arm()))
    return list(op.results)


def changed_if(
    condition: Condition,
    values: Sequence[ir.Value],
    change: Callable[[list[ir.Value]], list[ir.Value]],
) -> list[ir.Value]:
    """Returns `change(values)` if the condition holds at run time, and otherwise `values`."""
    return choose_all(
        condition, lambda: change(list(values)), lambda: values, [x.type for x in values]
    )


def when(condition: Condition) -> Iterator[None]:
    """`for _ in when(...)` emits its body inside an `scf.if`. A static condition is folded."""
    if isinstance(condition, bool):
        yield from [None] * condition
        return
    with ir.InsertionPoint(scf.IfOp(condition).then_block):
        yield
        scf.YieldOp([])


def branch(
    condition: Condition, then: Callable[[], object], otherwise: Callable[[], object]
) -> None:
    """Emits an `scf.if` without results, or only the live arm if the condition is static."""

    def run(arm: Callable[[], object]) -> list[ir.Value]:
        arm()
        return []

    choose_all(condition, lambda: run(then), lambda: run(otherwise), [])


def specialize(value: Index, cases: Sequence[int], emit: Callable[[int], object]) -> None:
    """Emits code for each of the ascending `cases`, and runs the first that is at least `value`.

    The tests form a balanced tree: LLVM takes the end of a chain for cold code, and spills there.
    """
    if len(cases) == 1:
        emit(cases[0])
        return
    low, high = cases[: (len(cases) + 1) // 2], cases[(len(cases) + 1) // 2 :]
    branch(
        value <= low[-1],
        lambda: specialize(value, low, emit),
        lambda: specialize(value, high, emit),
    )
