"""Lowers our kernels to the LLVM or SPIR-V dialect, apart from the host code.

Some two hundred of IREE's passes would walk a kernel without changing it, which takes longer
than LLVM does and fills the IR dumps. So IREE sees an empty kernel while it schedules the host
code, and substitutes the lowered one just before it links.
"""

from itertools import starmap
from pathlib import Path

from tilewright.analysis.module_devices import copy_device, target_infos
from tilewright.codegen.common.executable import source_name
from tilewright.core.options import Options
from tilewright.mlir import attributes, func, ir, ops, tags
from tilewright.stages.link.variants import add_conditions, in_module_order
from tilewright.toolchain import iree_tools
from tilewright_runtime.format.manifest import CPU, TargetInfo, Variant

# IREE's own translation, without the passes before it that choose how to tile and vectorize.
_PIPELINE = (
    "iree-hal-materialize-interfaces,"
    "hal.executable(hal.executable.variant(iree-codegen-create-dispatch-config),"
    "iree-hal-translate-all-executables)"
)


def lower_kernels(module: ir.Operation, folder: Path, options: Options) -> list[str]:
    """Moves the kernels' code from `module` to files, and returns the flags that bring it back."""
    symbols, flags = ir.SymbolTable(module), []
    for device, names in _kernel_names(module).items():
        targets = target_infos(module) if device == CPU else []
        positions = [targets.index(each) for each in in_module_order(targets)] or [0]
        lowered = [
            _lower(module, device, at, [symbols[source_name(x, at)] for x in names], options)
            for at in positions
        ]
        executables = (ops.walk(each.operation, "hal.executable") for each in lowered)
        for name, executable, *others in zip(names, *executables, strict=True):
            _merge(executable, others)
            attributes.put(executable, "sym_name", name)
            attributes.put(executable, "sym_visibility", "private")
            path = folder / f"{name}.mlirbc"
            with path.open("wb") as file:
                executable.write_bytecode(file)
            flags.append(f"--iree-hal-substitute-executable-object={name}={path}")
            _empty(symbols[name])
            for at in filter(None, positions):
                symbols.erase(symbols[source_name(name, at)])
    return flags


def describe_variants(module: ir.Operation) -> list[Variant]:
    """Describes each CPU's kernels, without their library yet. A single CPU has no variants."""
    targets, symbols = target_infos(module), ir.SymbolTable(module)

    def variant(position: int, target: TargetInfo) -> Variant:
        described = {
            name: attributes.get(symbols[source_name(name, position)], tags.DESCRIPTION)
            for name in _kernel_names(module).get(CPU, [])
        }
        schedules = {name: each["schedule"] for name, each in described.items()}
        return Variant(target, schedules, {k: x["scratch_bytes"] for k, x in described.items()})

    return list(starmap(variant, enumerate(targets))) if len(targets) > 1 else []


def _kernel_names(module: ir.Operation) -> dict[str, list[str]]:
    """Lists the names of our kernels for each device."""
    names: dict[str, list[str]] = {}
    for op in ops.operations(ops.body(module)):
        description = op.name == "hal.executable.source" and attributes.get(op, tags.DESCRIPTION)
        if description and attributes.get(op, "sym_visibility") == "private":
            names.setdefault(description["device"], []).append(ops.symbol_name(op))
    return names


def _lower(
    module: ir.Operation, device: str, cpu: int, kernels: list[ir.Operation], options: Options
) -> ir.Module:
    apart = ir.Module.create()
    copy_device(module, apart.operation, device, cpu)
    for kernel in kernels:
        with ir.InsertionPoint(apart.body):
            attributes.put(kernel.clone(), "sym_visibility", "public")  # nothing calls it here
    # The result is verified when it is read; doing so after each pass would double the time.
    return iree_tools.run_pipeline(apart, _PIPELINE, options, ["--verify-each=false"])


def _merge(executable: ir.Operation, others: list[ir.Operation]) -> None:
    """Moves other CPUs' variants in. They get the names that IREE gives the empty kernel's."""
    symbols = ir.SymbolTable(executable)
    for other in others:
        (variant,) = ops.walk(other, "hal.executable.variant")
        variant.move_before(ops.terminator(ops.body(executable)))
        symbols.insert(variant)
    if others:
        add_conditions(executable)


def _empty(kernel: ir.Operation) -> None:
    (function,) = ops.walk(kernel, "func.func")
    for op in reversed(ops.operations(ops.body(function))):
        op.erase()
    with ir.InsertionPoint(ops.body(function)):
        func.ReturnOp([])
    # The tag keeps the empty kernels distinct, or IREE would merge them all.
    attributes.put(function, tags.STANDS_FOR, ops.symbol_name(kernel))
