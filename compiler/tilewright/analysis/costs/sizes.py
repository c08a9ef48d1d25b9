"""Reads the index arithmetic of the IR, at any stage, as formulas over the signature's names."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

from tilewright.analysis.costs.formula import ONE, ZERO, Formula, extreme, product, total
from tilewright.core.unit import ENTRY, Unit
from tilewright.mlir import attributes, extents, ir, ops, tags, tensors
from tilewright.mlir.extents import Extent, Symbol
from tilewright_runtime.format.costs import UNKNOWN, dimension_name
from tilewright_runtime.format.signature import Signature

LOAD, STORE = (f"iree_tensor_ext.dispatch.tensor.{each}" for each in ("load", "store"))

_ARITHMETIC: dict[str, Callable[[Formula, Formula], Formula]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    **dict.fromkeys(("arith.divui", "arith.divsi", "arith.floordivsi"), operator.floordiv),
    **dict.fromkeys(("arith.remui", "arith.remsi"), operator.mod),
    **dict.fromkeys(("arith.ceildivui", "arith.ceildivsi"), Formula.ceildiv),
    "util.align": lambda size, unit: size.ceildiv(unit) * unit,
}
_AFFINE: dict[type, Callable[[Formula, Formula], Formula]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: Formula.ceildiv,
}
_LOGIC: dict[str, Callable[[Formula, Formula], Formula]] = {
    "arith.andi": operator.mul,
    "arith.ori": lambda a, b: a + b - a * b,
    "arith.xori": lambda a, b: a + b - a * b - a * b,
}
# By the number of the predicate. Sizes are small, so a sign makes no difference.
_COMPARISONS = ("==", "!=", *("<", "<=", ">", ">=") * 2)
_UNCHANGED = (
    *(f"arith.{each}" for each in ("index_cast", "index_castui", "extui", "extsi", "trunci")),
    "util.assume.int",
    "util.optimization_barrier",
    "iree_tensor_ext.dispatch.workload.ordinal",
)
# A formula that names its parts twice at each of many steps would outgrow any file.
_LONGEST_FORMULA = 50_000


class Sizes:
    def __init__(self, entry: ir.Operation | None, signature: Signature) -> None:
        arguments = [] if entry is None else ops.body(entry).arguments
        self._specs = dict(zip(arguments, [*signature.inputs, *signature.state], strict=True))
        self.state = list(self._specs)[len(signature.inputs) :]
        self._least = {name: low for name, (low, _) in signature.ranges.items()}
        self._known: dict[ir.Value, Formula] = {}
        self._passed: dict[ir.Value, ir.Value] = {}
        self._unknowns = itertools.count(1)

    def enter(self, function: ir.Operation, operands: Sequence[ir.Value]) -> None:
        """Makes the function's arguments stand for the operands of this call from here on."""
        self._passed = dict(zip(ops.body(function).arguments, operands, strict=False))
        inner = [x for op in ops.statements(function) for x in op.results]
        for value in [*self._passed, *inner]:
            self._known.pop(value, None)

    def of_index(self, index: ir.Value) -> Formula:
        # A sum of a thousand offsets is too deep for recursion.
        pending = [index]
        while pending:
            value = pending[-1]
            op = ops.producer(value)
            sources = [x for x in op.operands if _is_integer(x)] if op else []
            if value in self._known:
                pending.pop()
            elif missing := [each for each in sources if each not in self._known]:
                pending += missing
            else:
                found = self._compute(value, op)
                is_short = len(str(found)) <= _LONGEST_FORMULA
                self._known[value] = found if is_short else self._unknown()
        return self._known[index]

    def of_extent(self, extent: Extent) -> Formula:
        return product([Formula.of(extent.factor), *map(self._of_symbol, extent.symbols)])

    def elements(self, tensor: ir.Value) -> Formula:
        return product(map(self.of_extent, extents.shape_of(tensor)))

    def least(self, *parts: Formula) -> Formula:
        return extreme("min", parts, self._least)

    def most(self, *parts: Formula) -> Formula:
        return extreme("max", parts, self._least)

    def _unknown(self) -> Formula:
        """Makes an unknown size with a name of its own, so that no two cancel."""
        return Formula.of(f"{UNKNOWN}{next(self._unknowns)}")

    def _of_symbol(self, symbol: Symbol) -> Formula:
        value, axis = symbol
        if axis is None:
            return self.of_index(value)
        if load := ops.producer(value, LOAD):
            position = tensors.static_shape(value)[:axis].count(None)
            return self.of_index(load.opview.sizes[position])
        if spec := self._specs.get(value):
            return Formula.of(spec.shape[axis] or dimension_name(spec, axis))
        if call := ops.producer(value, "util.call"):
            return self._of_result(call, value.result_number, axis)
        if source := _shaped_like(value):
            return self.of_extent(extents.of_axis(source, axis))
        return self._unknown()

    def _of_result(self, call: ir.Operation, position: int, axis: int) -> Formula:
        """Returns a size of a call's result.

        A dispatch function's sizes are products of arguments.
        """
        module = ops.statement_of(call).parent.parent
        callee = ir.SymbolTable(module)[attributes.get(call, "callee")]
        if tags.KIND not in callee.attributes:
            return self._unknown()
        size = extents.of_axis(ops.returned(callee)[position], axis)
        if any(own is not None or ops.producer(x) for x, own in size.symbols):
            return self._unknown()
        factors = (self.of_index(call.operands[x.arg_number]) for x, _ in size.symbols)
        return product([Formula.of(size.factor), *factors])

    def _compute(self, value: ir.Value, op: ir.Operation | None) -> Formula:
        if op is None:
            return self.of_index(self._passed[value]) if value in self._passed else self._unknown()
        name, parts = op.name, [self._known.get(each, ZERO) for each in op.operands]
        if name == "arith.subi" and (found := parts[1].arguments_of("max")):
            return self.least(*(parts[0] - each for each in found))
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*parts)
        if name in _UNCHANGED:
            return parts[value.result_number]
        if name in ("affine.apply", "affine.min", "affine.max"):
            layout = op.attributes["map"].value
            parts = [_affine(each, parts, layout.n_dims) for each in layout.results]
        match name.partition(".")[2], parts:
            case "constant", _:
                return Formula.of(int(attributes.get(op, "value")))
            case "apply", _:
                return total(parts)
            case "minui" | "minsi" | "min", _:
                return self.least(*parts)
            case "maxui" | "maxsi" | "max", _:
                return self.most(*parts)
            case "shli" | "shrui" | "shrsi", [number, bits] if bits.static is not None:
                power = Formula.of(1 << bits.static)
                return number * power if name == "arith.shli" else number // power
            case "cmpi", [a, b]:
                return self._compare(a, _COMPARISONS[attributes.get(op, "predicate")], b)
            case "select", [condition, a, b]:
                return a * condition + b * (ONE - condition)
            case _, [a, b] if name in _LOGIC and str(value.type) == "i1":
                return _LOGIC[name](a, b)
            case "dim", [_, axis] if axis.static is not None:
                return self.of_extent(extents.of_axis(op.operands[0], axis.static))
            case "buffer_view.dim", _:
                return self._of_symbol((op.operands[0], attributes.get(op, "index")))
        return self._unknown()

    def _compare(self, a: Formula, relation: str, b: Formula) -> Formula:
        """Builds a comparison, and folds the test for a negative remainder in IREE's floor
        division."""
        if relation in ("<", ">=") and a.covers(b, self._least):
            return Formula.of(int(relation == ">="))
        return Formula.of(f"{a} {relation} {b}")


