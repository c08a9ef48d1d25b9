"""The devices that a module declares, once the stage `devices` has run."""

from tilewright.analysis.affinities import SYMBOLS, TRANSFER, affinity
from tilewright.core.cpu_devices import describe, parts_of
from tilewright.mlir import ir, ops
from tilewright.targets import Targets
from tilewright_runtime.manifest import CPU, TargetInfo

DEFAULT_AFFINITY = "stream.affinity.default"


def copy_device(source: ir.Operation, destination: ir.Operation, device: str, cpu: int = 0) -> None:
    """Gives one module a device of another. Of several CPUs, it gets the one at this position."""
    with ir.InsertionPoint(ops.body(destination)):
        copy = ir.SymbolTable(source)[SYMBOLS[device]].clone()
    if device == CPU:
        copy.attributes["initial_value"] = ir.Attribute.parse(_cpu_devices(source)[cpu])
    destination.attributes[DEFAULT_AFFINITY] = affinity(device)


def forget_devices(module: ir.Operation, entry: ir.Operation) -> None:
    """Undoes `assign-devices`."""
    for op in ops.walk(module, TRANSFER):
        ops.replace(op, [op.operands[0]])
    for op in ops.walk(module, "util.global"):
        if ops.symbol_name(op) in SYMBOLS.values():
            op.erase()
    for name in {"arg_attrs", "res_attrs"} & set(entry.attributes):
        del entry.attributes[name]
    del module.attributes[DEFAULT_AFFINITY]
    Targets.forget(module)


def target_infos(module: ir.Operation) -> list[TargetInfo]:
    """For each CPU, what a machine needs in order to run its code."""
    return list(map(describe, _cpu_devices(module))) if Targets.of(module).host else []


def _cpu_devices(module: ir.Operation) -> list[str]:
    return parts_of(str(ir.SymbolTable(module)[SYMBOLS[CPU]].attributes["initial_value"]))
