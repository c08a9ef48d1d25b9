"""A child process that takes the place of `iree-compile` in the last run, with the same library.

It does what the tool cannot. It maps the weights that lie in files, where the tool would copy them
to its heap, and it edits the module between IREE's phases.

    python driver.py JOB.json INPUT -o OUTPUT FLAG...

It runs as a script, since importing the package `tilewright` takes longer than a small program's
whole run. Only a program for several CPUs pays for that import.
"""

import gc
import json
import mmap
import os
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

if __name__ == "__main__":
    # Starting and ending Python would take a quarter of a small program's run. The bindings import
    # numpy only if they can, to build attributes that are not needed here.
    gc.disable()
    sys.modules["numpy"] = None  # type: ignore[assignment]

from iree.compiler import ir
from iree.compiler.api import Invocation, Output, Session, _initializeGlobalCL, ctypes_dl

_FROM = "--compile-from="
# IREE reads the weights at a few hundred MB a second.
_RELEASE_SECONDS = 0.2
# MLIR reads a small file to an address that is aligned no further. IREE aligns weights anew.
_BLOB_ALIGNMENT = 8


def main(job_path: str, source: str, _o: str, output: str, *flags: str) -> int:
    """Compiles `source`. The job is an `iree_tools.Linking`, as JSON."""
    job = json.loads(Path(job_path).read_text())
    _initializeGlobalCL("iree-compile", *(each for each in flags if not each.startswith(_FROM)))
    (first,) = (each.removeprefix(_FROM) for each in flags if each.startswith(_FROM))
    session = Session()
    with session.context, ir.Location.unknown():
        module = ir.Module.parseFile(source)
        _map_weights(module.operation, job["places"])
        run = session.invocation()
        run.enable_console_diagnostics()
        run.import_module(module.operation)
        _execute(run, first, "stream")
        name_constants(module.operation)
        if job["checksums"]:
            _compile_variants(run, module.operation, Path(job["checksums"]))
        _execute(run, "hal" if job["checksums"] else "stream", "end")
    with Output.open_file(output) as file:
        run.output_vm_bytecode(file)
        file.keep()
    return 0


def name_constants(module: ir.Operation) -> None:
    """Makes each constant buffer a member of the archive, as `constants0.bin` and so on.

    IREE stores a buffer that has a MIME type under its name, and never inside its flatbuffer. It
    stores equal buffers once, so those share a name.
    """
    numbers: dict[ir.Attribute, int] = {}

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "util.buffer.constant":
            number = numbers.setdefault(op.attributes["value"], len(numbers))
            op.attributes["name"] = ir.StringAttr.get(f"constants{number}")
            op.attributes["mime_type"] = ir.StringAttr.get("application/octet-stream")
        return ir.WalkResult.SKIP if op.name.endswith(".executable") else ir.WalkResult.ADVANCE

    module.walk(visit, ir.WalkOrder.PRE_ORDER)


def embed(declaration: ir.Operation, contents: memoryview) -> None:
    """Makes these bytes the value of a weight's global, without copying them."""
    name, tensor_type = (declaration.attributes[key].value for key in ("sym_name", "type"))
    declaration.attributes["initial_value"] = ir.DenseResourceElementsAttr.get_from_buffer(
        contents, name, tensor_type, _BLOB_ALIGNMENT
    )


def _compile_variants(run: Invocation, module: ir.Operation, checksums: Path) -> None:
    """Runs the phases up to `hal` for several CPUs, and writes their libraries' checksums."""
    del sys.modules["numpy"]  # our package needs it
    from tilewright.analysis.module_devices import target_infos
    from tilewright.stages.link import variants

    targets = target_infos(module)
    _execute(run, "stream", "executable-sources")
    variants.add_conditions(module)
    _execute(run, "executable-sources", "hal")
    variants.answer_conditions(module, targets)
    checksums.write_text(json.dumps(variants.library_checksums(module, targets)))


def _execute(run: Invocation, after: str, last: str) -> None:
    handle = ctypes_dl.c_void_p(run._inv_p)
    ctypes_dl._dylib.ireeCompilerInvocationSetCompileFromPhase(handle, after.encode())
    ctypes_dl._dylib.ireeCompilerInvocationSetCompileToPhase(handle, last.encode())
    if not run.execute():
        sys.exit(1)


def _map_weights(module: ir.Operation, places: Mapping[str, tuple[int, int, int]]) -> None:
    files, symbols = {descriptor for descriptor, _, _ in places.values()}, ir.SymbolTable(module)
    maps = {each: mmap.mmap(each, 0, access=mmap.ACCESS_READ) for each in files}
    threading.Thread(target=_keep_releasing, args=[maps.values()], daemon=True).start()
    for name, (descriptor, start, size) in places.items():
        embed(symbols[name].operation, memoryview(maps[descriptor])[start : start + size])


def _keep_releasing(maps: Iterable[mmap.mmap]) -> None:
    """Drops the pages that IREE has read, so that the weights never all count as resident."""
    while True:
        time.sleep(_RELEASE_SECONDS)
        for each in maps:
            each.madvise(mmap.MADV_DONTNEED)


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # without tearing down the interpreter
