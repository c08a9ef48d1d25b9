"""Counts the arithmetic and the bytes of a dispatch for the roofline, from its linalg form."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.contraction import TiledContraction, read_contraction, scheduled_ops
from tilewright.analysis.costs.formula import ONE, ZERO, Formula, product, total
from tilewright.analysis.costs.sizes import LOAD, STORE, Sizes
from tilewright.mlir import extents, ir, linalg, ops, tags, tensors
from tilewright.mlir.structured import is_tensor
from tilewright.patterns.attention import Attention
from tilewright.patterns.checks import joined_axes
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.fourier import as_fourier
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.segments import has_segments
from tilewright.patterns.views import RESHAPES, view_of
from tilewright.schedule.cpu_variants import PackedOnce, cpu_schedules
from tilewright.targets import Cpu, Gpu
from tilewright_runtime.format.costs import KEYS_READ, KEYS_SEEN, Work

_OPERATIONS = {"math.fma": 2} | {
    f"arith.{name}f": 1 for name in ("add", "sub", "mul", "div", "maximum", "minimum")
}
_TIE = "flow.tensor.tie_shape"
_VIEWS = (*RESHAPES, _TIE, "tensor.extract_slice")
_SAME_MEMORY = (*RESHAPES, "flow.tensor.reshape", "flow.tensor.bitcast", "hal.tensor.import")


@dataclass(frozen=True)
class Arithmetic:
    operations: Formula
    products_per_lane: float = 1
    """The factor by which its instructions multiply faster than an FMA of f32."""
    masked: Attention | None = None
    """The attention, if it has a mask. `operations` still counts the keys that its kernel skips."""


Counter = Callable[[ir.Operation, Sizes, Cpu | Gpu], Arithmetic]


def of_loops(function: ir.Operation, sizes: Sizes, _processor: Cpu | Gpu) -> Arithmetic:
    return Arithmetic(_of_statements(function, sizes))


def of_contractions(function: ir.Operation, sizes: Sizes, processor: Cpu | Gpu) -> Arithmetic:
    """Counts the contractions and their epilogues, but no packing, quantizing or dequantizing."""
    contractions = list(map(read_contraction, scheduled_ops(function)))
    rest = _of_statements(function, sizes, {op for each in contractions for op in each.operations})
    operations = total([*(_of_contraction(each, sizes) for each in contractions), rest])
    return Arithmetic(operations, max(_products_per_lane(each, processor) for each in contractions))


def of_attention(function: ir.Operation, sizes: Sizes, _processor: Cpu | Gpu) -> Arithmetic:
    (op,) = scheduled_attention(function)
    roundings = {each for each in ops.statements(function) if tags.ROUNDS in each.attributes}
    return Arithmetic(_of_statements(function, sizes, roundings), masked=op if op.masks else None)


def of_transform(function: ir.Operation, sizes: Sizes, _processor: Cpu | Gpu) -> Arithmetic:
    """Counts only the epilogue of a Winograd transform.

    The IR has the transform as dense products, and a direct convolution for results that are not
    finite. The kernel does a few additions in their place, so counting them would overstate it.
    """
    marks = tags.WINOGRAD, tags.RECOMPUTES
    transforms = {op for op in ops.statements(function) if any(x in op.attributes for x in marks)}
    return Arithmetic(_of_statements(function, sizes, transforms))


def of_chain(function: ir.Operation, sizes: Sizes, processor: Cpu | Gpu) -> Arithmetic:
    """Counts several kernels that run strip by strip as one, by the rule for the first of them."""
    is_transformed = any(tags.WINOGRAD in each.attributes for each in ops.statements(function))
    is_contraction = scheduled_ops(function) and not is_transformed
    return (of_contractions if is_contraction else of_transform)(function, sizes, processor)


def of_fourier(function: ir.Operation, sizes: Sizes, _processor: Cpu | Gpu) -> Arithmetic:
    """Takes the usual count, of 5 n log2(n) for n complex numbers, which are 2 n elements."""
    (op,) = filter(None, map(as_fourier, ops.statements(function)))
    butterflies = sizes.elements(op.source) * Formula.of(round(2.5 * math.log2(op.length)))
    return Arithmetic(total([butterflies, _of_statements(function, sizes, {op.op})]))


class WorkCounter:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._state = set(self._sizes.state)

    def count(
        self,
        function: ir.Operation,
        operands: Sequence[ir.Value],
        results: Sequence[ir.Value],
        processor: Cpu | Gpu,
        counter: Counter = of_loops,
    ) -> Work:
        """Counts the work of one call of a dispatch function. Calls must come in program order."""
        sizes = self._sizes
        sizes.enter(function, operands)
        arithmetic = counter(function, sizes, processor)
        operations = arithmetic.operations
        read = {x: _bytes_read(x, sizes) for x in ops.body(function).arguments}
        # A check of indices has a flag that it sets on failure, which a good call never touches.
        checks = [op for op in ops.statements(function) if joined_axes(op) is not None]
        read |= {op.operands[1]: ZERO for op in checks}
        # A call binds KEYS_SEEN to the keys of the average query, and KEYS_READ to those of any.
        if attention := arithmetic.masked:
            keys = sizes.of_extent(attention.extent(attention.keys))
            operations = _part(operations, sizes.least(keys, Formula.of(KEYS_SEEN)), keys)
            bases = {
                ops.origin(view_of(x.value).base, _TIE) for x in (attention.key, attention.value)
            }
            for each in bases & read.keys():
                read[each] = _part(read[each], sizes.least(keys, Formula.of(KEYS_READ)), keys)
        stored = [
            x
            for x, operand in zip(read, operands, strict=False)
            if self._is_weight_or_state(operand)
        ]
        written = [op.operands[0] for op in ops.walk(function, STORE)]
        for own, result in zip(ops.returned(function), results, strict=False):
            if (scatter := as_scatter(ops.producer(own))) is None:
                written += [] if ops.producer(own) in checks else [own]
            elif ops.origin(scatter.target, _TIE) in stored:
                self._state.add(result)
        return Work(
            str(operations),
            str(total([*read.values(), *(_bytes(x, sizes.elements(x)) for x in written)])),
            str(total(read[each] for each in stored)),
            arithmetic.products_per_lane,
            attention is not None,
        )

    def _is_weight_or_state(self, operand: ir.Value) -> bool:
        source = ops.origin(operand, *_SAME_MEMORY)
        return source in self._state or ops.producer(source, "util.global.load") is not None


def _of_statements(
    function: ir.Operation, sizes: Sizes, skipped: Container[ir.Operation] = ()
) -> Formula:
    return total(_of_loops(op, sizes) for op in ops.statements(function) if op not in skipped)


def _part(amount: Formula, some: Formula, whole: Formula) -> Formula:
    return amount * some // whole


def _of_contraction(tiled: TiledContraction, sizes: Sizes) -> Formula:
    """Counts a contraction's operations, without those on the padding of its tiles."""
    *_, outer_k, _, inner_k = map(sizes.of_extent, extents.shape_of(tiled.lhs.tiles))
    return Formula.of(2) * sizes.elements(tiled.unpack.result) * outer_k * inner_k


