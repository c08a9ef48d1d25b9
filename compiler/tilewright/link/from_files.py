"""A child process that stands in for `iree-compile` when weights lie in files.

`iree-compile` would copy every weight to its heap. This maps the files, and calls the same library.

    python -m tilewright.link.from_files PLACES.json INPUT -o OUTPUT FLAG...
"""

import json
import mmap
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from iree.compiler.api import Output, Session, _initializeGlobalCL, ctypes_dl

from tilewright import weights
from tilewright.link.embedding import embed
from tilewright.mlir import ir

_FROM = "--compile-from="
# IREE reads the weights at a few hundred MB a second.
_RELEASE_SECONDS = 0.2


def main(places_path: str, source: str, _o: str, output: str, *flags: str) -> int:
    """The places are each weight's inherited file descriptor, offset and size."""
    places = json.loads(Path(places_path).read_text())
    files = {descriptor for descriptor, _, _ in places.values()}
    maps = {each: mmap.mmap(each, 0, access=mmap.ACCESS_READ) for each in files}
    threading.Thread(target=_keep_releasing, args=[maps.values()], daemon=True).start()
    _initializeGlobalCL("iree-compile", *(each for each in flags if not each.startswith(_FROM)))
    session = Session()
    with session.context, ir.Location.unknown():
        module = ir.Module.parse(Path(source).read_bytes())
        for name, op in weights.declarations(module.operation).items():
            descriptor, start, size = places[name]
            embed(op, np.frombuffer(maps[descriptor], np.uint8, size, start))
    run = session.invocation()
    run.enable_console_diagnostics()
    for phase in (each.removeprefix(_FROM) for each in flags if each.startswith(_FROM)):
        ctypes_dl._dylib.ireeCompilerInvocationSetCompileFromPhase(
            ctypes_dl.c_void_p(run._inv_p), phase.encode()
        )
    run.import_module(module.operation)
    if not run.execute():
        return 1
    with Output.open_file(output) as file:
        run.output_vm_bytecode(file)
        file.keep()
    return 0


def _keep_releasing(maps: Iterable[mmap.mmap]) -> None:
    while True:
        time.sleep(_RELEASE_SECONDS)
        for each in maps:
            each.madvise(mmap.MADV_DONTNEED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
