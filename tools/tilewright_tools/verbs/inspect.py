import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from tilewright.analysis.costs.memory_report import SHOWN_BUFFERS, largest_buffers, scopes, summary
from tilewright.analysis.disassembly.footprints import footprints
from tilewright_runtime.command.arrays import in_order, read_type
from tilewright_runtime.command.flags import add_entry, add_inputs, add_program, existing_program
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import LayerInfo, Manifest
from tilewright_runtime.format.signature import choose_entry
from tilewright_runtime.format.variants import obstacle
from tilewright_runtime.text import file_and_line, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add_entry(parser, "of several entry points, the only one to list")
    add_inputs(
        parser, "a static SPEC or a .npy file for each argument, at whose sizes memory is counted"
    )
    parser.add_argument("--json", action="store_true", help="print the manifest and the memory")


def run(args: argparse.Namespace) -> None:
    artifact = Artifact(existing_program(args), target=args.target)
    views, amounts = artifact.manifest.by_entry(), Amounts()
    has_others = len(views) > 1
    if args.entry is not None or args.input:
        name = choose_entry(args.entry, list(views))
        views = {name: views[name]}
    manifest = Manifest.joined(list(views.values()))
    if args.input:
        inputs = in_order(args.input, manifest.signature.input_names, read_type)
        amounts = Amounts.of_call(manifest.signature, inputs)
    if args.json:
        memory = {**summary(manifest, amounts), "kernels": list(map(asdict, footprints(artifact)))}
        print(json.dumps(json.loads(manifest.to_json()) | {"memory_report": memory}, indent=2))
        return
    lines = [line for each in views.values() for line in _signature(each, has_others)]
    lines += _targets(manifest)
    for name, each in views.items():
        lines += _dispatches(each, f" of {name}" * (len(views) > 1))
    lines += [*_layers(manifest.layers), *_weights(manifest)]
    for name, each in views.items():
        lines += _memory(each, amounts, f" of {name}" * (len(views) > 1))
    print("\n".join([*lines, *_kernel_memory(artifact)]))


def _memory(manifest: Manifest, amounts: Amounts, whose: str) -> Iterator[str]:
    totals = scopes(manifest, amounts)
    sizes = ", ".join(f"{name} = {size}" for name, size in amounts.known.items())
    is_open = any(each.bytes is None for each in totals)
    advice = manifest.costs_notice or "--input evaluates the formulas"
    hint = f" at {sizes}" if sizes else f"; {advice}" if is_open else ""
    yield f"\nmemory{whose}, in bytes{hint}"
    yield from _indented(["device", "scope", "size"], [[x.device, x.scope, x.size] for x in totals])
    yield "\nlargest buffers"
    buffers = largest_buffers(manifest, amounts)[:SHOWN_BUFFERS]
    rows = [[x.device, x.scope, x.size, x.name] for x in buffers]
    yield from _indented(["device", "scope", "size", "buffer"], rows)


def _kernel_memory(artifact: Artifact) -> Iterator[str]:
    yield "\nmemory of each kernel"
    rows = [[x.device, f"{x.workgroup:,}", f"{x.stack:,}", x.kernel] for x in footprints(artifact)]
    yield from _indented(["device", ">workgroup", ">stack", "kernel"], rows)


def _indented(titles: list[str], rows: list[list[str]]) -> list[str]:
    return [f"  {line}" for line in table(titles, rows)]


def _layers(layers: Sequence[LayerInfo]) -> Iterator[str]:
    if not layers:
        return
    has_errors = any(each.error is not None for each in layers)
    yield "\nlayers" + ", with the error of each one's output on the examples" * has_errors
    rows = [
        [x.module, file_and_line(x.source), x.type, "" if x.error is None else f"{x.error:.2%}"]
        for x in layers
    ]
    yield from _indented(["module", "source", "type", ">error" * has_errors], rows)


def _signature(manifest: Manifest, has_others: bool) -> Iterator[str]:
    yield f"signature: {manifest.title}{manifest.signature}"
    for name, (low, high) in manifest.signature.ranges.items():
        yield f"  {low} <= {name}" + ("" if high is None else f" <= {high}")
    signature = manifest.signature
    yield from (f"  {guard}" for guard in signature.guards)
    for position in signature.updates:
        spec = [*signature.inputs, *signature.state][position]
        kind = "argument" if position < len(signature.inputs) else "state"
        how = ", in place" if position - len(signature.inputs) in manifest.state_in_place else ""
        verb = "shares" if has_others and kind == "state" else "changes"
        yield f"  {verb} its {kind} {spec.name}: {spec}{how}"


def _targets(manifest: Manifest) -> Iterator[str]:
    if manifest.target:
        yield f"target: {manifest.target.cpu} ({manifest.target.architecture})"
    for target in (each.target for each in manifest.variants):
        status = obstacle(target) or ("chosen" if target == manifest.target else "runs here too")
        yield f"  kernels for {target.cpu}: {status}"
    if manifest.gpu:
        yield f"target: {manifest.gpu.name} (subgroups of {manifest.gpu.subgroup_size})"


def _dispatches(manifest: Manifest, whose: str) -> Iterator[str]:
    is_split = manifest.target and manifest.gpu
    ours = sum(dispatch.generator == "tilewright" for dispatch in manifest.dispatches)
    yield f"\ndispatches{whose}: {len(manifest.dispatches)}, of which {ours} ours"
    moves = [dispatch for dispatch in manifest.dispatches if dispatch.only_moves_data]
    yield f"dispatches that only move data: {len(moves)}"
    for dispatch in manifest.dispatches:
        yield f"  {dispatch.name}"
        owner = "ours" if dispatch.generator == "tilewright" else "IREE"
        yield f"    kernel    {owner}" + (f": {dispatch.reason}" if dispatch.reason else "")
        if is_split:
            yield f"    device    {dispatch.device}"
        if dispatch.source:
            yield f"    source    {dispatch.source}"
        yield from (f"    layout    {line}" for line in dispatch.layouts)
        yield from (f"    schedule  {line}" for line in dispatch.schedule)


def _weights(manifest: Manifest) -> Iterator[str]:
    is_split = manifest.target and manifest.gpu
    total = sum(weight.bytes for weight in manifest.weights)
    yield f"\nweights: {len(manifest.weights)}, {total:,} bytes"
    for weight in manifest.weights:
        where = f", on the {weight.device}" if is_split else ""
        yield f"  {weight.name}: {weight.type}, {weight.layout}, {weight.bytes:,} bytes{where}"
