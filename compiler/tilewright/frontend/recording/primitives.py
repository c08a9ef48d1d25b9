"""The few operators that every model is decomposed into. The pass `lower-primitives` lowers them.

Each checks the conditions on its sizes, so that no kernel can access memory outside its tensors.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_or

from tilewright.core.weight_table import load_weight, record_model_scales
from tilewright.frontend.recording.complex_formulas import FORMULAS
from tilewright.frontend.recording.model_scales import scales_of
from tilewright.frontend.recording.symbols import Number, Size, expression_of, static
from tilewright.frontend.recording.traced import (
    CURRENT,
    Parts,
    Traced,
    element_type,
    is_unsigned,
    join,
    part_type,
    split,
    storage_key,
    supported,
)
from tilewright.mlir import ir, tensor, tensors, torch_types
from tilewright.mlir.emit import Index
from tilewright.mlir.locations import located
from tilewright.mlir.scalars import Scalar
from tilewright.numerics import pointwise as elements
from tilewright.patterns import primitive

Shape = Sequence[Size]

# These primitives are folded into their users, so even a huge result takes no memory.
_WITHOUT_STORAGE = ("prims.broadcast_in_dim", "aten.permute", "aten.view", "prims.convert_")
_MOVING = (
    *_WITHOUT_STORAGE,
    *("prims.clone", "prims.view", "prims.where"),
    *("aten.slice", "aten.gather", "aten.scatter"),
)
# On complex tensors these work on each part separately, as does any whose combiner is `add`.
_PART_BY_PART = (
    *("aten.empty", "aten.full", "aten.view", "aten.permute", "prims.broadcast_in_dim"),
    *("aten.slice", "aten.slice_scatter", "aten.gather", "aten.scatter", "prims.clone"),
    *("prims.where", "prims.add", "prims.sub", "prims.neg"),
)


def _record(name: str, inputs: Sequence[Any], shape: Shape, dtype: Any, **settings: Any) -> Tensor:
    """Emits the primitive `name` with a result of this shape and type, and returns that result."""
    if dtype.is_complex:
        return _record_parts(name, inputs, shape, dtype, **settings)
    recording = CURRENT.get()
    computes = settings.get("combiner") or not name.startswith(_MOVING)
    if computes and any(isinstance(x, Traced) and supported(x.dtype).is_float8 for x in inputs):
        raise NotImplementedError("float8 is for storage; convert it first, as with .float()")
    for size in shape:
        torch._check(size >= 0)
    if 0 in map(static, shape):
        name, inputs, settings = "aten.empty", [], {}
    elif not name.startswith(_WITHOUT_STORAGE):
        recording.element_counts.append(math.prod(shape))
    values = [
        torch_types.from_builtin(x.operand(), is_unsigned(x.dtype)) if isinstance(x, Traced) else x
        for x in inputs
    ]
    sizes = _indices(shape)
    builtin = tensors.tensor_type(sizes, element_type(dtype))
    of = torch_types.value_tensor_type(builtin, is_unsigned(dtype))
    result = primitive.create(name, values, sizes, of, **settings)
    return Traced(torch_types.to_builtin(result), shape, dtype)


def _record_parts(
    name: str, inputs: Sequence[Any], shape: Shape, dtype: Any, **settings: Any
) -> Tensor:
    combiner = settings.get("combiner")
    if combiner != "add" and (combiner or name not in _PART_BY_PART):
        raise NotImplementedError("it takes no complex numbers")

    def parts_of(x: Any) -> Sequence[Any]:
        if isinstance(x, Traced) and x.is_complex():
            return split(x)
        return x if isinstance(x, Parts) else (x, x)

    pairs = list(map(parts_of, inputs))
    real, imaginary = ([x[at] for x in pairs] for at in (0, 1))
    return join(*(_record(name, x, shape, part_type(dtype), **settings) for x in (real, imaginary)))


def _bilinear(name: str, x: Tensor, y: Tensor, shape: Shape, dtype: Any, **settings: Any) -> Tensor:
    """Records a product of two tensors. Complex operands take four real products."""
    if not dtype.is_complex:
        return _record(name, [x, y], shape, dtype, **settings)
    ac, ad, bc, bd = (
        _record(name, pair, shape, part_type(dtype), **settings)
        for pair in itertools.product(split(x), split(y))
    )
    return join(ac - bd, ad + bc)


def _indices(sizes: Shape) -> list[Any]:
    return [CURRENT.get().symbols.index(size) for size in sizes]


def _scalar(number: Number, dtype: torch.dtype) -> ir.Value:
    if dtype.is_complex:
        parts = (number.real, number.imag) if isinstance(number, complex) else (number, 0)
        return Parts(*(_scalar(each, part_type(dtype)) for each in parts))
    if isinstance(number, int | float):
        scalar = Scalar.constant(number, element_type(dtype))
    else:
        scalar = elements.convert(CURRENT.get().symbols.scalar(number), element_type(dtype))
    return torch_types.from_builtin(scalar.value, is_unsigned(dtype))


def _is_empty(x: Tensor) -> bool:
    return 0 in map(static, x.shape)


def require_equal(a: Shape, b: Shape) -> None:
    for one, other in zip(a, b, strict=True):
        torch._check(one == other)


def constant(values: Tensor, name: str = "constant") -> Tensor:
    """Loads a weight. Tied weights, and equal views of one weight, are stored once."""
    if values.is_meta or values.layout is not torch.strided:
        raise NotImplementedError(f"'{name}' holds no dense values; load real weights first")
    if values.is_complex():
        return _complex_constant(values, name)
    recording, dtype = CURRENT.get(), supported(values.dtype)
    if not values.numel():
        return full(values.shape, 0, values.dtype)
    stored = torch.uint8 if values.dtype == torch.bool else values.dtype
    key = storage_key(values)
    if key not in recording.weights:
        with torch.utils._python_dispatch._disable_current_modes():
            # torch cannot hand bf16 or float8 to numpy, but it can hand over the bits.
            is_short = values.is_floating_point() and values.itemsize < 4
            bits = values.view(getattr(torch, f"int{8 * values.itemsize}")) if is_short else values
            array: np.ndarray = bits.numpy(force=True).view(dtype.numpy)
            unit, of = recording.unit, tensors.tensor_type(values.shape, element_type(stored))
            recording.weights[key] = unit.weights.declare(unit.op, name, of, array), values, name
            if (scales := scales_of(values)) is not None and values.dtype == torch.float32:
                record_model_scales(recording.weights[key][0], scales.numpy(force=True))
    loaded = Traced(load_weight(recording.weights[key][0]), values.shape, stored)
    result = convert(loaded, values.dtype)
    result.constant = values
    return result


def _complex_constant(values: Tensor, name: str) -> Tensor:
    with torch.utils._python_dispatch._disable_current_modes():
        real, imaginary = values.real, values.resolve_conj().imag
    result = join(constant(real, f"{name}.real"), constant(imaginary, f"{name}.imag"))
    result.constant = values
    return result


def empty(shape: Shape, dtype: torch.dtype) -> Tensor:
    return _record("aten.empty", [], shape, dtype)


def full(shape: Shape, value: Number, dtype: torch.dtype) -> Tensor:
    return _record("aten.full", [_scalar(value, dtype)], shape, dtype)


def iota(length: Size) -> Tensor:
    return _record("prims.iota", [], [length], torch.int64)


def pointwise(name: str, *operands: Tensor | Number, dtype: torch.dtype | None = None) -> Tensor:
    """Records a pointwise primitive on tensors of one shape or rank 0. `dtype` is the result's."""
    chosen = operands[1:] if name == "where" else operands
    if not any(isinstance(each, Tensor) for each in chosen):
        chosen = (torch.full([], chosen[0]), *chosen[1:])
    common = max((each for each in chosen if isinstance(each, Tensor)), key=Tensor.dim).dtype
    shaped = [each.shape for each in operands if isinstance(each, Tensor) and each.dim()]
    for shape in shaped[1:]:
        require_equal(shaped[0], shape)
    if common.is_complex and name in FORMULAS:
        return FORMULAS[name](
            *(convert(x, common) if isinstance(x, Tensor) else full([], x, common) for x in chosen)
        )
    inputs = [
        *operands[: len(operands) - len(chosen)],
        *(convert(x, common) if isinstance(x, Tensor) else _scalar(x, common) for x in chosen),
    ]
    shape = shaped[0] if shaped else ()
    return _record(f"prims.{name}", inputs, shape, dtype or common)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype.is_complex:
        parts = split(x) if x.is_complex() else (x, full(x.shape, 0, part_type(dtype)))
        return join(*(convert(each, part_type(dtype)) for each in parts))
    if x.is_complex():
        return x != 0 if dtype == torch.bool else convert(split(x)[0], dtype)
    return _record("prims.convert_element_type", [x], x.shape, dtype)


