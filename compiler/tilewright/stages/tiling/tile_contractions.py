"""Rewrites each contraction over tiled operands, and chooses its schedule.

    %y = linalg.generic {indexing_maps = [(b, m, k), (n, k), (b, m, n)]} ins(%a, %w)

becomes

    %rows = tensor.collapse_shape %a [[0, 1], [2]]
    %lhs = linalg.pack %rows inner_tiles = [8, 1]
    %rhs = linalg.pack %w inner_tiles = [16, 1]
    %tiles = linalg.mmt4d {tilewright.schedule = [...]} ins(%lhs, %rhs) outs(%zeros)
    %acc = linalg.unpack %tiles inner_tiles = [8, 16]
    %y = tensor.expand_shape %acc [[0, 1], [2]]

A contraction that it cannot take gets the reason as the attribute `tilewright.declined`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.relayout import from_matrices, to_matrices
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, ir, linalg, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE
from tilewright.mlir.scalars import integer
from tilewright.mlir.structured import Operand, converted
from tilewright.patterns.contraction import Contraction, contractions
from tilewright.patterns.views import view_of
from tilewright.schedule.cpu_heuristics import choose_schedules
from tilewright.schedule.gpu_heuristics import contraction_schedule
from tilewright.schedule.matrix_heuristics import ProblemSizes, units_for
from tilewright.schedule.padded_images import PaddedImage
from tilewright.schedule.roles import Roles, assign_roles, extent, innermost
from tilewright.schedule.runs import run_length
from tilewright.schedule.schedules import PANEL, Blocking, Schedule, record_schedules
from tilewright.schedule.traits import MAX_TILE_ROWS, Order, Side, Traits
from tilewright.targets import Cpu
from tilewright.weights.channels import WORD, narrow_terms
from tilewright.weights.constants import Constants
from tilewright.weights.quantization import quantization_of

# A GPU reads bytes along K. Its weights lie in runs of up to this length, which fill a cache line.
_GPU_LINE_BYTES = 128


def tile_contractions(unit: Unit, _options: Options) -> None:
    affinities, constants = Affinities(unit.op), Constants(unit)
    for contraction in contractions(unit.op):
        is_taken = any(x in contraction.op.attributes for x in (tags.ATTENTION, tags.DECLINED))
        if is_taken or contraction.is_in_loops:
            continue
        if contraction.is_quantized:
            _tile_bytes(contraction, constants, affinities)
            continue
        obstacle = contraction.obstacle()
        if not obstacle and not contraction.is_normal:
            obstacle = "a contraction that the simplify stage has not normalized"
        if obstacle and not (contraction.is_in_doubles and affinities.cpus(contraction.op)):
            attributes.put(contraction.op, tags.DECLINED, obstacle)
            continue
        sides = contraction.rhs, contraction.lhs
        quantized = next((x for x in sides if quantization_of(x.value, constants)), None)
        roles = assign_roles(contraction, quantized)
        processor, together = affinities.processor(contraction.op), 1
        schedules: Sequence[Schedule[Blocking]]
        if isinstance(processor, Cpu):
            roles = _with_a_run(roles) if contraction.is_convolution and not quantized else roles
            together += not quantized and _takes_pairs(contraction, roles, constants, processor)
            traits = _describe(contraction, roles, constants, together)
            sums = str(tensors.element_type(contraction.init.value))
            schedules = choose_schedules(
                traits, [x.for_accumulators(sums) for x in affinities.cpus(contraction.op)]
            )
        else:
            units = units_for(processor, roles.lhs.value, roles.rhs.value)
            schedules = [contraction_schedule(_sizes(roles), processor, units)]
        with ops.before(contraction.op):
            ops.replace(contraction.op, [_tiled(roles, schedules, together)])
    ops.erase_unused(unit.op)


def _tile_bytes(op: Contraction, constants: Constants, affinities: Affinities) -> None:
    roles, processor = assign_roles(op, op.rhs), affinities.processor(op.op)
    roles = _with_a_run(roles) if op.is_convolution else roles
    is_unsigned, depth = bool(ops.walk(op.op, "arith.extui")), extent(roles.rhs, roles.k)
    schedules: Sequence[Schedule[Blocking]]
    if isinstance(processor, Cpu):
        weights = constants.arranged(roles.rhs, (*roles.batch, *roles.n, *roles.k))
        run = _run(roles) if op.is_convolution else depth
        terms = narrow_terms(weights.reshape(-1, run or 1))
        traits = replace(_describe(op, roles, constants, WORD), narrow_terms=terms)
        schedules, together = choose_schedules(traits, affinities.cpus(op.op)), WORD
    else:
        units = processor.units_for("ui8" if is_unsigned else "i8")
        schedules = [contraction_schedule(_sizes(roles, has_bytes=True), processor, units)]
        terms, together = None, math.gcd(depth or 0, _GPU_LINE_BYTES)
    with ops.before(op.op):
        ops.replace(op.op, [_tiled(roles, schedules, together, terms, is_unsigned)])


def _sizes(roles: Roles, has_bytes: bool = False) -> ProblemSizes:
    batch, rows, columns = (extent(roles.result, x) for x in (roles.batch, roles.m, roles.n))
    return ProblemSizes(batch, rows, columns, has_bytes)


def _with_a_run(roles: Roles) -> Roles:
    """Reorders K to end in a contiguous loop: the channels, or in planes a window's row."""
    orders = [[*(x for x in roles.k if x != last), last] for last in reversed(roles.k)]
    return next((x for k in orders if _run(x := replace(roles, k=k)) > 1), roles)


def _run(roles: Roles) -> int:
    """Counts the elements along K that lie side by side in the left-hand side."""
    axes = [roles.lhs.axes.index(loop) for loop in roles.k]
    return run_length(view_of(roles.lhs.value, ()), axes)


