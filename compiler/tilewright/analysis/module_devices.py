"""The devices that a module declares, once the stage `devices` has run."""

from collections.abc import Iterable
from dataclasses import replace

from tilewright.analysis.affinities import SYMBOLS, TRANSFER, affinity
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.schedule.cpu_variants import features_of
from tilewright.schedule.schedules import is_scheduled, recorded
from tilewright.targets import Targets
from tilewright.toolchain.cpu_devices import describe, parts_of
from tilewright_runtime.format.manifest import CPU, TargetInfo

DEFAULT_AFFINITY = "stream.affinity.default"


def copy_device(source: ir.Operation, destination: ir.Operation, device: str, cpu: int = 0) -> None:
    """Declares a device of `source` in `destination`. `cpu` picks one of several CPUs."""
    with ir.InsertionPoint(ops.body(destination)):
        copy = ir.SymbolTable(source)[SYMBOLS[device]].clone()
    if device == CPU:
        copy.attributes["initial_value"] = ir.Attribute.parse(_cpu_devices(source)[cpu])
    destination.attributes[DEFAULT_AFFINITY] = affinity(device)


def forget_devices(module: ir.Operation, entries: Iterable[ir.Operation]) -> None:
    """Undoes `assign-devices`."""
    for op in ops.walk(module, TRANSFER):
        ops.replace(op, [op.operands[0]])
    for op in ops.walk(module, "util.global"):
        if ops.symbol_name(op) in SYMBOLS.values():
            op.erase()
    for entry in entries:
        for name in {"arg_attrs", "res_attrs"} & set(entry.attributes):
            del entry.attributes[name]
    del module.attributes[DEFAULT_AFFINITY]
    Targets.forget(module)


def target_infos(module: ir.Operation) -> list[TargetInfo]:
    """Describes, for each CPU, what a machine needs in order to run its code."""
    infos = list(map(describe, _cpu_devices(module))) if Targets.of(module).host else []
    for at, more in enumerate(attributes.get(module, tags.KERNEL_FEATURES) or []):
        infos[at] = replace(infos[at], features=[*infos[at].features, *more])
    return infos


def record_kernel_features(module: ir.Operation) -> None:
    """Notes the features that each CPU's kernels need, before their schedules are gone."""
    needed: list[set[str]] = [set() for _ in Targets.of(module).cpus]
    for op in filter(is_scheduled, ops.walk(module)):
        for features, variants in zip(needed, recorded(op), strict=False):
            features.update(*map(features_of, variants))
    if any(needed):
        attributes.put(module, tags.KERNEL_FEATURES, list(map(sorted, needed)))


def _cpu_devices(module: ir.Operation) -> list[str]:
    return parts_of(str(ir.SymbolTable(module)[SYMBOLS[CPU]].attributes["initial_value"]))
