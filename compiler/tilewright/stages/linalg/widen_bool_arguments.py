"""Takes each bool argument as bytes, of which any that is not zero is true.

    func.func @main(%mask: tensor<8xi1>)

becomes

    func.func @main(%bytes: tensor<8xi8>) {
      %mask = linalg.generic ins(%bytes) { arith.cmpi ne, %byte, 0 }

Every kernel, ours or IREE's, reads only the lowest bit of an i1 in memory. A caller's array may
hold other bytes than 0 and 1, as a view of an image's mask of 254s does. The state is left alone,
since only the program writes it.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import converted


def widen_bool_arguments(unit: Unit, _options: Options) -> None:
    signatures = unit.signatures
    for name, function in unit.entries.items():
        block, results = ops.body(function), function.attributes["function_type"].value.results
        count = len(signatures[name].inputs) if signatures else None
        with ops.before(ops.operations(block)[0]):
            for argument in list(block.arguments)[:count]:
                if tensors.element_type(argument) == integer(1):
                    _widen(argument)
        widened = ir.FunctionType.get([each.type for each in block.arguments], results)
        function.attributes["function_type"] = ir.TypeAttr.get(widened)


def _widen(argument: ir.BlockArgument) -> None:
    # A size is still read from the argument, so that it does not keep the comparison alive.
    uses = [(x.owner, x.operand_number) for x in argument.uses if x.owner.name != "tensor.dim"]
    argument.set_type(ir.RankedTensorType.get(argument.type.shape, integer(8)))
    truth = converted(argument, integer(1), lambda byte, _: Scalar(byte).differs(0).value)
    for user, position in uses:
        user.operands[position] = truth
