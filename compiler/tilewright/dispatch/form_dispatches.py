"""Outlines each tiled product, with its packing and its epilogue, into a private function.

    %tiles = linalg.mmt4d ins(%lhs, %rhs)
    %sums = linalg.unpack %tiles
    %y = linalg.generic ins(%sums, %bias) { addf }

becomes

    %y = util.call @model_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w, %bias)

The function is the reference for its kernel: if `generate-kernels` does not run, IREE compiles it.
"""

from functools import cmp_to_key

from tilewright.dispatch.epilogue import choose_epilogue, scalar_inputs
from tilewright.mlir import attributes, ir, ops, tensors, util
from tilewright.options import Options
from tilewright.tiling.product import TiledProduct, read_product, scheduled_ops
from tilewright.unit import Unit

KIND = "tilewright.kind"


def form_dispatches(unit: Unit, _options: Options) -> None:
    number = 0
    for function in unit.functions():
        for mmt4d in [] if KIND in function.attributes else scheduled_ops(function):
            number += 1
            product = read_product(mmt4d)
            _outline(product, f"{unit.name}_dispatch_{number}_{_describe(product)}", function)
    ops.erase_unused(unit.op)


def _describe(product: TiledProduct) -> str:
    """Such as `mmt4d_Dx8640x3200_f32f16`: the sizes [batch,] M, N and K, then the two types."""
    lhs, rhs = product.lhs.tiles, product.rhs.tiles
    sizes = [*tensors.static_shape(product.unpack.result), tensors.static_shape(lhs)[-3]]
    shape = "x".join("D" if size is None else str(size) for size in sizes)
    kind = product.mmt4d.name.removeprefix("linalg.")
    return f"{kind}_{shape}_{lhs.type.element_type}{rhs.type.element_type}"


def _outline(product: TiledProduct, name: str, caller: ir.Operation) -> None:
    epilogue = choose_epilogue(product.sums.value)
    members = _in_program_order([*product.operations, *epilogue])
    # A producer that was only copied into the group stays where it is for its other users.
    computed = [product.sums.value]
    for op in members:
        if op in epilogue and any(operand in computed for operand in op.operands):
            computed.append(op.result)
    results = [each for each in computed if any(user not in members for user in ops.users(each))]
    scalars = [value for op in epilogue for value in scalar_inputs(op)]
    cloned, inputs = _gather(members, [product.lhs.value, product.rhs.value, *scalars])
    input_types, result_types = [each.type for each in inputs], [each.type for each in results]

    with ir.InsertionPoint(caller), product.mmt4d.location:
        function_type = ir.TypeAttr.get(ir.FunctionType.get(input_types, result_types))
        function = util.FuncOp(name, function_type, sym_visibility="private")
        attributes.put(function, KIND, "contraction")
        block = function.regions[0].blocks.append(*input_types)
        with ir.InsertionPoint(block):
            mapping = dict(zip(inputs, block.arguments, strict=True))
            for op in cloned:
                ops.clone(op, mapping)
            util.ReturnOp([mapping[each] for each in results])
    with ir.InsertionPoint(members[-1]), product.mmt4d.location:
        call = util.CallOp(result_types, name, inputs)
    for old, new in zip(results, call.results, strict=True):
        old.replace_all_uses_with(new)
    # The originals must go now, or they would count as users when the next group is chosen.
    for op in reversed([op for op in cloned if op.block == call.operation.block]):
        if not ops.users(op.result):
            op.erase()


def _gather(
    members: list[ir.Operation], inputs: list[ir.Value]
) -> tuple[list[ir.Operation], list[ir.Value]]:
    """The operations to clone, definitions first, and the values to pass as arguments."""
    cloned: list[ir.Operation] = []
    inputs = list(dict.fromkeys(inputs))
    visible = {value for op in members for value in [*op.operands, *op.results]}

    def visit(op: ir.Operation) -> None:
        for value in ops.all_operands(op):
            producer = ops.producer(value)
            if value in inputs:
                continue
            if producer is None or not (producer in members or _is_free(producer, visible)):
                inputs.append(value)
            elif producer not in cloned:
                visit(producer)
        cloned.append(op)

    for member in members:
        if member not in cloned:
            visit(member)
    return cloned, inputs


def _is_free(op: ir.Operation, visible: set[ir.Value]) -> bool:
    """Whether `op` only makes a constant or a size, which keeps the function self-contained."""
    if op.name == "arith.constant":
        value = op.attributes["value"]
        is_splat = isinstance(value, ir.DenseElementsAttr) and value.is_splat
        return is_splat or not isinstance(op.result.type, ir.ShapedType)
    if op.name == "tensor.dim":
        return op.operands[0] in visible
    is_size = op.name.startswith("arith.") and all(
        isinstance(value.type, ir.IndexType) for value in [*op.operands, *op.results]
    )
    return is_size or op.name == "tensor.empty"


def _in_program_order(members: list[ir.Operation]) -> list[ir.Operation]:
    def compare(a: ir.Operation, b: ir.Operation) -> int:
        return -1 if a.is_before_in_block(b) else 1

    return sorted(members, key=cmp_to_key(compare))
