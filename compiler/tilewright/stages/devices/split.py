"""Splits the entry point over two devices, by the submodule that each operation comes from."""

from collections.abc import Callable, Mapping

from tilewright.analysis.affinities import BOUNDARY_AFFINITY, affinity
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.locations import module_path
from tilewright.mlir.structured import is_tensor
from tilewright.mlir.views import RESHAPES
from tilewright.stages.devices.transfers import insert_transfers
from tilewright_runtime import CompileError
from tilewright_runtime.manifest import CPU


def module_paths(unit: Unit) -> list[str]:
    """Of the submodules that compute tensors, in the order in which they first do."""
    work = [op for op in ops.operations(ops.body(unit.entry)) if any(map(is_tensor, op.results))]
    return list(dict.fromkeys(module_path(op.location) for op in work))


def split(unit: Unit, devices: Mapping[str, str]) -> None:
    """`devices` has one for each of `module_paths`."""
    entry = unit.entry
    if len(entry.regions[0].blocks) > 1 or ops.walk(entry, "func.call", "util.call"):
        raise CompileError("cannot place the parts of an entry point that branches or calls")

    def device_for(op: ir.Operation) -> str:
        return devices[module_path(op.location)]

    _declare_boundary(unit, device_for)
    insert_transfers(unit, entry, device_for)


def _declare_boundary(unit: Unit, device_for: Callable[[ir.Operation], str]) -> None:
    """An argument lies where it is first read, and the state where it is last written."""
    body, signature = ops.body(unit.entry), unit.signature

    def readers(value: ir.Value) -> list[ir.Operation]:
        users = [ops.statement_of(each) for each in ops.users(value)]
        return [op for op in users if any(map(is_tensor, op.results))]

    def first_use(value: ir.Value) -> str:
        users = readers(value)
        return device_for(next(op for op in ops.operations(body) if op in users)) if users else CPU

    def holder(value: ir.Value) -> str:
        op = ops.producer(ops.origin(value, *RESHAPES))
        return first_use(ops.origin(value, *RESHAPES)) if op is None else device_for(op)

    arguments = list(map(first_use, body.arguments))
    results = list(map(holder, ops.terminator(body).operands))
    if signature and (count := len(signature.state)):
        arguments[-count:] = results[-count:]
    for side, devices in (("arg", arguments), ("res", results)):
        settings = [ir.DictAttr.get({BOUNDARY_AFFINITY: affinity(each)}) for each in devices]
        unit.entry.attributes[f"{side}_attrs"] = ir.ArrayAttr.get(settings)
