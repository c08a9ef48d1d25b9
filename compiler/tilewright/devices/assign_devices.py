"""Resolves the target and makes its device the home of every operation.

    module { ... }

becomes

    module attributes {stream.affinity.default = #hal.device.affinity<@cpu>,
                       tilewright.target = {name = "znver4", cpu = {...}}} {
      util.global private @cpu = #hal.device.target<"local", [#hal.executable.target<...>]>
      ...
    }
"""

from tilewright.mlir import ir, ops, util
from tilewright.options import Options
from tilewright.targets import Target, resolve_target
from tilewright.targets.resolve import HOST, describe_device
from tilewright.unit import Unit
from tilewright_runtime import CompileError
from tilewright_runtime.manifest import TargetInfo

_DEVICE = "cpu"
_AFFINITY = "stream.affinity.default"


def assign_devices(unit: Unit, options: Options) -> None:
    if Target.is_recorded(unit.op):
        return
    if _AFFINITY in unit.op.attributes or "hal.device.targets" in unit.op.attributes:
        raise CompileError("the IR already names devices; remove them and choose with --target")
    resolved = resolve_target(options.target or HOST)
    with ir.InsertionPoint.at_block_begin(ops.body(unit.op)):
        util.GlobalOp(
            _DEVICE,
            ir.TypeAttr.get(ir.Type.parse("!hal.device")),
            sym_visibility="private",
            initial_value=ir.Attribute.parse(resolved.device),
        )
    unit.op.attributes[_AFFINITY] = ir.Attribute.parse(f"#hal.device.affinity<@{_DEVICE}>")
    resolved.target.record(unit.op)


def copy_devices(source: ir.Operation, destination: ir.Operation) -> None:
    """Gives one module the devices of another."""
    with ir.InsertionPoint(ops.body(destination)):
        ir.SymbolTable(source)[_DEVICE].clone()
    destination.attributes[_AFFINITY] = source.attributes[_AFFINITY]


def target_info(unit: Unit) -> TargetInfo:
    """What a machine needs in order to run the unit's code."""
    device = ir.SymbolTable(unit.op)[_DEVICE].attributes["initial_value"]
    name, features = describe_device(str(device))
    return TargetInfo(name, Target.of(unit.op).cpu.architecture, features)
