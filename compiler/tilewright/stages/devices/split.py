"""Splits the entry points over two devices, by the submodule that each operation comes from."""

from collections.abc import Callable, Mapping

from tilewright.analysis.affinities import BOUNDARY_AFFINITY, affinity
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.locations import module_path
from tilewright.mlir.structured import is_tensor
from tilewright.patterns.views import RESHAPES
from tilewright.stages.devices.transfers import insert_transfers
from tilewright_runtime import CompileError
from tilewright_runtime.format.manifest import CPU


def module_paths(unit: Unit) -> list[str]:
    """Lists the paths of the submodules that compute tensors, in order of first appearance."""
    statements = (op for each in unit.entries.values() for op in ops.operations(ops.body(each)))
    work = [op for op in statements if any(map(is_tensor, op.results))]
    return list(dict.fromkeys(module_path(op.location) for op in work))


def split(unit: Unit, devices: Mapping[str, str]) -> None:
    """Assigns devices and inserts transfers. `devices` maps each of `module_paths` to a device."""
    entries, signatures = unit.entries.values(), list(unit.signatures.values())
    if any(len(x.regions[0].blocks) > 1 or ops.walk(x, "func.call", "util.call") for x in entries):
        raise CompileError("cannot place the parts of an entry point that branches or calls")

    def device_for(op: ir.Operation) -> str:
        return devices[module_path(op.location)]

    count = len(signatures[0].state) if signatures else 0
    boundaries = [_boundary(each, device_for) for each in entries]
    # Each part of the state lives on the device where the first entry point that writes it does so.
    written = zip(*(results[len(results) - count :] for _, results in boundaries), strict=True)
    state = [min(each, key=lambda x: not x[1])[0] for each in written]
    for entry, (arguments, results) in zip(entries, boundaries, strict=True):
        for side, own in (("arg", arguments), ("res", [device for device, _ in results])):
            own[len(own) - count :] = state
            settings = [ir.DictAttr.get({BOUNDARY_AFFINITY: affinity(each)}) for each in own]
            entry.attributes[f"{side}_attrs"] = ir.ArrayAttr.get(settings)
    insert_transfers(unit, device_for)


def _boundary(
    entry: ir.Operation, device_for: Callable[[ir.Operation], str]
) -> tuple[list[str], list[tuple[str, bool]]]:
    """Returns the device that first reads each argument, and for each result its device and whether
    the entry point computes it, as opposed to passing an argument through."""
    body = ops.body(entry)

    def readers(value: ir.Value) -> list[ir.Operation]:
        users = [ops.statement_of(each) for each in ops.users(value)]
        return [op for op in users if any(map(is_tensor, op.results))]

    def first_use(value: ir.Value) -> str:
        users = readers(value)
        return device_for(next(op for op in ops.operations(body) if op in users)) if users else CPU

    def holder(value: ir.Value) -> tuple[str, bool]:
        op = ops.producer(source := ops.origin(value, *RESHAPES))
        return (first_use(source), False) if op is None else (device_for(op), True)

    return list(map(first_use, body.arguments)), list(map(holder, ops.returned(entry)))
