"""The patterns by which a user names submodules, to place or to exclude them."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from tilewright_runtime import UsageError

_SHOWN_PATHS = 8


def with_parents(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`."""
    parts = path.split(".") if path else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def covers(pattern: str, path: str) -> bool:
    """Whether it matches the module, or a module around it."""
    return _matches(pattern, with_parents(path))


def check_patterns(patterns: Iterable[str], paths: Collection[str], verb: str) -> None:
    """A pattern that matches nothing is a mistake."""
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
