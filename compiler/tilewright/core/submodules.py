"""The patterns by which a user names submodules, to place or to exclude them."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from tilewright_runtime import UsageError

_SHOWN_PATHS = 8


def with_parents(path: str) -> list[str]:
    """Lists `a`, `a.b` and `a.b.c` for the path `a.b.c`."""
    parts = path.split(".") if path else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def covers(pattern: str, path: str) -> bool:
    """Tells whether a pattern matches the module at `path`, or a module around it."""
    return _matches(pattern, with_parents(path))


def check_patterns(patterns: Iterable[str], paths: Collection[str], verb: str) -> None:
    """Refuses a pattern that matches no submodule, and suggests the closest."""
    modules = list(dict.fromkeys(each for path in paths for each in with_parents(path)))
    for pattern in patterns:
        if _matches(pattern, modules):
            continue
        if not modules:
            raise UsageError(f"cannot {verb} '{pattern}': the model runs no submodules")
        close = difflib.get_close_matches(pattern, modules, n=1)
        close += [each for each in modules if each.endswith(f".{pattern}")]
        outer = sorted(modules, key=lambda each: each.count("."))[:_SHOWN_PATHS]
        raise UsageError(
            f"the pattern '{pattern}' matches no submodule that the model runs; "
            + (f"did you mean '{close[-1]}'? " if close else "")
            + f"It has {', '.join(outer)}{', ...' * (len(modules) > len(outer))}"
        )


def _matches(pattern: str, paths: Iterable[str]) -> bool:
    return any(fnmatchcase(each, pattern) for each in paths)