def computed_once(x: Tensor) -> Tensor:
    """Forces x into memory, so that all users see one rounding, as a test for its maximum needs."""
    return _record("prims.clone", [x], x.shape, x.dtype)


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterprets the bits of x as another type of the same width."""
    return _record("prims.view_of_dtype", [x], x.shape, dtype)


def broadcast(x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """Broadcasts x to `shape`. Axis `i` of x becomes axis `axes[i]`, and `axes` must ascend."""
    followed = []
    for size, axis in zip(x.shape, axes, strict=True):
        if static(size) == 1:
            is_stretched = static(shape[axis]) != 1
        else:
            is_equal = size == shape[axis]
            is_stretched = CURRENT.get().symbols.is_known_at_call(is_equal) and not is_equal
            torch._check(size == 1 if is_stretched else is_equal)
        followed.append(-1 if is_stretched else axis)
    x = Traced(x.value, [1 if axis < 0 else shape[axis] for axis in followed], x.dtype)
    if followed == list(range(len(shape))):
        return x
    return _record("prims.broadcast_in_dim", [x], shape, x.dtype, axes=followed)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    return _record("aten.permute", [x], [x.shape[axis] for axis in order], x.dtype, order=order)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """Reshapes by regrouping as few axes as possible, so later passes can follow the others."""
    if _is_empty(x) or 0 in map(static, shape):
        torch._check(x.numel() == math.prod(shape))
        return full(shape, 0, x.dtype)
    old, new, runs = list(x.shape), list(shape), []
    while old or new:
        cuts = sorted(itertools.product(range(len(old) + 1), range(len(new) + 1)), key=sum)[1:]
        if old and new and expression_of(old[0]) == expression_of(new[0]):
            cuts = [(1, 1)]
        for merged, made in cuts:
            if expression_of(math.prod(old[:merged])) == expression_of(math.prod(new[:made])):
                break
        else:
            torch._check(math.prod(old) == math.prod(new))
        runs.append((merged, made))
        old, new = old[merged:], new[made:]
    if all(run == (1, 1) for run in runs):
        return Traced(x.value, shape, x.dtype)
    merges, splits = zip(*runs, strict=True)
    return _record("aten.view", [x], shape, x.dtype, merge=merges, split=splits)


def _window(x: Tensor, offsets: Shape, sizes: Shape, steps: Shape) -> dict[str, Any]:
    for extent, offset, size, step in zip(x.shape, offsets, sizes, steps, strict=True):
        torch._check(offset >= 0)
        torch._check(sym_or(size == 0, offset + (size - 1) * step < extent))
    return {"offsets": _indices(offsets), "steps": _indices(steps)}


def extract(x: Tensor, offsets: Shape, sizes: Shape, steps: Shape) -> Tensor:
    window = _window(x, offsets, sizes, steps)
    if list(map(expression_of, sizes)) == list(map(expression_of, x.shape)):
        return x
    return _record("aten.slice", [x], sizes, x.dtype, **window)


def insert(x: Tensor, part: Tensor, offsets: Shape, steps: Shape) -> Tensor:
    if _is_empty(part):
        return x
    window = _window(x, offsets, part.shape, steps) | {"lengths": _indices(part.shape)}
    if any(static(step) != 1 for step in steps):
        return _interleave(x, part, offsets, steps)
    return _record("aten.slice_scatter", [x, part], x.shape, x.dtype, **window)


def _row(x: Tensor, index: Index) -> dict[str, Any]:
    return {"offsets": [index, *[0] * (x.dim() - 1)], "steps": [1] * x.dim()}


def row_of(x: Tensor, index: Index) -> Tensor:
    """Returns `x[index]` without a bounds check, for an index such as a loop's counter."""
    return _record("aten.slice", [x], [1, *x.shape[1:]], x.dtype, **_row(x, index)).squeeze(0)


