"""Hands the module to `iree-compile` and adds our manifest to the file that it writes.

IREE runs twice. It first forms dispatches for the operations that we left, which we then list.
Only the second run, which generates code, sees the values of the weights.
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tilewright import iree_tools, weights
from tilewright.constants import LAYOUT
from tilewright.costs.memory_limits import limit_buffers, limit_kernels
from tilewright.costs.memory_plan import (
    SCHEDULED,
    copied_state,
    list_intermediates,
    number_dispatches,
    plan_memory,
)
from tilewright.devices.assign_devices import target_infos
from tilewright.devices.homes import Homes, boundary
from tilewright.devices.limits import hoist_checks
from tilewright.disassembly import gpu_code
from tilewright.link.dispatches import list_dispatches
from tilewright.link.dumps import dump_code
from tilewright.link.embedding import embed_weights
from tilewright.link.empty_tensors import allow_empty_tensors
from tilewright.link.gpu_buffers import buffer_flags, fit_buffers
from tilewright.link.lower_kernels import describe_variants, lower_kernels
from tilewright.link.ownership import borrowed_results, protect_arguments, separate_updates
from tilewright.link.scalar_code import avoid_wrong_vectors
from tilewright.link.transfers import lower_transfers
from tilewright.mlir import attributes, ir, ops, passmanager
from tilewright.options import Options
from tilewright.targets import Targets
from tilewright.unit import ENTRY, Unit
from tilewright_runtime.artifact import Artifact, add_manifest
from tilewright_runtime.files import replacing
from tilewright_runtime.manifest import CPU, Manifest, Variant, WeightInfo

_FLAGS = (
    "--iree-input-type=none",
    # Left alone, IREE computes f64 in f32.
    "--iree-input-demote-f64-to-f32=false",
    # The frontend has folded what should be folded, and IREE would compute and keep the rest,
    # such as masks and ranges, which cost less to compute again where they are used.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
)
# Our kernels for the CPU are written in an order that fits the registers. LLVM's scheduler would
# hoist the broadcasts of a whole loop body to its top, and then spill them.
_CPU_FLAGS = ("--enable-misched=false",)
_FORM_DISPATCHES = (*_FLAGS, "--compile-to=flow", "--emit-mlir-bytecode")
# Where the host's loops and conditions stay structured, IREE loses the offsets of their buffers.
_BRANCHES = "builtin.module(util.func(convert-scf-to-cf))"


def link(unit: Unit, output: Path, options: Options) -> None:
    assert unit.signature is not None
    unit.weights.detach()
    targets, entry = Targets.of(unit.op), unit.entry
    variants = describe_variants(unit.op)
    with replacing(output) as draft, TemporaryDirectory(prefix="tilewright-") as folder:
        flags = [*_FLAGS, "--compile-from=flow", *lower_kernels(unit.op, Path(folder), options)]
        flags += _CPU_FLAGS if targets.host else ()
        flags += buffer_flags(targets.gpu) if targets.gpu else ()
        formed = iree_tools.transform("iree-compile", unit.module, _FORM_DISPATCHES, options)
        protect_arguments(formed.operation, unit.signature)
        separate_updates(formed.operation)
        avoid_wrong_vectors(formed.operation)
        manifest = Manifest(
            name=unit.name,
            signature=unit.signature,
            target=next(iter(target_infos(unit.op)), None),
            dispatches=list_dispatches(formed.operation, unit),
            weights=_describe_weights(unit),
            borrowed=borrowed_results(formed.operation, unit.signature),
            gpu=targets.gpu and targets.gpu.info,
            cpu_operands=[at for at, x in enumerate(boundary(entry, "arg")) if x == CPU],
            cpu_results=[at for at, x in enumerate(boundary(entry, "res")) if x == CPU],
        )
        number_dispatches(formed.operation)
        intermediates = list_intermediates(formed.operation, unit.signature)
        if targets.gpu:
            _fit_to_gpu(formed.operation)
        passmanager.PassManager.parse(_BRANCHES).run(formed.operation)
        checksums = Path(folder, "checksums.json")
        linking = iree_tools.Linking(
            embed_weights(formed.operation, unit.weights), str(checksums) if variants else None
        )
        if options.dump_dir or targets.gpu:
            flags.append(f"--iree-hal-dump-executable-intermediates-to={folder}")
        scheduled = iree_tools.run_and_capture(formed, flags, draft, options, linking, SCHEDULED)
        manifest = replace(
            manifest,
            memory=plan_memory(scheduled.operation, manifest, intermediates),
            copied_state=copied_state(scheduled.operation, unit.signature),
            variants=[_with_library(each, checksums) for each in variants],
        )
        listing = gpu_code.dumped_listing(targets.gpu.api, Path(folder)) if targets.gpu else None
        manifest = limit_buffers(manifest, options.memory_limits)
        add_manifest(draft, manifest, unit.weights.attachments, listing)
        if options.memory_limits:
            for each in Artifact.for_each_target(draft):
                limit_kernels(each, options.memory_limits)
        if options.dump_dir:
            dump_code(Path(folder), Artifact.for_each_target(draft), options.dump_dir)


def _with_library(variant: Variant, checksums: Path) -> Variant:
    return replace(variant, library=json.loads(checksums.read_text()).get(variant.target.cpu))


def _fit_to_gpu(module: ir.Operation) -> None:
    fit_buffers(module)
    hoist_checks(ir.SymbolTable(module)[ENTRY].operation)
    allow_empty_tensors(module)
    lower_transfers(module)


def _describe_weights(unit: Unit) -> list[WeightInfo]:
    homes, loads = Homes(unit.op), ops.walk(unit.op, "util.global.load")
    devices = {weights.loaded_name(op.result): homes.device(op) for op in loads}
    return [
        WeightInfo(
            name,
            str(op.attributes["type"].value),
            attributes.get(op, LAYOUT) or "row-major",
            unit.weights.values(op).nbytes,
            devices.get(name, homes.default),
        )
        for name, op in weights.declarations(unit.op).items()
    ]
