"""Short errors from MLIR's long diagnostics."""

import re

from tilewright.mlir import ir
from tilewright.mlir.locations import source_line
from tilewright_runtime import CompileError

_MAX_MESSAGE = 300
_ERROR_LINE = re.compile(r"(?m)^(?:(?P<where>.+?:\d+)(?::\d+)?: )?error: (?P<message>.+)$")


def compile_error(what: str, error: ir.MLIRError) -> CompileError:
    """From a failure in this process."""
    if not error.error_diagnostics:
        return CompileError(f"{what}: {error.message}")
    first = error.error_diagnostics[0]
    # A diagnostic's own location comes without its class.
    location = ir.Location.from_attr(first.location.attr, first.location.context)
    return _describe(what, source_line(location), first.message)


def tool_error(what: str, output: str) -> CompileError | None:
    """From what one of IREE's tools printed, or None if that holds no diagnostic."""
    first = _ERROR_LINE.search(output)
    if first is None:
        return None
    # Line 0 stands for the bytecode file that the tool was given.
    where = first["where"] if first["where"] and not first["where"].endswith(":0") else None
    return _describe(what, where, first["message"])


def _describe(what: str, where: str | None, message: str) -> CompileError:
    place = f"{where}: " if where else ""
    if len(message) > _MAX_MESSAGE:
        message = message[:_MAX_MESSAGE] + "..."
    return CompileError(f"{place}{what}: {message}")
