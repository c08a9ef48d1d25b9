"""The user's rules that place submodules on devices."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from tilewright_runtime import UsageError

_SHOWN_PATHS = 8


def with_parents(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`."""
    parts = path.split(".") if path else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def chosen_target(path: str, rules: Sequence[tuple[str, str]]) -> str | None:
    """That of the last rule which matches the module, or a module around it."""
    return next(
        (name for pattern, name in reversed(rules) if _matches(pattern, with_parents(path))), None
    )


def check_rules(rules: Sequence[tuple[str, str]], paths: Collection[str]) -> None:
    """A pattern that matches nothing is a mistake."""
    modules = list(dict.fromkeys(each for path in paths for each in with_parents(path)))
    for pattern, _ in rules:
        if _matches(pattern, modules):
            continue
        if not modules:
            raise UsageError(f"cannot place '{pattern}': the model runs no submodules")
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
