"""Gives products of f16 or bf16 the form in which IREE runs them on a GPU's matrix units.

    %y = linalg.generic ins(%x, %w : tensor<?x100xf16>, tensor<200x100xf16>)

becomes

    %rows = tensor.insert_slice %x into %zeros : tensor<?x128xf16>
    %sums = linalg.generic {tilewright.declined} ins(%rows, %w.padded : tensor<256x128xf16>)
    %y = tensor.extract_slice %sums : tensor<?x200xf32>

IREE's fragment layouts are tested on hardware, but it uses them only for sizes that it knows to be
whole tiles. So a dynamic K is stored in blocks, as `tensor<?x256x64xf16>`, whose two loops IREE
cannot merge again. The padding is a sweep of ours, and the next kernel reads the slice in place.
"""

from functools import reduce

import numpy as np

from tilewright.constants import Constants
from tilewright.devices.homes import Homes
from tilewright.linalg.primitive import in_memory
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.contraction import Contraction, build_contraction, contractions
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, as_elementwise, convert_float, converted, generic
from tilewright.mlir.views import STORED, reads_windows, view_of
from tilewright.options import Options
from tilewright.storage.quantization import quantization_of
from tilewright.targets import Gpu
from tilewright.tiling.relayout import from_matrices, to_matrices
from tilewright.tiling.roles import THIN, Roles, assign_roles, extent, innermost
from tilewright.tiling.tile_attention import ATTENTION
from tilewright.tiling.tile_contractions import DECLINED
from tilewright.unit import Unit

# A multiple of every unit's fragment, and the least side at which IREE fills a workgroup.
_BLOCK = 64


def pad_products(unit: Unit, _options: Options) -> None:
    homes, padder = Homes(unit.op), _Padder(Constants(unit))
    if homes.targets.gpu is None:
        return
    for product in contractions(unit.op):
        gpu = homes.processor(product.op)
        if isinstance(gpu, Gpu) and gpu.matrix_unit and _suits(product, padder.constants):
            reason = f"it runs on the matrix units ({gpu.matrix_unit.instruction}), by IREE's code"
            with ops.before(product.op):
                ops.replace(product.op, [padder.product(assign_roles(product), reason)])
    padder.constants.drop_unused()


def _suits(product: Contraction, constants: Constants) -> bool:
    """With a few rows, reading the weights sets the pace, and our own kernel does that best."""
    if not product.is_normal or product.obstacle() or product.is_depthwise:
        return False
    sides, roles = (product.lhs.value, product.rhs.value), assign_roles(product)
    return (
        {str(_narrowest(each)) for each in sides} in ({"f16"}, {"bf16"})
        and ATTENTION not in product.op.attributes
        and not any(quantization_of(each, constants) for each in sides)
        and all((extent(roles.result, each) or THIN + 1) > THIN for each in (roles.m, roles.n))
    )


def _narrowest(value: ir.Value) -> ir.Type:
    """An image is widened before its windows are taken, and their copy can undo that."""
    image = view_of(value).base if reads_windows(value) else None
    while image and (op := as_elementwise(ops.producer(image))):
        if (position := op.moved_input("arith.extf")) is None:
            break
        value = image = view_of(op.inputs[position].value).base
    return tensors.element_type(value)


def _in_blocks(matrices: Operand, count: Index, own: str) -> Operand:
    """From the axes `own` and K, in either order, to K's blocks, `own` and K within a block."""
    sizes = dict(zip(matrices.axes, ([x] for x in tensors.shape(matrices.value)), strict=True))
    split = tensors.split_axes(
        matrices.value, list((sizes | {"k": [count, Index(_BLOCK)]}).values())
    )
    axes = tuple(x for axis in matrices.axes for x in (("block", "k") if axis == "k" else (axis,)))
    order = (*axes[:-3], "block", own, "k")
    return Operand(tensors.transpose(split, list(map(axes.index, order))), order)


class _Padder:
    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self._weights: dict[object, ir.Value] = {}

    def product(self, roles: Roles, reason: str) -> ir.Value:
        loops = {"batch": roles.batch} if roles.batch else {}
        loops |= {"m": roles.m, "n": roles.n, "k": roles.k}
        sizes = {
            loop: (roles.lhs if loop in roles.lhs.axes else roles.rhs).size(loop)
            for group in loops.values()
            for loop in group
        }
        lengths = {x: reduce(Index.__mul__, (sizes[k] for k in loops[x]), Index(1)) for x in loops}
        padded = lengths | {x: lengths[x].ceildiv(_BLOCK) * _BLOCK for x in "mnk"}
        batch = [name for name in loops if name == "batch"]

        def side(operand: Operand, own: str) -> Operand:
            is_across = operand.value not in self.constants and innermost(operand) in loops[own]
            names = (*batch, *(("k", own) if is_across else (own, "k")))
            groups, whole = [loops[x] for x in names], [padded[x] for x in names]
            matrices = Operand(self._padded(operand, groups, whole), names)
            if lengths["k"].static is None:
                matrices = _in_blocks(matrices, lengths["k"].ceildiv(_BLOCK), own)
            is_weight = operand.value in self.constants
            return matrices if is_weight else Operand(in_memory(matrices.value), matrices.axes)

        kept = (*batch, "m", "n")
        sums = build_contraction(side(roles.lhs, "m"), side(roles.rhs, "n"), kept, ir.F32Type.get())
        attributes.put(sums.owner, DECLINED, reason)
        sums = in_memory(sums)  # or IREE would move the slice before the product
        for axis, name in enumerate("mn", len(batch)):
            if (lengths[name] % _BLOCK).static != 0:
                sums = tensors.narrow(sums, axis, 0, lengths[name])
        if ops.producer(sums, "tensor.extract_slice"):  # if a copy is needed, it is then ours
            sums = converted(sums, ir.F32Type.get())
        return from_matrices(sums, roles.result, [loops[name] for name in kept], sizes)

    def _padded(self, operand: Operand, groups: list[list[int]], sizes: list[Index]) -> ir.Value:
        value, element = operand.value, _narrowest(operand.value)
        order = tuple(loop for group in groups for loop in group)
        if value in self.constants:
            return self._weight(operand, groups, [each.static or 0 for each in sizes])
        if reads_windows(value):
            blank = Operand(tensors.empty(list(map(operand.size, order)), element), order)
            operand = Operand(
                generic([operand], blank, lambda x, _: convert_float(x, element)), order
            )
            attributes.put(operand.value.owner, STORED, "matrix units cannot read windows in place")
        matrices = to_matrices(operand, groups)
        own = tensors.static_shape(matrices)[-2:]
        if None in own or own != [each.static for each in sizes[-2:]]:
            matrices = tensors.pad(matrices, tensors.zero(element), [0] * len(sizes), sizes)
        return matrices

    def _weight(self, operand: Operand, groups: list[list[int]], sizes: list[int]) -> ir.Value:
        order = tuple(loop for group in groups for loop in group)
        shape = [extent(operand, group) or 0 for group in groups]
        if shape == sizes and list(order) == operand.moving:
            return to_matrices(operand, groups)
        name, of = self.constants.name(operand.value), operand.value.type
        key = name, of, tuple(map(operand.axes.index, order)), tuple(sizes)
        if key not in self._weights:
            values = self.constants.arranged(operand, order).reshape(shape)
            values = np.pad(values, [(0, to - own) for to, own in zip(sizes, shape, strict=True)])
            layout = f"padded to blocks of {_BLOCK}, from {of}"
            self._weights[key] = self.constants.load(
                f"{name}.padded", values, of.element_type, layout
            )
        return self._weights[key].owner.operation.clone().result
