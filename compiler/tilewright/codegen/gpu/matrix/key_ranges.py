"""Finds, before a workgroup starts, the blocks of keys that its masks hide or show whole.

The blocks are prefetched, so this cannot be decided as each one comes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen.common.points import Point
from tilewright.codegen.common.visibility import shown
from tilewright.codegen.gpu.workgroups import Team, Workgroup
from tilewright.mlir import arith, attributes, emit, ir, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.patterns.attention import Attention, Hidden
from tilewright.schedule.gpu_variants import GpuVariant
from tilewright.targets.gpus import THREADS

_FOLLOW_OPERANDS = ("arith.addi", "arith.andi", "arith.ori", "arith.index_cast", "arith.extsi")
_Predicate = arith.CmpIPredicate
_SIGNS = {_Predicate.sgt: 1, _Predicate.sge: 1, _Predicate.slt: -1, _Predicate.sle: -1}


@dataclass(frozen=True)
class KeyRanges:
    op: Attention
    group: Workgroup
    variant: GpuVariant
    point: Point
    row: Index
    """The workgroup's first query."""

    def count_seen(self, sees_all: emit.Condition) -> Index:
        """Counts the blocks up to the last one in which a query of the workgroup needs a key."""
        kc, thread = self.variant.kc, self.group.thread
        count = self._keys.ceildiv(kc)

        def sees_first(block: Index) -> ir.Value:
            return self._sees(thread % self.variant.mc, block * kc)

        def sees_any(block: Index) -> ir.Value:
            key = (block * kc + thread % kc).min(self._keys - 1)

            def add(at: Index, found: list[ir.Value]) -> list[ir.Value]:
                return [arith.ori(found[0], self._sees(at + thread // kc, key))]

            nothing = Scalar.constant(0, integer(1)).value
            return emit.accumulate(0, self.variant.mc, THREADS // kc, [nothing], add)[0]

        if sees_all is True:
            return count
        search = _count_leading if self.hides_a_suffix else emit.through_last
        last = search(count, sees_first if self.hides_a_suffix else sees_any)
        return self._agreed(emit.select(sees_all, count, last), arith.maxui)

    def count_whole(self) -> Index:
        """Counts the leading blocks in which every query of the workgroup sees every key."""
        kc, query = self.variant.kc, self.group.thread % self.variant.mc
        if not self.hides_a_suffix:
            return Index(0)
        if not self.op.masks:
            return self._keys // kc
        last = _count_leading(self._keys // kc, lambda at: self._sees(query, at * kc + kc - 1))
        return self._agreed(last, arith.minui)

    def open_masks(self) -> dict[ir.Value, ir.Value]:
        """Returns the constant value that each mask has within a block that is all visible."""
        return {
            each.operand.value: Scalar.constant(each.hides is Hidden.WHERE_FALSE, integer(1)).value
            for each in self.op.masks
        }

    @cached_property
    def hides_a_suffix(self) -> bool:
        """Whether a query that sees a key sees all before it, as under a causal mask."""
        if any(each.hides is Hidden.WHERE_LOW for each in self.op.masks):
            return False
        key = Index(0).value
        if not self.op.masks:
            return True
        return _trend(self._sees(self.group.thread, Index(key)), key) in (0, -1)

    @property
    def _keys(self) -> Index:
        return self.point.length(self.op.keys)

    def _sees(self, query: Index, key: Index) -> ir.Value:
        op = self.op
        query = (self.row + query).min(self.point.length(op.queries) - 1)
        point = self.point.at(op.queries, query).at(op.keys, key)
        lenient = Scalar.constant(0, integer(1))
        return shown(point, op, lenient.value)

    def _agreed(self, count: Index, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> Index:
        own = arith.index_castui(integer(32), count.value)
        agreed = Team(self.group, THREADS).combined(own, combine)
        return self.group.uniform(Index(arith.index_castui(ir.IndexType.get(), agreed)))


def _count_leading(count: Index, holds: Callable[[Index], ir.Value]) -> Index:
    """Counts by bisection the numbers for which something holds, which must be the first ones."""

    def halve(low: Index, high: Index) -> list[Index]:
        is_above = holds(middle := (low + high) // 2)
        return [emit.select(is_above, middle + 1, low), emit.select(is_above, high, middle)]

    return emit.repeat_while([Index(0), count], lambda *x: (x[0] < x[1], x), halve)[0]


def _trend(value: ir.Value, key: ir.Value) -> int | None:
    """Finds how a value moves as the key's index grows.

    Returns 1 if it never falls, -1 if it never rises, 0 if it is constant, and None if unknown.
    """
    known: dict[ir.Value, int | None] = {key: 1}

    def trend(of: ir.Value) -> int | None:
        if of not in known:
            op = ops.producer(of)
            known[of] = 0 if op is None else _combined(op, list(map(trend, ops.all_operands(op))))
        return known[of]

    return trend(value)


def _combined(op: ir.Operation, trends: list[int | None]) -> int | None:
    if not any(each != 0 for each in trends):
        return 0
    is_truth = op.result.type == integer(1) if len(op.results) == 1 else False
    if op.name in ("arith.andi", "arith.ori") and not is_truth:
        return None
    if op.name in _FOLLOW_OPERANDS:
        signs = [1] * len(trends)
    elif op.name == "arith.subi":
        signs = [1, -1]
    elif op.name == "arith.cmpi" and (sign := _SIGNS.get(attributes.get(op, "predicate"))):
        signs = [sign, -sign]
    elif op.name == "arith.xori" and is_truth and _is_true(op.operands[1]):
        signs = [-1, 1]
    else:
        return None
    moved = {each and each * sign for each, sign in zip(trends, signs, strict=True)} - {0}
    return moved.pop() if len(moved) == 1 else None


def _is_true(value: ir.Value) -> bool:
    constant = ops.producer(value, "arith.constant")
    return constant is not None and bool(attributes.get(constant, "value"))
