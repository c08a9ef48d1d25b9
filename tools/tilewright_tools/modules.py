"""Runs the Python file or module that holds a model."""

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from tilewright_runtime import UsageError

_PREFIX = "tilewright_source_"


def import_by_name(name: str) -> ModuleType:
    """Imports a module with the current folder on the path, as `python -m` does."""
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"no such file or module: {name}") from error
        raise


def import_by_path(path: Path) -> ModuleType:
    """Imports a file with its folder on the path, and inside its package if it needs one."""
    sys.path.insert(0, str(path.parent.resolve()))
    sys.path.append(str(_root_of(path.resolve(), 0)))
    if levels := _levels_up(path):
        return _import_in_package(path.resolve(), levels)
    return _load(f"{_PREFIX}{path.stem}", path)


def _levels_up(path: Path) -> int:
    """Returns the most leading dots of any relative import in a file."""
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    return max((each.level for each in nodes if isinstance(each, ast.ImportFrom)), default=0)


def _root_of(path: Path, levels: int) -> Path:
    """Returns the folder above a file's outermost package.

    A folder without `__init__.py` counts as a package too, as far up as `levels` dots reach.
    """
    marked = takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents)
    return path.parents[min(max(levels, len(list(marked))), len(path.parents) - 1)]


def _import_in_package(path: Path, levels: int) -> ModuleType:
    root = _root_of(path, levels)
    top, *inner = path.relative_to(root).with_suffix("").parts
    folder = root / top
    sys.path.insert(0, str(root))
    found = importlib.util.find_spec(top) if top.isidentifier() else None
    if found is None or str(folder) not in (found.submodule_search_locations or ()):
        top = _load(f"{_PREFIX}{top.replace('.', '_')}", folder / "__init__.py", folder).__name__
    return importlib.import_module(".".join([top, *inner]).removesuffix(".__init__"))


def _load(name: str, path: Path, folder: Path | None = None) -> ModuleType:
    """Runs a module under a name that no other has. With a folder, the module is a package."""
    loader = importlib.machinery.SourceFileLoader(name, str(path)) if path.is_file() else None
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = bool(loader)
    spec.submodule_search_locations = [str(folder)] if folder else None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if loader:
        loader.exec_module(module)
    return module
