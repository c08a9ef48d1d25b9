"""Replaces each dispatch function by a vector kernel. Equal functions share one.

    %y = util.call @mmt_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w)

becomes

    hal.executable.source @mmt_dispatch_1_mmt4d_Dx64x32_f32f16 { ... vector.fma ... }
    %y = flow.dispatch @mmt_dispatch_1_mmt4d_Dx64x32_f32f16[%batch, %m, %n](%a, %w)
"""

from tilewright.dispatch.form_dispatches import KIND
from tilewright.kernels.executable import call_kernel, define_kernel
from tilewright.kernels.group import Group, read_group
from tilewright.kernels.loop_nest import emit_contraction
from tilewright.mlir import attributes, ops
from tilewright.options import Options
from tilewright.targets import Target, VectorUnit
from tilewright.tiling.product import TiledOperand
from tilewright.unit import Unit

DESCRIPTION = "tilewright.kernel"


def generate_kernels(unit: Unit, _options: Options) -> None:
    vectors = Target.of(unit.op).cpu.vectors
    groups = {
        ops.symbol_name(op): read_group(op) for op in unit.functions() if KIND in op.attributes
    }
    kernels: dict[str, str] = {}
    for call in ops.walk(unit.op, "util.call"):
        name = attributes.get(call, "callee")
        if name not in groups:
            continue
        group = groups[name]
        fingerprint = group.function.get_asm(use_local_scope=True).replace(name, "")
        if fingerprint not in kernels:
            kernels[fingerprint] = name
            _define(name, group, vectors)
        with ops.before(call):
            ops.replace(call, call_kernel(kernels[fingerprint], group, list(call.operands)))
    for group in groups.values():
        group.function.erase()


def _define(name: str, group: Group, vectors: VectorUnit) -> None:
    with ops.before(group.function):
        kernel = define_kernel(name, group, lambda bound: emit_contraction(group, bound, vectors))
    product = group.product
    layouts = [f"lhs {_describe(product.lhs)}", f"rhs {_describe(product.rhs)}"]
    layouts += [f"result {each.type}, row-major" for each in group.results]
    schedule = [str(path) for path in product.schedule.paths]
    attributes.put(kernel, DESCRIPTION, {"layouts": layouts, "schedule": schedule})


def _describe(operand: TiledOperand) -> str:
    layout = "packed at compile time" if operand.source is None else "row-major"
    return f"{operand.value.type}, {layout}"
