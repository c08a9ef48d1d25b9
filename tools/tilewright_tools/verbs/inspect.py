import argparse
from collections.abc import Iterator

from tilewright_runtime.artifact import Artifact
from tilewright_runtime.manifest import Manifest
from tilewright_tools.flags import add_program, existing_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    parser.add_argument("--json", action="store_true", help="print the manifest itself")


def run(args: argparse.Namespace) -> None:
    manifest = Artifact(existing_program(args)).manifest
    print(manifest.to_json() if args.json else "\n".join(_report(manifest)))


def _report(manifest: Manifest) -> Iterator[str]:
    yield f"signature: {manifest.name}{manifest.signature}"
    for name, (low, high) in manifest.signature.ranges.items():
        yield f"  {low} <= {name}" + ("" if high is None else f" <= {high}")
    signature = manifest.signature
    yield from (f"  {guard}" for guard in signature.guards)
    for position in signature.updates:
        spec = [*signature.inputs, *signature.state][position]
        kind = "argument" if position < len(signature.inputs) else "state"
        how = ", in place" if position - len(signature.inputs) in signature.in_place else ""
        yield f"  changes its {kind} {spec.name}: {spec}{how}"
    if manifest.target:
        yield f"target: {manifest.target.cpu} ({manifest.target.architecture})"
    if manifest.gpu:
        yield f"target: {manifest.gpu.name} (subgroups of {manifest.gpu.subgroup_size})"
    is_split = manifest.target and manifest.gpu
    ours = sum(dispatch.generator == "tilewright" for dispatch in manifest.dispatches)
    yield f"\ndispatches: {len(manifest.dispatches)}, of which {ours} ours"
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
    total = sum(weight.bytes for weight in manifest.weights)
    yield f"\nweights: {len(manifest.weights)}, {total:,} bytes"
    for weight in manifest.weights:
        where = f", on the {weight.device}" if is_split else ""
        yield f"  {weight.name}: {weight.type}, {weight.layout}, {weight.bytes:,} bytes{where}"
