"""Hands the module to IREE's compiler and adds our manifest to the file that it writes.

IREE runs twice. It first forms dispatches for the operations that we left, which we then list.
The stage's passes then mend what it has formed. Only the second run, which generates code, sees the
values of the weights.
"""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from tilewright.analysis.costs.sizes import Sizes, sizes_by_entry
from tilewright.analysis.disassembly import gpu_code
from tilewright.analysis.layers import recorded_layers
from tilewright.analysis.module_devices import target_infos
from tilewright.core import weight_table
from tilewright.core.options import Options
from tilewright.core.passes import Step
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ops, tags
from tilewright.mlir.locations import stored_line
from tilewright.stages.link.dispatches import list_dispatches, name_dispatches
from tilewright.stages.link.dumps import dump_code
from tilewright.stages.link.embedding import embed_weights
from tilewright.stages.link.fit_buffers import buffer_flags
from tilewright.stages.link.gating_checks import mark_gating_checks
from tilewright.stages.link.lower_kernels import describe_variants, lower_kernels
from tilewright.stages.link.memory_limits import limit_buffers, limit_kernels
from tilewright.stages.link.native import (
    HOST_PASS,
    KERNEL_PASS,
    build_native,
    has_native_code,
    python_libraries,
)
from tilewright.stages.link.ownership import borrowed_results
from tilewright.stages.link.relative_paths import make_paths_relative
from tilewright.targets import Targets
from tilewright.toolchain import iree_tools
from tilewright_runtime.format.artifact import Artifact, add_manifest
from tilewright_runtime.format.costs import Intermediate
from tilewright_runtime.format.manifest import CPU, Manifest, Variant, WeightInfo
from tilewright_runtime.system.files import replacing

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
# A short loop that straddles a cache line runs a tenth slower, so innermost loops start on one.
_CPU_FLAGS = ("--enable-misched=false", "--x86-experimental-pref-innermost-loop-alignment=6")
_FORM_DISPATCHES = (*_FLAGS, "--compile-to=flow", "--emit-mlir-bytecode")


def link(unit: Unit, passes: Sequence[Step], output: Path, options: Options) -> None:
    unit.weights.detach()
    make_paths_relative(unit.op)
    targets, variants = Targets.of(unit.op), describe_variants(unit.op)
    with replacing(output) as draft, TemporaryDirectory(prefix="tilewright-") as folder:
        flags = [*_FLAGS, "--compile-from=flow", *lower_kernels(unit.op, Path(folder), options)]
        flags += _CPU_FLAGS if targets.host else ()
        flags += buffer_flags(targets.gpu) if targets.gpu else ()
        formed = iree_tools.transform("iree-compile", unit.module, _FORM_DISPATCHES, options)
        record_devices(formed.operation)
        name_dispatches(formed.operation)
        manifests, intermediates = zip(*_describe_entries(unit, Unit(formed)), strict=True)
        for step in passes:
            step.run(Unit(formed), options)
        checksums = Path(folder, "checksums.json")
        linking = iree_tools.Linking(
            embed_weights(formed.operation, unit.weights), str(checksums) if variants else None
        )
        if options.dump_dir or targets.gpu:
            flags.append(f"--iree-hal-dump-executable-intermediates-to={folder}")
        wanted = [SCHEDULED, HOST_PASS, KERNEL_PASS] if has_native_code(targets) else [SCHEDULED]
        with ThreadPoolExecutor(1) as beside:  # LLVM keeps only one core busy
            libraries = beside.submit(python_libraries, [] if targets.gpu else targets.cpus)
            (scheduled,), *later = iree_tools.run_and_capture(
                formed, flags, draft, options, linking, wanted
            )
        variants = [_with_library(each, checksums) for each in variants]
        views = [
            replace(
                each,
                memory=plan_memory(scheduled.operation, each, own),
                copied_state=copied_state(scheduled.operation, each),
                variants=variants,
            )
            for each, own in zip(manifests, intermediates, strict=True)
        ]
        listing = gpu_code.dumped_listing(targets.gpu.api, Path(folder)) if targets.gpu else None
        manifest = Manifest.joined([limit_buffers(x, options.memory_limits) for x in views])
        native: dict[str, bytes] = {}
        if later:
            (host,), executables = later
            manifest, native = build_native(host, executables, manifest, targets, draft, options)
        add_manifest(
            draft, manifest, unit.weights.attachments, listing, native | libraries.result()
        )
        if options.memory_limits:
            for each in Artifact.for_each_target(draft):
                limit_kernels(each, options.memory_limits)
        if options.dump_dir:
            dump_code(Path(folder), Artifact.for_each_target(draft), options.dump_dir)


def _describe_entries(unit: Unit, formed: Unit) -> Iterator[tuple[Manifest, list[Intermediate]]]:
    """Yields for each entry point a manifest of it alone, and its intermediate tensors."""
    gpu, every = Targets.of(unit.op).gpu, ops.walk(formed.op, "flow.dispatch")
    owners = formed.entries_of(every)
    stored = _describe_weights(unit)
    sizes = sizes_by_entry(formed)
    layers = [
        replace(x, source=x.source and stored_line(x.source)) for x in recorded_layers(unit.op)
    ]
    for name, signature in unit.signatures.items():
        launches = [op for op, owner in zip(every, owners, strict=True) if owner == name]
        operands, results = (boundary(unit.entries[name], side) for side in ("arg", "res"))
        manifest = Manifest(
            name=unit.name,
            entry=name,
            signature=signature,
            target=next(iter(target_infos(unit.op)), None),
            dispatches=list_dispatches(formed.op, launches, sizes[name], unit),
            weights=stored,
            layers=layers,
            task=unit.task,
            state_is_cache=tags.STATE_IS_CACHE in unit.op.attributes,
            query_positions=attributes.get(unit.op, tags.QUERY_POSITIONS) or [],
            borrowed=borrowed_results(formed.entries[name], signature),
            gpu=gpu and gpu.info,
            cpu_operands=[at for at, device in enumerate(operands) if device == CPU],
            cpu_results=[at for at, device in enumerate(results) if device == CPU],
        )
        number_dispatches(launches)
        mark_gating_checks(formed.entries[name], signature, manifest.state_is_cache)
        yield manifest, list_intermediates(launches, Sizes(formed.entries[name], signature))


def _with_library(variant: Variant, checksums: Path) -> Variant:
    return replace(variant, library=json.loads(checksums.read_text()).get(variant.target.cpu))


def _describe_weights(unit: Unit) -> list[WeightInfo]:
    affinities, loads = Affinities(unit.op), ops.walk(unit.op, "util.global.load")
    devices = {weight_table.loaded_name(op.result): affinities.device(op) for op in loads}
    return [
        WeightInfo(
            name,
            str(op.attributes["type"].value),
            attributes.get(op, tags.LAYOUT) or "row-major",
            unit.weights.values(op).nbytes,
            devices.get(name, affinities.default),
        )
        for name, op in weight_table.declarations(unit.op).items()
    ]
