"""Runs `arith`, `math`, `vector` and `scf` for many threads at once.

A scalar is an array with an entry for each thread, and a vector has a row for each.
"""

import math
import operator

import ml_dtypes
import numpy as np

from tilewright.mlir import attributes, ir

_DTYPES = {
    "index": np.int64,
    "i1": np.bool_,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}


def dtype_of(of):
    return np.dtype(_DTYPES[str(getattr(of, "element_type", of))])


def _unsigned(x):
    return x if x.dtype == bool else x.view(f"u{x.itemsize}")


def _without_sign(function):
    return lambda *operands: function(*map(_unsigned, operands))


def _select(condition, a, b):
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


_CASTS = ("index_cast", "extsi", "trunci", "extf", "truncf", "sitofp", "fptosi")
_ELEMENTWISE = {
    **dict.fromkeys([*(f"arith.{x}" for x in _CASTS), "llvm.fptrunc"], lambda x: x),
    **dict.fromkeys(["arith.index_castui", "arith.extui", "arith.uitofp"], _unsigned),
    **dict.fromkeys(["arith.addi", "arith.addf"], operator.add),
    **dict.fromkeys(["arith.subi", "arith.subf"], operator.sub),
    **dict.fromkeys(["arith.muli", "arith.mulf"], operator.mul),
    **dict.fromkeys(["arith.maxsi", "arith.maximumf"], np.maximum),
    **dict.fromkeys(["arith.minsi", "arith.minimumf"], np.minimum),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.negf": operator.neg,
    "arith.divf": operator.truediv,
    "arith.maxnumf": np.fmax,
    "arith.select": _select,
    "math.exp": np.exp,
    "math.tanh": np.tanh,
    "math.ceil": np.ceil,
    "math.roundeven": np.rint,
    "math.sqrt": np.sqrt,
    "math.absf": np.abs,
    "math.erf": np.vectorize(math.erf),
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "arith.divui": _without_sign(operator.floordiv),
    "arith.remui": _without_sign(operator.mod),
    "arith.shrui": _without_sign(operator.rshift),
    "arith.minui": _without_sign(np.minimum),
    "arith.maxui": _without_sign(np.maximum),
    **dict.fromkeys(["vector.fma", "math.fma"], lambda a, b, c: a.astype(np.float64) * b + c),
    "vector.from_elements": lambda *lanes: np.stack(lanes, 1),
}
_ORDERS = [np.less, np.less_equal, np.greater, np.greater_equal]
# By the numbers of MLIR's predicates.
_INTEGER_TESTS = [np.equal, np.not_equal, *_ORDERS, *map(_without_sign, _ORDERS)]
_ORDERED = [
    *(lambda a, b: np.zeros(a.shape, bool), np.equal, *_ORDERS[2:], *_ORDERS[:2]),
    *(lambda a, b: (a < b) | (a > b), lambda a, b: (a == a) & (b == b)),
]
_FLOAT_TESTS = [
    *_ORDERED,
    *(lambda a, b, test=x: test(a, b) | (a != a) | (b != b) for x in [*_ORDERED[1:7], _ORDERED[0]]),
]


