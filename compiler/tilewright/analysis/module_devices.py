"""The devices that a module declares, once the stage `devices` has run."""

from tilewright.analysis.affinities import SYMBOLS, affinity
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


def target_infos(module: ir.Operation) -> list[TargetInfo]:
    """For each CPU, what a machine needs in order to run its code."""
    return list(map(describe, _cpu_devices(module))) if Targets.of(module).host else []


def _cpu_devices(module: ir.Operation) -> list[str]:
    return parts_of(str(ir.SymbolTable(module)[SYMBOLS[CPU]].attributes["initial_value"]))