def with_row(x: Tensor, index: Index, row: Tensor) -> Tensor:
    """Returns a copy of x with `x[index] = row`, without a bounds check."""
    part = row.unsqueeze(0)
    window = _row(x, index) | {"lengths": _indices(part.shape)}
    return _record("aten.slice_scatter", [x, part], x.shape, x.dtype, **window)


def _interleave(x: Tensor, part: Tensor, offsets: Shape, steps: Shape) -> Tensor:
    """Inserts with strides by gather and select: IREE may take it for padding, and drop them."""
    picks: list[int | Tensor] = []
    is_part = full([], True, torch.bool)
    for axis, (offset, step) in enumerate(zip(offsets, steps, strict=True)):
        if static(part.shape[axis] - x.shape[axis]) == 0 and static(step) == 1:
            picks.append(axis)
            continue
        relative = iota(x.shape[axis]).view(-1, *[1] * (x.dim() - 1 - axis)) - offset
        index = pointwise("div", relative, step)
        is_part = (
            is_part & (index * step == relative) & (relative >= 0) & (index < part.shape[axis])
        )
        picks.append(index)
    if not all(statically_known_true(size > 0) for size in part.shape):  # avoids an empty source
        pairs = [(0, int(isinstance(pick, Tensor))) for pick in reversed(picks)]
        part = torch.constant_pad_nd(part, [width for pair in pairs for width in pair])
    return torch.where(is_part, gather(part, picks, x.shape), x)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    # Empty parts are dropped. They are common, since a cache starts empty and is appended to.
    filled = [part for part in parts if not statically_known_true(part.shape[axis] == 0)]
    if len(parts := filled or parts[:1]) == 1:
        return parts[0]
    shape, offsets = list(parts[0].shape), [0] * parts[0].dim()
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = empty(shape, parts[0].dtype)
    for part in parts:
        require_equal([*shape[:axis], part.shape[axis], *shape[axis + 1 :]], part.shape)
        whole = insert(whole, part, offsets, [1] * len(shape))
        offsets[axis] += part.shape[axis]
    return whole