class Interpreter:
    """An operation is translated once, to a function from its operands to its results.

    The method for `dialect.name` is `dialect_name`. It gets the operation, and gives that function.
    """

    def __init__(self, threads):
        self.threads, self.active = np.arange(threads), np.ones(threads, bool)
        self._values, self._blocks = {}, {}

    def run(self, block, arguments=()):
        """Gives the operands of the block's terminator."""
        if block not in self._blocks:
            *body, last = (op.operation for op in block.operations)
            steps = [(self._translate(x), _keys(x.operands), _keys(x.results)) for x in body]
            self._blocks[block] = _keys(block.arguments), steps, _keys(last.operands)
        (parameters, steps, returned), values = self._blocks[block], self._values
        values.update(zip(parameters, arguments, strict=True))
        for function, operands, results in steps:
            made = function(*(values[each] for each in operands))
            values.update(zip(results, made if isinstance(made, list) else [made], strict=False))
        return [values[each] for each in returned]

    def everywhere(self, value, dtype):
        return np.full((len(self.threads), *np.shape(value)), value, dtype)

    def _translate(self, op):
        if function := _ELEMENTWISE.get(op.name):
            dtype = dtype_of(op.result.type)
            if dtype.kind == "b" and op.name == "arith.trunci":
                return lambda x: x & 1 != 0
            return lambda *operands: function(*operands).astype(dtype, copy=False)
        return getattr(self, op.name.replace(".", "_"))(op)

    def _where(self, mask, block, arguments=()):
        outer, self.active = self.active, self.active & mask
        results = self.run(block, arguments)
        self.active = outer
        return results

    def arith_constant(self, op):
        value = op.attributes["value"]
        if isinstance(value, ir.DenseElementsAttr):
            count = op.result.type.shape[0]
            lanes = [value.get_splat_value().value] * count if value.is_splat else list(value)
        constant = np.array(lanes if isinstance(value, ir.DenseElementsAttr) else value.value)
        everywhere = self.everywhere(constant.astype(dtype_of(op.result.type)), None)
        return lambda: everywhere

    def ub_poison(self, op):
        return lambda: self.everywhere(
            np.zeros(getattr(op.result.type, "shape", ())), dtype_of(op.result.type)
        )

    def arith_cmpi(self, op):
        return _INTEGER_TESTS[attributes.get(op, "predicate")]

    def arith_cmpf(self, op):
        return _FLOAT_TESTS[attributes.get(op, "predicate")]

    def arith_bitcast(self, op):
        dtype = dtype_of(op.result.type)
        return lambda x: np.ascontiguousarray(x).view(dtype)

    llvm_bitcast = arith_bitcast

    def vector_broadcast(self, op):
        (width,) = op.result.type.shape
        return lambda x: np.repeat(x.reshape(-1, 1), width, 1)

    def vector_step(self, op):
        return lambda: self.everywhere(np.arange(op.result.type.shape[0]), np.int64)

    def vector_extract(self, op):
        (lane,) = attributes.get(op, "static_position")
        return lambda x: x[:, lane]

    def vector_to_elements(self, _op):
        return lambda x: list(x.T)

    def vector_shuffle(self, op):
        lanes = attributes.get(op, "mask")
        return lambda a, b: np.concatenate([a, b], 1)[:, lanes]

    def vector_interleave(self, _op):
        return lambda a, b: np.stack([a, b], 2).reshape(len(a), -1)

    def scf_if(self, op):
        arms = [region.blocks[0] if region.blocks else None for region in op.regions]

        def run(condition):
            taken = [
                self._where(mask, arm)
                for mask, arm in zip([condition, ~condition], arms, strict=True)
                if arm and (mask & self.active).any()
            ]
            return [_select(condition, *x) if x[1:] else x[0] for x in zip(*taken, strict=True)]

        return run

    def scf_for(self, op):
        body = op.regions[0].blocks[0]

        def run(index, stop, step, *carried):
            while ((goes_on := index < stop) & self.active).any():
                later = self._where(goes_on, body, [index, *carried])
                carried = [_select(goes_on, *each) for each in zip(later, carried, strict=True)]
                index = index + step
            return list(carried)

        return run

    def scf_while(self, op):
        test, body = (region.blocks[0] for region in op.regions)

        def run(*initial):
            goes_on, *values = self.run(test, initial)
            while (goes_on & self.active).any():
                again, *later = self._where(goes_on, test, self._where(goes_on, body, values))
                values = [_select(goes_on, *each) for each in zip(later, values, strict=True)]
                goes_on = goes_on & again
            return values

        return run


def _keys(values):
    return list(map(hash, values))