def _products_per_lane(tiled: TiledContraction, processor: Cpu | Gpu) -> float:
    if isinstance(tensors.element_type(tiled.unpack.result), ir.F64Type):
        return 0.5
    # The last variant is that for the most rows, at which the arithmetic is the limit.
    variant = cpu_schedules(tiled.mmt4d)[0].variants[-1] if isinstance(processor, Cpu) else None
    if (
        isinstance(processor, Cpu)
        and isinstance(variant, PackedOnce)
        and (quantized := tiled.rhs.quantized)
    ):
        microkernel = processor.vectors.microkernel(
            variant.row_type, f"i{quantized.int_format.bits}"
        )
        return microkernel.products if microkernel else 1
    instruction = tiled.word_microkernel(processor.vectors) if isinstance(processor, Cpu) else None
    return variant.microkernel(instruction).products if variant and instruction else 1


def _of_loops(op: ir.Operation, sizes: Sizes) -> Formula:
    if not op.name.startswith("linalg.") or not op.regions:
        return ZERO
    each = sum(_OPERATIONS.get(x.name, x.name.startswith("math.")) for x in ops.walk(op))
    each = 2 if as_contraction(op) else each
    return Formula.of(each) * _iterations(op, sizes) if each else ZERO


def _iterations(op: ir.Operation, sizes: Sizes) -> Formula:
    lengths = {}
    for operand, indexing in zip(op.operands, linalg.get_indexing_maps(op) or [], strict=False):
        for axis, index in enumerate(indexing.value.results):
            if isinstance(index, ir.AffineDimExpr) and index.position not in lengths:
                lengths[index.position] = sizes.of_extent(extents.of_axis(operand, axis))
    return product(lengths.values())


def _bytes_read(argument: ir.Value, sizes: Sizes) -> Formula:
    ties = [op for op in ops.users(argument) if op.name.endswith(".tie_shape")]
    views = [op.result for op in ties if op.operands[0] == argument] or [argument]
    loads = [
        op.result for x in views for op in ops.users(x) if op.name == LOAD and op.operands[0] == x
    ]
    return total(_bytes(x, _elements_read(x, sizes)) for x in filter(is_tensor, loads or views))


def _elements_read(tensor: ir.Value, sizes: Sizes) -> Formula:
    """Counts the elements that are read. A slice, a lookup and a scatter each touch only a part.

    A sum over segments looks up a number of rows that depends on data, and counts as reading all.
    """
    whole, parts = sizes.elements(tensor), []
    for user in ops.users(tensor):
        if user.name in _VIEWS:
            parts.append(_elements_read(user.result, sizes))
        elif user.name == "tensor.extract" and not has_segments(user.parent.parent):
            parts.append(
                _iterations(user.parent, sizes) if user.parent.name.startswith("linalg.") else ONE
            )
        elif (scatter := as_scatter(user)) and scatter.target == tensor:
            parts.append(sizes.elements(scatter.updates))
        elif user.name != "tensor.dim":
            return whole
    return sizes.least(whole, total(parts))


def _bytes(tensor: ir.Value, elements: Formula) -> Formula:
    element = tensors.element_type(tensor)
    return elements * Formula.of(
        8 if isinstance(element, ir.IndexType) else tensors.byte_width(element)
    )
