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

from tilewright.analysis.affinities import SYMBOLS, Affinities, affinity
from tilewright.analysis.module_devices import DEFAULT_AFFINITY
from tilewright.core.options import Options
from tilewright.core.submodules import check_patterns, covers
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, util
from tilewright.stages.devices.split import module_paths, split
from tilewright.stages.devices.supported_types import check_types
from tilewright.targets import Gpu, Target, Targets
from tilewright.toolchain.resolve_targets import HOST, Resolved, resolve_target
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.format.manifest import CPU, GPU


def assign_devices(unit: Unit, options: Options) -> None:
    if Targets.are_recorded(unit.op):
        return
    if DEFAULT_AFFINITY in unit.op.attributes or "hal.device.targets" in unit.op.attributes:
        raise CompileError("the IR already names devices; remove them and choose with --target")
    used = resolve_all(options)
    if options.place or options.exclude:
        paths = module_paths(unit)
        check_patterns(dict(options.place), paths, "place")
        check_patterns(options.exclude, paths, "exclude")
        if len(used) > 1:
            split(unit, {x: _device_for(_chosen_target(x, options)) for x in paths})
    for device, resolved in used.items():
        with ir.InsertionPoint.at_block_begin(ops.body(unit.op)):
            util.GlobalOp(
                SYMBOLS[device],
                ir.TypeAttr.get(ir.Type.parse("!hal.device")),
                sym_visibility="private",
                initial_value=ir.Attribute.parse(resolved.device),
            )
    unit.op.attributes[DEFAULT_AFFINITY] = affinity(GPU if GPU in used else CPU)
    targets_in(used).record(unit.op)
    check_types(unit.op, Affinities(unit.op))


def resolve_all(options: Options) -> dict[str, Resolved]:
    """Resolves the targets that the options name, and returns them by device."""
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


def _chosen_target(path: str, options: Options) -> str:
    """Returns the target of the last `place` rule that covers the submodule, or the default one."""
    names = (name for pattern, name in reversed(options.place) if covers(pattern, path))
    return next(names, options.target or HOST)


def _device_for(name: str) -> str:
    return GPU if isinstance(resolve_target(name).target, Gpu) else CPU
