"""Resolves the targets, gives each operation a device, and inserts the transfers between them.

    %rows = linalg.generic ins(%ids) loc("embed")
    %y = linalg.generic ins(%rows, %w) loc("layers.0")

becomes, with `--target vulkan --place embed=host`,

    module attributes {tilewright.target = {name = "znver4", ...}, tilewright.gpu = {...}} {
      util.global private @accelerator = #hal.device.target<"vulkan", ...>
      util.global private @cpu = #hal.device.target<"local", ...>
      %rows = linalg.generic ins(%ids)
      %moved = flow.tensor.transfer %rows to #hal.device.affinity<@accelerator>
      %y = linalg.generic ins(%moved, %w)
    }
"""

from tilewright.devices.homes import SYMBOLS, Homes, affinity
from tilewright.devices.limits import check_types
from tilewright.devices.rules import check_rules, chosen_target
from tilewright.devices.split import module_paths, split
from tilewright.mlir import ir, ops, util
from tilewright.options import Options
from tilewright.targets import Gpu, Target, Targets, resolve_target
from tilewright.targets.cpu_devices import describe, parts_of
from tilewright.targets.resolve import HOST, Resolved
from tilewright.unit import Unit
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.manifest import CPU, GPU, TargetInfo

_DEFAULT = "stream.affinity.default"


def assign_devices(unit: Unit, options: Options) -> None:
    if Targets.are_recorded(unit.op):
        return
    if _DEFAULT in unit.op.attributes or "hal.device.targets" in unit.op.attributes:
        raise CompileError("the IR already names devices; remove them and choose with --target")
    used = resolve_all(options)
    if options.place:
        paths, default = module_paths(unit), options.target or HOST
        check_rules(options.place, paths)
        if len(used) > 1:
            split(unit, {x: _device_for(chosen_target(x, options.place) or default) for x in paths})
    for device, resolved in used.items():
        with ir.InsertionPoint.at_block_begin(ops.body(unit.op)):
            util.GlobalOp(
                SYMBOLS[device],
                ir.TypeAttr.get(ir.Type.parse("!hal.device")),
                sym_visibility="private",
                initial_value=ir.Attribute.parse(resolved.device),
            )
    unit.op.attributes[_DEFAULT] = affinity(GPU if GPU in used else CPU)
    targets_in(used).record(unit.op)
    check_types(unit.op, Homes(unit.op))


def resolve_all(options: Options) -> dict[str, Resolved]:
    """By device."""
    used: dict[str, Resolved] = {}
    for name in [options.target or HOST, *(name for _, name in options.place)]:
        resolved = resolve_target(name)
        first = used.setdefault(_device_for(name), resolved)
        if first.name != resolved.name:
            raise UsageError(
                f"a program has one CPU and one GPU at most, but both {first.name} and {name} "
                "are named; choose one of them"
            )
    return used


def targets_in(used: dict[str, Resolved]) -> Targets:
    found = [each.target for each in used.values()]
    host = next((each for each in found if isinstance(each, Target)), None)
    gpu = next((each for each in found if isinstance(each, Gpu)), None)
    return Targets(host, gpu, used[CPU].fallbacks if host else ())


def _device_for(name: str) -> str:
    return GPU if isinstance(resolve_target(name).target, Gpu) else CPU


def copy_device(source: ir.Operation, destination: ir.Operation, device: str, cpu: int = 0) -> None:
    """Gives one module a device of another. Of several CPUs, it gets the one at this position."""
    with ir.InsertionPoint(ops.body(destination)):
        copy = ir.SymbolTable(source)[SYMBOLS[device]].clone()
    if device == CPU:
        copy.attributes["initial_value"] = ir.Attribute.parse(_cpu_devices(source)[cpu])
    destination.attributes[_DEFAULT] = affinity(device)


def target_infos(module: ir.Operation) -> list[TargetInfo]:
    """For each CPU, what a machine needs in order to run its code."""
    return list(map(describe, _cpu_devices(module))) if Targets.of(module).host else []


def _cpu_devices(module: ir.Operation) -> list[str]:
    return parts_of(str(ir.SymbolTable(module)[SYMBOLS[CPU]].attributes["initial_value"]))
