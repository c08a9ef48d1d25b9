"""Hands the module to `iree-compile` and adds our manifest to the file that it writes.

IREE runs twice. It first forms dispatches for the operations that we left, which we then list.
The stage's passes then mend what it has formed. Only the second run, which generates code, sees the
values of the weights.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tilewright.analysis.affinities import Affinities, boundary, record_devices
from tilewright.analysis.costs.memory_plan import (
    SCHEDULED,
    copied_state,
    list_intermediates,
    number_dispatches,
    plan_memory,
)
from tilewright.analysis.disassembly import gpu_code
from tilewright.analysis.layers import recorded_layers
from tilewright.analysis.module_devices import target_infos
from tilewright.core import iree_tools, weights
from tilewright.core.constants import LAYOUT
from tilewright.core.options import Options
from tilewright.core.passes import Step
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ops
from tilewright.stages.link.dispatches import list_dispatches
from tilewright.stages.link.dumps import dump_code
from tilewright.stages.link.embedding import embed_weights
from tilewright.stages.link.fit_buffers import buffer_flags
from tilewright.stages.link.lower_kernels import describe_variants, lower_kernels
from tilewright.stages.link.memory_limits import limit_buffers, limit_kernels
from tilewright.stages.link.native import HOST_PASS, KERNEL_PASS, build_native
from tilewright.stages.link.ownership import borrowed_results
from tilewright.targets import Targets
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


def link(unit: Unit, passes: Sequence[Step], output: Path, options: Options) -> None:
    assert unit.signature is not None
    unit.weights.detach()
    targets, entry = Targets.of(unit.op), unit.entry
    variants = describe_variants(unit.op)
    with replacing(output) as draft, TemporaryDirectory(prefix="tilewright-") as folder:
        flags = [*_FLAGS, "--compile-from=flow", *lower_kernels(unit.op, Path(folder), options)]
        flags += _CPU_FLAGS if targets.host else ()
        flags += buffer_flags(targets.gpu) if targets.gpu else ()
        formed = iree_tools.transform("iree-compile", unit.module, _FORM_DISPATCHES, options)
        record_devices(formed.operation)
        manifest = Manifest(
            name=unit.name,
            signature=unit.signature,
            target=next(iter(target_infos(unit.op)), None),
            dispatches=list_dispatches(formed.operation, unit),
            weights=_describe_weights(unit),
            layers=recorded_layers(unit.op),
            borrowed=borrowed_results(formed.operation, unit.signature),
            gpu=targets.gpu and targets.gpu.info,
            cpu_operands=[at for at, x in enumerate(boundary(entry, "arg")) if x == CPU],
            cpu_results=[at for at, x in enumerate(boundary(entry, "res")) if x == CPU],
        )
        number_dispatches(formed.operation)
        intermediates = list_intermediates(formed.operation, unit.signature)
        for step in passes:
            step.run(Unit(formed), options)
        checksums = Path(folder, "checksums.json")
        linking = iree_tools.Linking(
            embed_weights(formed.operation, unit.weights), str(checksums) if variants else None
        )
        if options.dump_dir or targets.gpu:
            flags.append(f"--iree-hal-dump-executable-intermediates-to={folder}")
        wanted = [SCHEDULED] if targets.gpu else [SCHEDULED, HOST_PASS, KERNEL_PASS]
        (scheduled,), *later = iree_tools.run_and_capture(
            formed, flags, draft, options, linking, wanted
        )
        manifest = replace(
            manifest,
            memory=plan_memory(scheduled.operation, manifest, intermediates),
            copied_state=copied_state(scheduled.operation, unit.signature),
            variants=[_with_library(each, checksums) for each in variants],
        )
        listing = gpu_code.dumped_listing(targets.gpu.api, Path(folder)) if targets.gpu else None
        manifest = limit_buffers(manifest, options.memory_limits)
        native: dict[str, bytes] = {}
        if later:
            (host,), executables = later
            manifest, native = build_native(
                host, executables, manifest, targets.cpus, draft, options
            )
        add_manifest(draft, manifest, unit.weights.attachments, listing, native)
        if options.memory_limits:
            for each in Artifact.for_each_target(draft):
                limit_kernels(each, options.memory_limits)
        if options.dump_dir:
            dump_code(Path(folder), Artifact.for_each_target(draft), options.dump_dir)


def _with_library(variant: Variant, checksums: Path) -> Variant:
    return replace(variant, library=json.loads(checksums.read_text()).get(variant.target.cpu))


def _describe_weights(unit: Unit) -> list[WeightInfo]:
    affinities, loads = Affinities(unit.op), ops.walk(unit.op, "util.global.load")
    devices = {weights.loaded_name(op.result): affinities.device(op) for op in loads}
    return [
        WeightInfo(
            name,
            str(op.attributes["type"].value),
            attributes.get(op, LAYOUT) or "row-major",
            unit.weights.values(op).nbytes,
            devices.get(name, affinities.default),
        )
        for name, op in weights.declarations(unit.op).items()
    ]
