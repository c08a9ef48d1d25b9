"""Reads and writes MLIR locations: the user's line, submodule and operator, and `kept_exact`."""

import os
import re
from pathlib import Path

from tilewright.mlir import ir

_EXACT, _OPERATOR = "kept exact", "operator "


def _parts(location: ir.Location) -> list[ir.Location]:
    """Returns the locations that this one wraps. For a call site that is the callee alone."""
    match location:
        case ir.CallSiteLoc():
            return [location.callee]
        case ir.FusedLoc():
            return location.locations
        case ir.NameLoc():
            return [location.child_loc]
    return []


def source_line(location: ir.Location) -> str | None:
    """Returns `file:line` of the innermost frame, or None if the location names no file."""
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}"
    callers = [location.caller] if isinstance(location, ir.CallSiteLoc) else []
    return next(filter(None, map(source_line, [*_parts(location), *callers])), None)


def stored_path(file: str) -> str:
    """Returns the name under which a compiled program knows a source file.

    It starts at the file's outermost package, as in `nets/layers.py`, so it depends neither on
    where the sources lie nor on the working folder. A file outside a package has its name alone.
    """
    path = Path(file.replace("\\", "/"))
    root = path.parent
    while root != root.parent and os.path.isfile(root / "__init__.py"):
        root = root.parent
    return str(path.relative_to(root))


def stored_line(text: str) -> str:
    """Applies `stored_path` to the `file:line` that a text consists of or starts with, if any."""
    return re.sub(r"^.+?(?=:\d+(: |$))", lambda found: stored_path(found[0]), text, count=1)


def module_path(location: ir.Location) -> str:
    """Returns the path of the operation's submodule, such as `layers.0.mlp`, or "" if unknown."""
    if isinstance(location, ir.NameLoc):
        return location.name_str
    return next(filter(None, map(module_path, _parts(location))), "")


def origins(location: ir.Location, path: str = "") -> set[tuple[str, int, str]]:
    """Returns the (file, line, submodule path) of every operation fused into this location."""
    if isinstance(location, ir.FileLineColLoc):
        return {(location.filename, location.start_line, path)}
    path = location.name_str if isinstance(location, ir.NameLoc) else path
    if parts := _parts(location):
        return {x for each in parts for x in origins(each, path)}
    return {("", 0, path)} if path else set()


def of_operator(line: ir.Location, name: str) -> ir.Location:
    return ir.Location.callsite(line, [ir.Location.name(_OPERATOR + name)])


def operator_name(location: ir.Location) -> str | None:
    """Returns the name of the model's operator that an operation comes from, such as `gcd`."""
    name = module_path(location.caller) if isinstance(location, ir.CallSiteLoc) else ""
    if name.startswith(_OPERATOR):
        return name.removeprefix(_OPERATOR)
    return next(filter(None, map(operator_name, _parts(location))), None)


def kept_exact() -> ir.Location:
    """Returns the current location with a mark that exempts it from `precision` and `weights`."""
    return ir.Location.callsite(ir.Location.current, [ir.Location.name(_EXACT)])


def is_kept_exact(location: ir.Location) -> bool:
    match location:
        case ir.CallSiteLoc():
            return module_path(location.caller) == _EXACT
        case ir.FusedLoc():
            return any(map(is_kept_exact, location.locations))
    return False


def located(message: str, location: ir.Location | None = None) -> str:
    """Prefixes the message with the user's `file:line` from `location` or the current one."""
    line = source_line(location or ir.Location.current)
    return f"{line}: {message}" if line else message
