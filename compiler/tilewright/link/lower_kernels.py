"""Lowers our kernels to the LLVM or SPIR-V dialect, apart from the host code.

Some two hundred of IREE's passes would walk a kernel without changing it, which takes longer
than LLVM does and fills the IR dumps. So IREE sees an empty kernel while it schedules the host
code, and substitutes the lowered one just before it links.
"""

from pathlib import Path

from tilewright import iree_tools
from tilewright.devices.assign_devices import copy_device
from tilewright.dispatch.outline import DESCRIPTION
from tilewright.mlir import attributes, func, ir, ops
from tilewright.options import Options
from tilewright_runtime.manifest import CPU

# IREE's own translation, without the passes before it that choose how to tile and vectorize.
_PIPELINE = (
    "iree-hal-materialize-interfaces,"
    "hal.executable(hal.executable.variant(iree-codegen-create-dispatch-config),"
    "iree-hal-translate-all-executables)"
)


def lower_kernels(module: ir.Operation, folder: Path, options: Options) -> list[str]:
    """Moves the kernels' code from `module` to files, and returns the flags that bring it back."""
    sources = [op for op in ops.operations(ops.body(module)) if op.name == "hal.executable.source"]
    by_device: dict[str, list[ir.Operation]] = {}
    for op in sources:
        if description := attributes.get(op, DESCRIPTION):
            by_device.setdefault(description.get("device", CPU), []).append(op)
    return [x for each in by_device.items() for x in _lower(module, *each, folder, options)]


def _lower(
    module: ir.Operation, device: str, kernels: list[ir.Operation], folder: Path, options: Options
) -> list[str]:
    apart = ir.Module.create()
    copy_device(module, apart.operation, device)
    for kernel in kernels:
        with ir.InsertionPoint(apart.body):
            attributes.put(kernel.clone(), "sym_visibility", "public")  # nothing calls it here
        _empty(kernel)
    # The result is verified when it is read; doing so after each pass would double the time.
    lowered = iree_tools.run_pipeline(apart, _PIPELINE, options, ["--verify-each=false"])
    flags = []
    for executable in ops.walk(lowered.operation, "hal.executable"):
        name = ops.symbol_name(executable)
        attributes.put(executable, "sym_visibility", "private")
        path = folder / f"{name}.mlirbc"
        with path.open("wb") as file:
            executable.write_bytecode(file)
        flags.append(f"--iree-hal-substitute-executable-object={name}={path}")
    return flags


def _empty(kernel: ir.Operation) -> None:
    (function,) = ops.walk(kernel, "func.func")
    for op in reversed(ops.operations(ops.body(function))):
        op.erase()
    with ir.InsertionPoint(ops.body(function)):
        func.ReturnOp([])
    # IREE merges executables that differ in their symbol alone.
    attributes.put(function, "tilewright.stands_for", ops.symbol_name(kernel))
