"""Writes the folder of `tilewright export`."""

import ctypes
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tilewright.codegen.common.context import ALIGNMENT
from tilewright.codegen.library.c_interface import FUNCTIONS, MAX_RANK, Code, Interface, Weights
from tilewright.codegen.library.weight_file import checksum_of
from tilewright.core.options import Options
from tilewright.core.unit import new_context
from tilewright.export.sources import write_sources
from tilewright.mlir import ir
from tilewright.toolchain.native_code import BASELINES, build_library
from tilewright_runtime import Error, UsageError
from tilewright_runtime.backends.native.abi import Entry
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.signature import choose_entry
from tilewright_runtime.system.cpu import host_architecture
from tilewright_runtime.system.files import replacing

_CHUNK_BYTES = 1 << 20
# A library of these names would hide the system's from the linker.
_SYSTEM_LIBRARIES = ("c", "m", "dl", "rt", "pthread", "gcc", "gcc_s")


def export(
    program: Path,
    name: str,
    folder: Path,
    target: str | None = None,
    architecture: str | None = None,
    entry: str | None = None,
) -> list[Path]:
    """Writes a C library with the code for `target`, or for all CPUs of one architecture."""
    whole = Artifact(program, True, target)
    views = whole.manifest.by_entry()
    entries = {
        key: (number, each.signature)
        for number, (key, each) in enumerate(views.items(), Entry.MAIN)
        if entry is None or key == choose_entry(entry, list(views))
    }
    _check_names(name, list(entries))
    artifacts = _choose([whole] if target else Artifact.for_each_target(program), architecture)
    codes = list(map(_code, artifacts))
    specs = (x for _, each in entries.values() for x in (*each.inputs, *each.outputs))
    if deep := [x for x in specs if len(x.shape) > MAX_RANK]:
        raise UsageError(
            f"{deep[0].name} has rank {len(deep[0].shape)}; in C the limit is {MAX_RANK}"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot create {folder}: {error.strerror}") from error
    with ExitStack() as drafts:
        written: list[Path] = []

        def draft(file: str) -> Path:
            """Returns a path to write to. No file replaces an earlier one until all are ready."""
            written.append(folder / file)
            return drafts.enter_context(replacing(folder / file))

        weights = _write_weights(whole, f"{name}.weights", draft(f"{name}.weights"))
        draft(library := f"lib{name}.so").write_bytes(
            _build(Interface(name, entries, codes, weights), library)
        )
        exported = Manifest.joined([views[key] for key in entries])
        write_sources(name, exported, [each.target.cpu for each in codes], draft)
    return written


def _check_names(name: str, entries: Sequence[str]) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise UsageError(
            f"the name {name!r} is not a C identifier; use a letter, and then up to 99 letters, "
            "digits and underscores"
        )
    for entry in set(entries) & {*FUNCTIONS, "program"}:
        raise UsageError(
            f"the library has its own {name}_{entry}; give the entry point {entry} another name"
        )
    system, functions = ctypes.CDLL("libc.so.6"), [*FUNCTIONS, *entries]
    if name in _SYSTEM_LIBRARIES or any(hasattr(system, f"{name}_{each}") for each in functions):
        raise UsageError(f"the name {name!r} would clash with the C library; choose another")


def _choose(artifacts: Sequence[Artifact], architecture: str | None) -> list[Artifact]:
    if gpu := artifacts[0].manifest.gpu:
        raise UsageError(f"the program is for {gpu.name}; only one for the CPU can be exported")
    if artifacts[0].native is None:
        raise UsageError("the file has no native host code; compile it again")
    names = [each.manifest.target.architecture for each in artifacts if each.manifest.target]
    wanted = architecture or (host_architecture() if host_architecture() in names else names[0])
    if wanted not in names:
        raise UsageError(f"the program has no code for {wanted}, only for {names[0]}")
    return [each for each, name in zip(artifacts, names, strict=True) if name == wanted]


def _code(artifact: Artifact) -> Code:
    assert artifact.manifest.target is not None and artifact.native is not None
    kernels = next(iter(artifact.libraries.values()), None)
    return Code(artifact.manifest.target, artifact.native.host, kernels)


def _write_weights(artifact: Artifact, name: str, path: Path) -> Weights:
    offsets, total = [], 0
    with path.open("wb") as file:
        for start, length in artifact.manifest.constants:
            offsets.append(file.tell())
            for at in range(start, start + length, _CHUNK_BYTES):
                chunk = artifact.contents[at : min(at + _CHUNK_BYTES, start + length)]
                chunk += bytes(-len(chunk) % ALIGNMENT)
                total += checksum_of(np.frombuffer(chunk, np.uint64), file.tell() // 8)
                file.write(chunk)
        return Weights(name, file.tell(), total % 2**64, offsets)


def _build(interface: Interface, file: str) -> bytes:
    """Builds the library, marked never to be unloaded, since its workers outlive any `dlclose`."""
    architecture, flags = interface.codes[0].target.architecture, ["-z", "nodelete", "-z", "now"]
    flags += [f"--soname={file}", "--strip-all"]
    with new_context(), ir.Location.unknown():
        cpu = BASELINES[architecture]
        return build_library(interface.export_all, architecture, cpu, Options(), flags)
