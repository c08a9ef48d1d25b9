"""Symbolic sizes: their values in the IR, and the conditions on them that a trace relies on."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilewright.mlir import cf, ir, math
from tilewright.mlir.emit import Index
from tilewright.mlir.locations import located
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright.numerics.pointwise import POINTWISE

Size: TypeAlias = int | torch.SymInt
Number: TypeAlias = float | torch.SymInt | torch.SymFloat | torch.SymBool

CONVENTIONAL_MINIMUM = 2
"""The least value that export assumes of any dynamic size, whether or not the model needs it."""


class Symbols(ShapeEnv):
    """A recording's symbolic sizes. Unlike export's they may be 0 or 1, unless a guard says not.

    A condition on the arguments' sizes is a guard, which the runtime checks before a call. One on
    a size that depends on data is asserted in the IR, where it arises.
    """

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.names: dict[sympy.Symbol, str] = {}
        """The signature's name for each symbol of the arguments."""
        self.least_size: Callable[[int], int] = lambda low: low * (low > CONVENTIONAL_MINIMUM)
        """Maps the start of an exported symbol's range to the least value that a call may have."""
        self._adopted: dict[sympy.Symbol, torch.SymInt] = {}
        self._values: dict[sympy.Symbol, Scalar] = {}
        self._outer: set[sympy.Symbol] = set()
        """The symbols that were defined before the innermost region that is being recorded."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Encloses a region that may not run, so its assertions on outer symbols end with it."""
        outer, self._outer = self._outer, set(self._values)
        try:
            yield
        finally:
            self._outer = outer

    @property
    def count(self) -> int:
        """The number of symbols that have a value in the IR."""
        return len(self._values)

    def is_local(self, number: Number) -> bool:
        return not expression_of(number).free_symbols <= self._outer

    def declare(
        self, exported: sympy.Symbol, name: str, example: int, bounds: tuple[int, int | None]
    ) -> None:
        source = ConstantSource(name)
        symbol = self.create_symbol(example, source, DimDynamic.DYNAMIC, positive=None)
        high = sys.maxsize - 1 if bounds[1] is None else bounds[1]
        self.constrain_symbol_range(symbol, bounds[0], high)
        self.names[symbol] = name
        self._adopted[exported] = self.create_symintnode(symbol, hint=example)

    def adopt_argument(self, exported: torch.SymInt, number: Size, name: str) -> None:
        """Binds a dynamic integer argument, and asserts export's conditions on it in the IR."""
        expression = expression_of(exported)
        if self.can_adopt(exported):  # the trace has found it equal to something
            conditions = {f"equal {self._spelled(exported)}": number == self.adopt(exported)}
        else:
            self._adopted[expression] = number
            bounds = exported.node.shape_env.bound_sympy(expression)
            low = self.least_size(int(max(bounds.lower, 0)))
            conditions = {f"be at least {low}": number >= low}
            if bounds.upper < sys.maxsize - 1:
                conditions[f"be at most {bounds.upper}"] = number <= int(bounds.upper)
        for rule, holds in conditions.items():
            cf.AssertOp(self.scalar(holds).value, f"the argument {name} must {rule}")
            super().guard_or_defer_runtime_assert(expression_of(holds), rule)

    def _spelled(self, exported: Size) -> str:
        renamed = {symbol: sympy.Symbol(name) for symbol, name in self.names.items()}
        return str(expression_of(self.adopt(exported)).subs(renamed))

    def can_adopt(self, size: Number) -> bool:
        return expression_of(size).free_symbols <= self._adopted.keys()

    def adopt(self, size: Number) -> Any:
        """Translates a size of the exported graph into our symbols."""
        if isinstance(size, int | float):
            return size
        if isinstance(size, torch.SymFloat):
            ours = {symbol: expression_of(each) for symbol, each in self._adopted.items()}
            return self.create_symfloatnode(size.node.expr.xreplace(ours), hint=size.node.hint)
        return sympy_interp(PythonReferenceAnalysis, self._adopted, size.node.expr)

    def bind(self, size: Size, value: Index) -> None:
        """Derives a symbol's SSA value from an argument's size, if the size is linear in it."""
        expression = expression_of(size)
        if len(expression.free_symbols) == 1 and not expression.free_symbols & self._values.keys():
            (symbol,) = expression.free_symbols
            offset, factor = expression.subs(symbol, 0), expression.coeff(symbol)
            if factor and expression == factor * symbol + offset:
                self._values[symbol] = Scalar.of_index((value - int(offset)) // int(factor))

    def unknown(self, value: Scalar) -> Number:
        """Returns a new unbacked symbol for a value that depends on data."""
        number = (
            self.create_unbacked_symfloat() if value.is_float else self.create_unbacked_symint()
        )
        self._values[number.node.expr] = value.to(_type(value.is_float))
        self.pending_fresh_unbacked_symbols.clear()
        return number

    def is_known_at_call(self, number: Number) -> bool:
        return expression_of(number).free_symbols <= self.names.keys()

    def index(self, size: Size) -> Index:
        known = static(size)
        return self.scalar(size).to_index() if known is None else Index(known)

    def scalar(self, number: Number) -> Scalar:
        """Emits the value of a symbolic number, as an i64, an f64 or an i1."""
        return self._evaluate(expression_of(number))

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:
        depends_on_data = not orig_expr.free_symbols <= self.names.keys()
        if depends_on_data and self._maybe_evaluate_static(orig_expr) is None:
            message = located(f"a size that depends on the data does not satisfy {orig_expr}")
            cf.AssertOp(self._evaluate(orig_expr).value, message)
            if orig_expr.free_symbols & self._outer:  # it need not hold after the region
                return True
        return super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node)

    def _evaluate(self, expression: Any) -> Scalar:
        if expression in (sympy.true, sympy.false):
            return Scalar.constant(bool(expression), integer(1))
        if expression.is_Atom:
            if expression.is_Symbol:
                return self._values[expression]
            return Scalar.constant(expression, _type(not expression.is_Integer))
        if isinstance(expression, sympy.Piecewise):
            *cases, (result, _) = ([*map(self._evaluate, case.args)] for case in expression.args)
            for value, condition in reversed(cases):
                result = where(condition, value, result)
            return result
        if isinstance(expression, sympy.Pow) and expression.exp.is_Integer and expression.exp > 0:
            return reduce(operator.mul, [self._evaluate(expression.base)] * int(expression.exp))
        kind = type(expression).__name__
        if kind not in _FUNCTIONS:
            raise NotImplementedError(f"{kind} of a dynamic size")
        operands = [self._evaluate(each) for each in expression.args]
        if kind in _OF_FLOATS or any(each.is_float for each in operands):
            operands = [each.to(_type(is_float=True)) for each in operands]
        function = _FUNCTIONS[kind]
        return reduce(function, operands) if len(operands) > 1 else function(*operands)