def gather(
    x: Tensor, picks: Sequence[int | Tensor], shape: Shape, is_in_range: bool = False
) -> Tensor:
    """Gathers from x. `picks[i]` indexes its axis `i`: an axis of the result, or an index tensor.

    Index tensors are clamped. `is_in_range` skips that, for those computed from positions alone.
    """
    if _is_empty(x):
        return full(shape, 0, x.dtype)
    for pick, size in zip(picks, x.shape, strict=True):
        if isinstance(pick, int):
            torch._check(shape[pick] <= size)
        else:
            torch._check(sym_or(size > 0, math.prod(shape) == 0))
    indices = [pick.expand(shape) for pick in picks if isinstance(pick, Tensor)]
    axes = [-1 if isinstance(pick, Tensor) else pick for pick in picks]
    return _record(
        "aten.gather", [x, *indices], shape, x.dtype, axes=axes, in_range=is_in_range or None
    )


def scatter(x: Tensor, rows: Tensor, updates: Tensor, combiner: str | None) -> Tensor:
    """Writes or combines `updates[i]` into `x[rows[i]]`, in order. The rows are clamped.

    With a combiner, x and the updates are matrices. Without one, `i` may have several axes.
    """
    if _is_empty(x) or _is_empty(updates):
        return x
    require_equal(updates.shape, [*rows.shape, *x.shape[1:]])
    torch._check(sym_or(x.shape[0] > 0, math.prod(rows.shape) == 0))
    inputs = [x, pointwise("maximum", pointwise("minimum", rows, x.shape[0] - 1), 0), updates]
    return _record("aten.scatter", inputs, x.shape, x.dtype, combiner=combiner)


