"""Finds the readers of each weight."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.core.weight_table import loaded_name
from tilewright.mlir import ir, ops
from tilewright.mlir.structured import convert_float
from tilewright.patterns.contraction import as_contraction, is_summed_in_f32
from tilewright.weights.constants import Constants


@dataclass
class Uses:
    value: ir.Value
    """A load of the weight."""
    contractions: list[tuple[ir.Operation, int]] = field(default_factory=list)
    """The contractions that read it, or a reshape of it, each with the operand's position."""
    lookups: list[ir.Operation] = field(default_factory=list)
    """The `tensor.extract` of each gather, such as an embedding."""
    has_others: bool = False


def float_weights(module: ir.Operation, constants: Constants) -> dict[str, Uses]:
    """Finds the uses of each weight of f32 or a narrower float, by its name."""
    found: dict[str, Uses] = {}

    def visit(value: ir.Value, uses: Uses) -> None:
        for use in value.uses:
            user = use.owner.operation
            product = as_contraction(user)
            if user.name in ("tensor.expand_shape", "tensor.collapse_shape"):
                visit(user.result, uses)
            elif user.name == "tensor.extract" and loaded_name(value):
                uses.lookups.append(user)
            elif product and product.is_supported:
                uses.contractions.append((user, use.operand_number))
            else:
                uses.has_others = True

    for load in ops.walk(module, "util.global.load"):
        if load.result in constants and is_summed_in_f32(load.result):
            visit(load.result, found.setdefault(constants.name(load.result), Uses(load.result)))
    return found


def redirect(lookup: ir.Operation, read: Callable[[list[ir.Value]], ir.Value]) -> None:
    """Replaces a lookup by what `read` builds from its indices."""
    with ops.before(lookup):
        element = read(list(lookup.operands)[1:])
        if element.type != lookup.result.type:
            element = convert_float(convert_float(element, ir.F32Type.get()), lookup.result.type)
        ops.replace(lookup, [element])


def hoisted(load: ir.Value, user: ir.Operation) -> ir.Value:
    """Clones a load before `user`, outside any loop or branch that `user` lies in."""
    with ir.InsertionPoint(ops.statement_of(user)):
        return load.owner.operation.clone().result
