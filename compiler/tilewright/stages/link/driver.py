"""A child process that stands in for `iree-compile`, and calls the same library.

It maps the weights that lie in files, which `iree-compile` would copy to its heap. For several
CPUs, it edits the module between IREE's phases.

    python -m tilewright.stages.link.driver JOB.json INPUT -o OUTPUT FLAG...
"""

import json
import mmap
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from iree.compiler.api import Invocation, Output, Session, _initializeGlobalCL, ctypes_dl

from tilewright.analysis.module_devices import target_infos
from tilewright.core import weight_table
from tilewright.core.spill import Place
from tilewright.mlir import ir
from tilewright.stages.link import variants
from tilewright.stages.link.embedding import embed

_FROM = "--compile-from="
# IREE reads the weights at a few hundred MB a second.
_RELEASE_SECONDS = 0.2


def main(job_path: str, source: str, _o: str, output: str, *flags: str) -> int:
    """The job is an `iree_tools.Linking`."""
    job = json.loads(Path(job_path).read_text())
    _initializeGlobalCL("iree-compile", *(each for each in flags if not each.startswith(_FROM)))
    (phase,) = (each.removeprefix(_FROM) for each in flags if each.startswith(_FROM))
    session = Session()
    with session.context, ir.Location.unknown():
        module = ir.Module.parse(Path(source).read_bytes())
        _map_weights(module.operation, job["places"])
        run = session.invocation()
        run.enable_console_diagnostics()
        run.import_module(module.operation)
        if job["checksums"]:
            targets = target_infos(module.operation)
            _execute(run, phase, "executable-sources")
            variants.add_conditions(module.operation)
            _execute(run, "executable-sources", phase := "hal")
            variants.answer_conditions(module.operation, targets)
            checksums = variants.library_checksums(module.operation, targets)
            Path(job["checksums"]).write_text(json.dumps(checksums))
        _execute(run, phase, "end")
    with Output.open_file(output) as file:
        run.output_vm_bytecode(file)
        file.keep()
    return 0


def _execute(run: Invocation, after: str, last: str) -> None:
    handle = ctypes_dl.c_void_p(run._inv_p)
    ctypes_dl._dylib.ireeCompilerInvocationSetCompileFromPhase(handle, after.encode())
    ctypes_dl._dylib.ireeCompilerInvocationSetCompileToPhase(handle, last.encode())
    if not run.execute():
        sys.exit(1)


def _map_weights(module: ir.Operation, places: Mapping[str, Place]) -> None:
    files = {descriptor for descriptor, _, _ in places.values()}
    maps = {each: mmap.mmap(each, 0, access=mmap.ACCESS_READ) for each in files}
    threading.Thread(target=_keep_releasing, args=[maps.values()], daemon=True).start()
    for name, op in weight_table.declarations(module).items():
        descriptor, start, size = places[name]
        embed(op, np.frombuffer(maps[descriptor], np.uint8, size, start))


def _keep_releasing(maps: Iterable[mmap.mmap]) -> None:
    while True:
        time.sleep(_RELEASE_SECONDS)
        for each in maps:
            each.madvise(mmap.MADV_DONTNEED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