def _takes_pairs(op: Contraction, roles: Roles, constants: Constants, cpu: Cpu) -> bool:
    """Tells whether the CPU's dot product of bf16 can read two elements of K as one word."""
    is_bf16 = cpu.vectors.microkernel("bf16") and _are_both(op, "bf16")
    if not is_bf16 or roles.lhs.value in constants:
        return False
    # A table of taps holds the addresses of bytes, so a window's words may start anywhere.
    if _run(roles) % 2 if op.is_convolution else not _lies_in_pairs(roles.lhs, roles.k):
        return False
    if roles.rhs.value in constants:
        return True
    is_packed = (extent(roles.lhs, roles.m) or 0) > MAX_TILE_ROWS
    along_k = view_of(roles.rhs.value).address.along(map(roles.rhs.axes.index, roles.k))
    return is_packed and (along_k.axes[-1][1] != ONE or _lies_in_pairs(roles.rhs, roles.k))


def _lies_in_pairs(operand: Operand, k: list[int]) -> bool:
    if run_length(view_of(operand.value, ()), [operand.axes.index(loop) for loop in k]) % 2:
        return False
    address = view_of(operand.value).address
    strides = [stride for each in address.axes for _, stride in each.axes]
    return sum(each.factor % 2 for each in (*address.offsets, *strides)) == 1


def _are_both(op: Contraction, element: str) -> bool:
    return all(str(tensors.element_type(each.value)) == element for each in (op.lhs, op.rhs))


def _describe(op: Contraction, roles: Roles, constants: Constants, together: int) -> Traits:
    quantization = quantization_of(roles.rhs.value, constants)

    def side(operand: Operand, loops: list[int]) -> Side:
        if operand.value in constants:
            order = Order.PACKED
        else:
            order = Order.ALONG_K if innermost(operand) in roles.k[-1:] else Order.ACROSS_K
        element = tensors.element_type(operand.value)
        is_word = together > 1 or isinstance(element, ir.F32Type | ir.F64Type)
        is_quantized = quantization is not None and operand is roles.rhs
        is_plain_word = is_word and not is_quantized
        return Side(extent(operand, loops), order, is_plain_word, tensors.is_float8(element))

    depth = extent(roles.lhs, roles.k)
    run = _run(roles) // together if op.is_convolution else None
    lhs, rhs = side(roles.lhs, roles.m), side(roles.rhs, roles.n)
    is_f16 = _are_both(op, "f16") and quantization is None
    words = depth and depth // together
    image = _padded_image(roles) if run and together > 1 else None
    traits = Traits(lhs, rhs, words, run, quantization, in_words=together > 1, is_f16=is_f16)
    return replace(traits, image=image, is_f64=op.is_in_doubles)


def _padded_image(roles: Roles) -> PaddedImage | None:
    positions, (*taps, run) = ([*map(roles.lhs.axes.index, x)] for x in (roles.m, roles.k))
    view = view_of(roles.lhs.value)
    return PaddedImage.of(view, positions, taps) if view.is_run(run) else None


def _tiled(
    roles: Roles,
    schedules: Sequence[Schedule[Blocking]],
    together: int,
    terms: int | None = None,
    is_unsigned: bool = False,
) -> ir.Value:
    """Builds the packs, the mmt4d and the unpack. `together` elements of K make one word, and the
    last two arguments apply to a contraction of bytes."""
    batch, element = [roles.batch] if roles.batch else [], tensors.element_type(roles.result.value)
    tile = [schedules[0].variants[-1].mr, PANEL]
    lhs = _pack(to_matrices(roles.lhs, [*batch, roles.m, roles.k]), tile[0], together)
    rhs = _pack(to_matrices(roles.rhs, [*batch, roles.n, roles.k]), tile[1], together)
    outer = [*tensors.shape(lhs)[:-3], tensors.size(rhs, len(batch))]
    zeros = tensors.zeros([*outer, *map(Index, tile)], element)
    lhs = _without_sign(lhs) if is_unsigned else lhs
    tiles = (linalg.batch_mmt4d if batch else linalg.mmt4d)(lhs, rhs, outs=[zeros])
    record_schedules(tiles.owner, schedules)
    if terms is not None:
        attributes.put(tiles.owner, tags.NARROW_TERMS, terms)

    groups = [*batch, roles.m, roles.n]
    sizes = {
        loop: (roles.lhs if loop in roles.lhs.axes else roles.rhs).size(loop)
        for group in groups
        for loop in group
    }
    merged = [reduce(Index.__mul__, (sizes[loop] for loop in group), Index(1)) for group in groups]
    matrices = tensors.empty(merged, element)
    sums = linalg.unpack(tiles, matrices, [len(batch), len(batch) + 1], tile)
    return from_matrices(sums, roles.result, groups, sizes)


def _without_sign(tiles: ir.Value) -> ir.Value:
    """Widens unsigned bytes first, since an mmt4d would extend their sign."""
    wide = converted(tiles, integer(16), lambda x, i16: arith.extui(i16, x))
    attributes.put(wide.owner, tags.ROUNDS, "u8")
    return wide


def _pack(matrices: ir.Value, tile_rows: int, together: int) -> ir.Value:
    *batch, rows, depth = tensors.shape(matrices)
    element = tensors.element_type(matrices)
    sizes = [*batch, rows.ceildiv(tile_rows), depth // together, Index(tile_rows), Index(together)]
    padded = rows.static is None or rows.static % tile_rows
    return linalg.pack(
        matrices,
        tensors.empty(sizes, element),
        [len(batch), len(batch) + 1],
        [tile_rows, together],
        padding_value=tensors.zero(element) if padded else None,
    )
