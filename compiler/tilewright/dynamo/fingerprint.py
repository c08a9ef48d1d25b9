"""Identifies the compiler's code for the cache's key. A version would miss edits to a checkout."""

import hashlib
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

import tilewright_runtime

_PACKAGES = (Path(__file__).parents[1], Path(tilewright_runtime.__file__).parent)
_DEPENDENCIES = (
    "iree-base-compiler",
    "iree-base-runtime",
    "ml_dtypes",
    "mpmath",
    "numpy",
    "sympy",
    "torch",
)


def fingerprint() -> str | None:
    """Returns a digest of the compiler, or None if a source file has changed since the import."""
    try:
        return _digest() if _AT_IMPORT and _sources() == _AT_IMPORT else None
    except (OSError, PackageNotFoundError):
        return None


def _sources() -> dict[Path, tuple[int, int]]:
    try:
        found = {path: path.stat() for root in _PACKAGES for path in sorted(root.rglob("*.py"))}
    except OSError:
        return {}
    return {path: (status.st_mtime_ns, status.st_size) for path, status in found.items()}


@cache
def _digest() -> str:
    # An environment variable can put another build of IREE in the place of the installed one.
    tool = Path(find_tool("iree-compile"))
    versions = [sys.version, *map(version, _DEPENDENCIES), tool, tool.stat().st_mtime_ns]
    digest = hashlib.sha256(repr(versions).encode())
    for path in _AT_IMPORT:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


_AT_IMPORT = _sources()
