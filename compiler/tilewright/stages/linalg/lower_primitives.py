"""Lowers the frontend's primitives to linalg on tensors, with eager PyTorch's semantics.

    %y = torch.operator "torch.prims.maximum"(%a, %b) : ... -> !torch.vtensor<[8],ui8>

becomes

    %y = linalg.generic ins(%a, %b) outs(%empty) { arith.maxui }
"""

from collections.abc import Callable

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors, torch_types
from tilewright.mlir.locations import located
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand
from tilewright.numerics.pointwise import POINTWISE, convert
from tilewright.patterns.checks import build_range_check
from tilewright.patterns.fourier import build_fourier
from tilewright.patterns.primitive import OPERATOR, Primitive, in_memory, position
from tilewright.stages.linalg import movement, reductions, searching
from tilewright_runtime import CompileError


def lower_primitives(unit: Unit, _options: Options) -> None:
    for op in ops.walk(unit.op, OPERATOR):
        with ops.before(op):
            primitive = Primitive(op)
            if primitive.name not in _LOWERINGS:
                raise CompileError(located(f"{primitive['name']} is not a primitive"))
            value = _LOWERINGS[primitive.name](primitive)
            value = tensors.cast(value, [size.static for size in primitive.sizes])
            ops.replace(op, [torch_types.from_builtin(value, torch_types.is_unsigned(op.result))])
    for op in ops.walk(unit.op, "torch_c.to_builtin_tensor"):
        with ops.before(op):
            ops.replace(op, [torch_types.to_builtin(op.operands[0])])
    ops.erase_unused(unit.op)


def _map(op: Primitive, compute: Callable[..., Scalar]) -> ir.Value:
    """Builds an elementwise primitive. Each input has the result's shape, or is 0-d or a scalar."""
    shaped = [each for each in op.inputs if isinstance(each.type, ir.ShapedType)]

    def element(*values: Scalar) -> Scalar:
        known = dict(zip(shaped, values, strict=True))
        return compute(*(known[each] if each in known else op.scalar(each) for each in op.inputs))

    return op.tabulate([Operand(each, op.axes[: each.type.rank]) for each in shaped], element)


_LOWERINGS: dict[str, Callable[[Primitive], ir.Value]] = {
    **dict.fromkeys(POINTWISE, lambda op: _map(op, POINTWISE[op.name])),
    "convert_element_type": lambda op: _map(
        op, lambda x: convert(x, op.element, torch_types.is_unsigned(op.op.result))
    ),
    "check_range": lambda op: build_range_check(*op.inputs),
    "clone": lambda op: in_memory(op.inputs[0]),
    "empty": lambda op: tensors.empty(op.sizes, op.element),
    "fourier": lambda op: build_fourier(op.inputs[0], op.inputs[1], op["transposed"]),
    "full": lambda op: op.tabulate([], lambda: Scalar(op.inputs[0])),
    "iota": lambda op: op.tabulate([], lambda: position(0)),
    "permute": lambda op: tensors.permute(op.inputs[0], op["order"]),
    "view_of_dtype": lambda op: _map(op, lambda x: x.reinterpret(op.element)),
    **{
        lowering.__name__: lowering
        for lowering in (
            *(movement.broadcast_in_dim, movement.view, movement.slice, movement.slice_scatter),
            *(movement.gather, reductions.scatter, reductions.scan, reductions.reduce),
            *(reductions.reduce_window, reductions.convolution, reductions.contract),
            *(reductions.reduce_segments, searching.argsort, searching.searchsorted),
        )
    },
}
