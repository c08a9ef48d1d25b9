"""The tensors that decompositions compute with, and the state of the recording that they join."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tilewright.core.unit import Unit
from tilewright.frontend.recording.symbols import Size, Symbols, static
from tilewright.mlir import ir, tensors
from tilewright_runtime.dtypes import DTYPES, DType, find_dtype


@dataclass
class Recording:
    unit: Unit
    symbols: Symbols = field(default_factory=Symbols)
    checks: list[tuple[Traced, str]] = field(default_factory=list)
    """The checks not yet asserted: a flag of rank 0 that is positive on failure, and a message."""
    checked: dict[object, Traced] = field(default_factory=dict)
    """The index tensors that already have a range check, so that a cache's layers share one."""
    pairs: dict[Parts, Traced] = field(default_factory=dict)
    """The real tensor that each `view_as_complex` came from, which `view_as_real` can return."""
    element_counts: list[Size] = field(default_factory=list)
    """The element count of each tensor that may be materialized in memory."""
    weights: dict[object, tuple[ir.Operation, torch.Tensor, str]] = field(default_factory=dict)
    """Each weight's declaration, values and name, by `storage_key`."""
    rounds: tuple[ir.Value, ...] = ()
    """The counter of each loop that is being recorded, outermost first."""
    generator: Traced | None = None
    """The state of the random generator at the start of the call."""
    draws: int = 0
    constants_read: int = 0
    reads_channels_last: bool = False
    """Whether the current operator's first operand is channels-last in eager PyTorch."""

    def effects(self) -> tuple[int, ...]:
        """Returns counts that change if a decomposition has a side effect or reads a weight."""
        kept = self.checks, self.checked, self.pairs, self.weights
        return *map(len, kept), self.draws, self.constants_read, self.symbols.count

    def name_of(self, weight: Any) -> str:
        values = getattr(weight, "constant", None)
        declared = values is not None and self.weights.get(storage_key(values))
        return declared[2] if declared else "constant"


CURRENT: ContextVar[Recording] = ContextVar("recording")


class Parts(NamedTuple):
    """A complex value as two real ones, so that no later stage sees complex numbers."""

    real: ir.Value
    imaginary: ir.Value


class Traced(torch.Tensor):
    """A contiguous tensor without data, which wraps an SSA value or the `Parts` of a complex one.

    Decompositions write to their own temporaries, through views too. So a view remembers how it was
    made, and is recorded again once its base has a new value.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    constant: torch.Tensor | None = None
    base: tuple[Traced, Callable[[Traced], Traced]] | None = None
    _value: ir.Value
    _base_value: ir.Value

    @staticmethod
    def __new__(cls: type[Traced], value: ir.Value, shape: Sequence[Size], dtype: Any) -> Traced:
        sizes = [size if static(size) is None else static(size) for size in shape]
        strides = _strides(sizes)
        # The storage size is given as 0, since computing it from symbols would be slow.
        self = torch.Tensor._make_wrapper_subclass(
            cls, sizes, strides, dtype=dtype, device="cpu", storage_size=0
        )
        self._value = value
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_args: Any, **_kwargs: Any) -> Any:
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:  # asked by `.data =`
            return True
        raise RuntimeError(f"{func} got a traced tensor outside a recording")

    def __repr__(self) -> str:
        return f"Traced({self.dtype}, {list(self.shape)})"

    @property
    def value(self) -> ir.Value:
        if self.base is not None and self.base[0].value != self._base_value:
            self.assign(self.base[1](self.base[0]))
        return self._value

    @property
    def is_constant(self) -> bool:
        """Whether this is a weight, or a view of one, that has not been written to."""
        _ = self.value
        return self.constant is not None

    def read_constant(self) -> torch.Tensor:
        """Returns the weight's values, and notes that the decomposition depends on them."""
        assert self.constant is not None
        CURRENT.get().constants_read += 1
        return self.constant

    def operand(self) -> ir.Value:
        """Returns the SSA value, cast so that sizes that have since become known are static."""
        if self.is_complex():
            raise NotImplementedError("it takes no complex numbers")
        return tensors.cast(self.value, [static(size) for size in self.shape])

    def snapshot(self) -> Traced:
        """Returns a tensor with the current value, which later writes to this one do not change."""
        copy = Traced(self.value, self.shape, self.dtype)
        copy.constant = self.constant
        return copy

    def assign(self, new: Traced) -> None:
        self._value, self.constant = new.value, None
        if self.base is not None:
            self._base_value = self.base[0].value

    def make_view_of(self, base: Traced, replay: Callable[[Traced], Traced]) -> None:
        self.base, self._base_value = (base, replay), base.value


def part_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a complex type's parts. A real type is returned unchanged."""
    if dtype is torch.complex32:
        raise NotImplementedError("the complex types are complex64 and complex128")
    return dtype.to_real()


def split(z: Any) -> tuple[Any, Any]:
    real, imaginary = (Traced(each, z.shape, part_type(z.dtype)) for each in z.value)
    return real, imaginary


def join(real: Any, imaginary: Any) -> Traced:
    """Makes a complex tensor from two real ones of the same shape and type."""
    part_type(dtype := real.dtype.to_complex())
    return Traced(Parts(real.value, imaginary.value), real.shape, dtype)


def storage_key(values: torch.Tensor) -> object:
    """Returns a key that is equal for tied weights, and for equal views of one weight."""
    return values.data_ptr(), values.dtype, values.shape, values.stride(), values.is_neg()


def supported(dtype: torch.dtype) -> DType:
    found = find_dtype(dtype)
    if found is None:
        raise NotImplementedError(f"{dtype} is not among the types {', '.join(DTYPES)}")
    return found


def element_type(dtype: torch.dtype) -> ir.Type:
    return ir.Type.parse(supported(dtype).name.removeprefix("u"))


def is_unsigned(dtype: torch.dtype) -> bool:
    return supported(dtype).name.startswith("u")


def _strides(sizes: Sequence[Any]) -> list[Size]:
    strides: list[Size] = []
    stride: Size = 1
    for size in reversed(sizes):
        strides.insert(0, stride)
        stride = stride * (max(size, 1) if isinstance(size, int) else size)
    return strides
