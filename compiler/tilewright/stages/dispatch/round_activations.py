"""States in the IR how a CPU's kernel rounds its operands as it packs them.

    %tiles = linalg.mmt4d ins(%lhs, %decoded)

becomes, where the schedule multiplies integers,

    %largest = linalg.generic { maximumf of the magnitudes in each group of 32 along K }
    %rounded = linalg.generic {tilewright.rounds = "i8"} ins(%lhs) { round(x / scale) * scale }
    %tiles = linalg.mmt4d ins(%rounded, %decoded)

The scale is the group's largest magnitude over the largest integer. Attention that multiplies pairs
of bf16 gets such an operation on each operand of both contractions. The function is then the oracle
of its kernel. Where a program has several CPUs, it is that of the first.
"""

import math

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.contraction import read_contraction, scheduled_ops
from tilewright.analysis.dispatches import dispatch_calls
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, linalg, ops, tags, tensor, tensors
from tilewright.mlir import math as math_ops
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, where
from tilewright.mlir.structured import Operand, convert_float, converted, generic
from tilewright.schedule.cpu_variants import PackedOnce, cpu_schedules
from tilewright.schedule.schedules import record_schedules
from tilewright.targets.microkernels import Microkernel
from tilewright.weights.integer_formats import GROUP, ROUNDER

# The axis of K in the tiles, which are [batch,] M / MR, K, MR, 1.
_K = -3


def round_activations(unit: Unit, _options: Options) -> None:
    affinities, f32 = Affinities(unit.op), ir.F32Type.get()
    for call, function in dispatch_calls(unit):
        for attention in scheduled_attention(function):
            if tags.IN_PAIRS in attention.value_product.op.attributes:
                _round_to_bf16(attention.scores.op)
                _round_to_bf16(attention.value_product.op)
        for op in scheduled_ops(function) if (cpus := affinities.cpus(call)) else []:
            tiled, variant = read_contraction(op), cpu_schedules(op)[0].variants[-1]
            if (quantized := tiled.rhs.quantized) is None or tiled.lhs.rounding:
                continue
            with ops.before(op):
                lhs, shape = tiled.lhs.tiles, tiled.rhs.tiles.type.shape
                if isinstance(variant, PackedOnce):
                    weights = f"i{quantized.int_format.bits}"
                    microkernel = cpus[0].vectors.microkernel(variant.row_type, weights)
                    assert microkernel is not None
                    lhs = _rounded(lhs, microkernel)
                # A CPU does not round the decoded weights to the type that they once had.
                _multiply_instead(op, lhs, quantized.tiles(ir.RankedTensorType.get(shape, f32)))
    ops.erase_unused(unit.op)


def _round_to_bf16(contraction: ir.Operation) -> None:
    def rounded(x: ir.Value, element: ir.Type) -> ir.Value:
        narrow = convert_float(convert_float(x, ir.F32Type.get()), ir.BF16Type.get())
        return convert_float(convert_float(narrow, ir.F32Type.get()), element)

    for position, value in enumerate(contraction.operands[:2]):
        element, source = tensors.element_type(value), ops.producer(value)
        if str(element) in ("f32", "f16") and not (source and tags.ROUNDS in source.attributes):
            with ops.before(contraction):
                result = converted(value, element, rounded)
            attributes.put(result.owner, tags.ROUNDS, "bf16")
            contraction.operands[position] = result


def _multiply_instead(op: ir.Operation, lhs: ir.Value, rhs: ir.Value) -> None:
    """Gives an mmt4d other operands. Its body depends on their types, so it is built anew."""
    tiles = getattr(linalg, op.name.removeprefix("linalg."))(lhs, rhs, outs=[op.operands[2]])
    record_schedules(tiles.owner, cpu_schedules(op))
    ops.replace(op, [tiles])


def _rounded(tiles: ir.Value, microkernel: Microkernel) -> ir.Value:
    largest = _largest(tiles, microkernel.may_saturate)
    limit = 2 ** (32 // microkernel.steps - 1) - 1

    def round_(element: ir.Value, f32: ir.Type) -> ir.Value:
        indices = _indices(tiles)
        indices[_K] //= GROUP
        extreme = _read(largest, indices)
        factor = limit / extreme
        whole = Scalar(element).to(f32).call(math_ops.fma, factor, ROUNDER) - ROUNDER
        return where(factor.equals(math.inf), 0, whole * (extreme * (1 / limit))).value

    rounded = converted(tiles, ir.F32Type.get(), round_)
    attributes.put(rounded.owner, tags.ROUNDS, microkernel.lhs)
    return rounded


def _largest(tiles: ir.Value, with_pairs: bool) -> ir.Value:
    """Finds each group's largest magnitude, or `with_pairs` also of two neighbours' sum."""
    f32, sizes, rank = ir.F32Type.get(), tensors.shape(tiles), tiles.type.rank
    depth, sizes[_K] = sizes[_K], sizes[_K].ceildiv(GROUP)

    def at(offset: Index) -> Scalar:
        indices = _indices(tiles)
        k = indices[_K] * GROUP + offset
        indices[_K] = k.min(depth - 1)
        return where(Scalar.of_index(k) < Scalar.of_index(depth), _read(tiles, indices).to(f32), 0)

    def widen(_unread: ir.Value, so_far: ir.Value) -> ir.Value:
        offset = Index(linalg.IndexOp(rank).result)
        largest = Scalar(so_far).max(abs(own := at(offset)))
        if with_pairs:
            largest = largest.max(abs(own + at(offset + 1 - offset % 2 * 2)))
        return largest.value

    offsets = Operand(tensors.empty([Index(GROUP)], f32), (rank,))
    return generic([offsets], Operand(tensors.zeros(sizes, f32), tuple(range(rank))), widen)


def _indices(tiles: ir.Value) -> list[Index]:
    return [Index(linalg.IndexOp(axis).result) for axis in range(tiles.type.rank)]


def _read(source: ir.Value, indices: list[Index]) -> Scalar:
    return Scalar(tensor.extract(source, [each.value for each in indices]))