def sizes_by_entry(unit: Unit) -> dict[str, Sizes]:
    """Returns each entry point's sizes. IR that only `opt` has read has no signature or names."""
    found = {name: Sizes(unit.entries[name], each) for name, each in unit.signatures.items()}
    return found or {ENTRY: Sizes(None, Signature((), (), (), None))}


def _shaped_like(tensor: ir.Value) -> ir.Value | None:
    """Finds a value of the same shape across a loop, a scan or a barrier, as `extents` cannot."""
    if (op := ops.producer(tensor)) is None:
        loop = tensor.owner.owner.operation
        return loop.opview.initArgs[tensor.arg_number - 1] if loop.name == "scf.for" else None
    if op.name.startswith(("scf.for", "linalg.", "iree_linalg_ext.", "util.optimization_barrier")):
        return op.operands[len(op.operands) - len(op.results) + tensor.result_number]
    return None


def _is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.IndexType | ir.IntegerType)


def _affine(expression: ir.AffineExpr, operands: Sequence[Formula], dimensions: int) -> Formula:
    match expression:
        case ir.AffineConstantExpr():
            return Formula.of(expression.value)
        case ir.AffineDimExpr():
            return operands[expression.position]
        case ir.AffineSymbolExpr():
            return operands[dimensions + expression.position]
    sides = (_affine(each, operands, dimensions) for each in (expression.lhs, expression.rhs))
    return _AFFINE[type(expression)](*sides)