def identity(combiner: str, dtype: torch.dtype) -> float:
    if combiner in ("add", "bitwise_xor", "mul"):
        return int(combiner == "mul")
    if dtype == torch.bool:
        return combiner == "minimum"
    if dtype.is_floating_point:
        return math.inf if combiner == "minimum" else -math.inf
    return torch.iinfo(dtype).max if combiner == "minimum" else torch.iinfo(dtype).min


def reduce(
    x: Tensor,
    axes: Sequence[int],
    combiner: str,
    start: float | None = None,
    dtype: torch.dtype | None = None,
    **hints: bool,
) -> Tensor:
    """Reduces over `axes`. With a wider `dtype`, short runs may still be summed in x's type."""
    dtype = dtype or x.dtype
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    start = identity(combiner, x.dtype) if start is None else start
    if _is_empty(x):
        return full(shape, start, dtype)
    inputs = [x, _scalar(start, dtype)]
    return _record(
        "prims.reduce", inputs, shape, dtype, axes=list(axes), combiner=combiner, **hints
    )


def reduce_segments(rows: Tensor, starts: Tensor, ends: Tensor, combiner: str) -> Tensor:
    """Reduces `rows[starts[i] : ends[i]]`, in order, into row `i` of the result."""
    shape, start = [starts.shape[0], rows.shape[1]], identity(combiner, rows.dtype)
    if _is_empty(rows):
        return full(shape, start, rows.dtype)
    require_equal(starts.shape, ends.shape)
    inputs = [rows, starts.long(), ends.long(), _scalar(start, rows.dtype)]
    return _record("tilewright.reduce_segments", inputs, shape, rows.dtype, combiner=combiner)


def scan(x: Tensor, axis: int, combiner: str) -> Tensor:
    """Records an inclusive scan along `axis`."""
    if _is_empty(x):
        return x
    return _record("prims.scan", [x], x.shape, x.dtype, axis=axis, combiner=combiner)