def expression_of(number: Number) -> Any:
    return sympy.sympify(number) if isinstance(number, int | float) else number.node.expr


def static(size: Size) -> int | None:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else None


def _type(is_float: bool) -> ir.Type:
    return ir.F64Type.get() if is_float else integer(64)


def _truncate(x: Scalar) -> Scalar:
    """Truncates an f64 to an i64 by adding 2**52, since IREE's host code lacks the conversion."""
    unit = x.like(2.0**52)
    whole = (abs(x).call(math.floor) + unit).bits - unit.bits
    return where(x < 0, -whole, whole)


def _rounding(build: Callable[..., ir.Value]) -> Callable[[Scalar], Scalar]:
    return lambda x: _truncate(x.call(build)) if x.is_float else x


_OF_FLOATS: dict[str, Callable[..., Scalar]] = {
    "ToFloat": lambda x: x,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": lambda x, y: x.call(math.powf, y),
    "OpaqueUnaryFn_sqrt": lambda x: x.call(math.sqrt),
}
_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **_OF_FLOATS,
    "Add": operator.add,
    "Mul": operator.mul,
    "Abs": abs,
    "Min": Scalar.min,
    "Max": Scalar.max,
    "FloorDiv": POINTWISE["floor_divide"],
    "CleanDiv": POINTWISE["div"],
    "Mod": POINTWISE["remainder"],
    "PythonMod": POINTWISE["remainder"],
    "TruncToInt": _truncate,
    "FloorToInt": _rounding(math.floor),
    "CeilToInt": _rounding(math.ceil),
    "RoundToInt": _rounding(math.roundeven),
    "Identity": lambda x: x,
    "Equality": Scalar.equals,
    "Unequality": Scalar.differs,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.invert,
}
"""The emitter for each kind of symbolic expression, by the name of sympy's or PyTorch's class."""
