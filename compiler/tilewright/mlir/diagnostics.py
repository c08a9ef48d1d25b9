"""Turns MLIR's long diagnostics into short `CompileError`s that name the user's line."""

import re

from tilewright.mlir import ir
from tilewright.mlir.locations import source_line
from tilewright_runtime import CompileError

_MAX_MESSAGE = 300
_ERROR_LINE = re.compile(r"(?m)^(?:(?P<where>.+?:\d+)(?::\d+)?: )?error: (?P<message>.+)$")
# Outside IREE's passes, as while it writes bytecode, MLIR prints `loc("model.py":2:5): error:`.
_RAW_LOCATION = re.compile(r'(?m)^loc\(.*?"([^"]+)":(\d+):\d+.*?\)(?=: error: )')


def compile_error(what: str, error: ir.MLIRError) -> CompileError:
    """Summarizes an MLIR failure in this process. `what` says which step failed."""
    if not error.error_diagnostics:
        return CompileError(f"{what}: {error.message}")
    first = error.error_diagnostics[0]
    # The bindings return this location as a plain `Location`. Rebuilding it gives the subclass.
    location = ir.Location.from_attr(first.location.attr, first.location.context)
    return _describe(what, source_line(location), first.message)


def tool_error(what: str, output: str) -> CompileError | None:
    """Summarizes the first error in an IREE tool's output. Returns None if there is none."""
    first = _ERROR_LINE.search(_RAW_LOCATION.sub(r"\1:\2", output))
    if first is None:
        return None
    # Line 0 stands for the bytecode file that the tool was given.
    where = first["where"] if first["where"] and not first["where"].endswith(":0") else None
    return _describe(what, where, first["message"])


def _describe(what: str, where: str | None, message: str) -> CompileError:
    if len(message) > _MAX_MESSAGE:
        message = message[:_MAX_MESSAGE] + "..."
    return CompileError(f"{where}: {what}: {message}" if where else f"{what}: {message}")