def _slide(x: Tensor, window: Shape, steps: Shape, dilations: Shape) -> tuple[Tensor, list[Size]]:
    """Returns x, cropped if need be, and the number of window positions along each last axis."""
    slides = []
    for axis, taps, step, gap in zip(range(-len(window), 0), window, steps, dilations, strict=True):
        reach = (taps - 1) * gap + 1
        torch._check(x.shape[axis] >= reach)
        slides.append((x.shape[axis] - reach) // step + 1)
        if static(slides[-1]) == 1:  # IREE drops this loop, and then wants the sizes to agree
            x = x.narrow(axis, 0, reach)
    return x, slides


def _strides(steps: Shape, dilations: Shape) -> dict[str, Any]:
    """Returns the strides and dilations as attributes, made static for the indexing map."""
    return {"steps": [*map(int, steps)], "dilations": [*map(int, dilations)]}


def reduce_window(
    x: Tensor, window: Shape, steps: Sequence[int], dilations: Sequence[int], combiner: str
) -> Tensor:
    """Reduces a sliding window over the last axes, with no padding."""
    count = len(window)
    x, slides = _slide(x, window, steps, dilations)
    shape = [*x.shape[:-count], *slides]
    settings = _strides(steps, dilations) | {"combiner": combiner, "window": _indices(window)}
    inputs = [x, _scalar(identity(combiner, x.dtype), x.dtype)]
    return _record("prims.reduce_window", inputs, shape, x.dtype, **settings)


def convolve(x: Tensor, filters: Tensor, steps: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """Convolves `[batch, group?, in, ...]` by `[group?, out, in, ...]`, with no padding."""
    count = len(steps)
    *group, features, channels = filters.shape[:-count]
    require_equal(x.shape[1:-count], [*group, channels])
    x, slides = _slide(x, filters.shape[-count:], steps, dilations)
    shape = [x.shape[0], *group, features, *slides]
    if _is_empty(x):
        return full(shape, 0, x.dtype)
    return _bilinear("aten.convolution", x, filters, shape, x.dtype, **_strides(steps, dilations))


def contract(lhs: Tensor, rhs: Tensor, equation: str, dtype: torch.dtype) -> Tensor:
    """Records an einsum of two operands. Each label must appear in at least two of the tensors."""
    inputs, output = equation.split("->")
    sizes: dict[str, Size] = {}
    for label, size in zip(inputs.replace(",", ""), [*lhs.shape, *rhs.shape], strict=True):
        torch._check(sizes.setdefault(label, size) == size)
    shape = [sizes[label] for label in output]
    return _bilinear("tilewright.contract", lhs, rhs, shape, dtype, equation=equation)


def fourier(parts: Tensor, roots: Tensor, is_transposed: bool) -> Tensor:
    """Transforms the lines of `[2, ..., lines, length]`, as `patterns.fourier` describes."""
    *outer, lines, length = parts.shape
    shape = [*outer, length, lines] if is_transposed else parts.shape
    return _record(
        "tilewright.fourier", [parts, roots], shape, parts.dtype, transposed=is_transposed
    )


def argsort(keys: Tensor, count: Size) -> Tensor:
    """Returns the indices of the `count` smallest keys in each row of an integer matrix, stably."""
    if _is_empty(keys) or static(count) == 0:
        return full([keys.shape[0], count], 0, torch.int64)
    return _record("aten.argsort", [keys], [keys.shape[0], count], torch.int64)


def count_less(keys: Tensor, queries: Tensor) -> Tensor:
    """Counts, for each query, the smaller keys in its sorted row. Both are integer matrices."""
    if _is_empty(keys):
        return full(queries.shape, 0, torch.int64)
    torch._check(keys.shape[0] == queries.shape[0])
    return _record("aten.searchsorted", [keys, queries], queries.shape, torch.int64)


def read_scalar(x: Tensor) -> Scalar:
    """Reads the only element of x on the host."""
    return Scalar(tensor.extract(reshape(x, []).operand(), []), is_unsigned(x.dtype))


def check(holds: Tensor, problem: str) -> None:
    """Records a check that makes the call fail, after it has run, unless all of `holds` is true."""
    known = holds.read_constant() if holds.is_constant else None
    with torch.utils._python_dispatch._disable_current_modes():
        is_true = known is not None and bool(known.all())
    if not is_true and not statically_known_true(holds.numel() == 0):
        failed = reduce(
            convert(~holds, torch.int32), range(holds.dim()), "maximum", 0, is_short=True
        )
        CURRENT.get().checks.append((failed, located(problem)))


def check_range(index: Tensor, size: Size, problem: str) -> None:
    """Like `check`, for the condition that int64 indices lie in [0, size)."""
    if index.is_constant or _is_empty(index) or not index.dim():
        check((index >= 0) & (index < size), problem)
    else:
        failed = _record(
            "tilewright.check_range", [index, _scalar(size, index.dtype)], [], torch.int32
        )
        CURRENT.get().checks.append((failed, located(problem)))
