"""What the user asks of one compilation."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tilewright.core.submodules import covers
from tilewright.core.unit import Unit
from tilewright.mlir import ir
from tilewright.mlir.locations import is_kept_exact, module_path
from tilewright.schemes import SCHEMES, Scheme, requested, values_of
from tilewright_runtime import UsageError
from tilewright_runtime.format.costs import Scope

if TYPE_CHECKING:
    from tilewright.schedule.tuning_choices import Choices
    from tilewright.weights.statistics import Probe, Statistics

EXACT = "exact"
KERNEL_SCOPES = ("workgroup", "stack")

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


class Calibration(Protocol):
    """Runs examples through a unit. That takes the whole pipeline, so the code lies above it."""

    def observe(self, unit: Unit, probes: "Mapping[Probe, int]") -> "dict[int, Statistics]": ...


@dataclass(frozen=True)
class Options:
    target: str | None = None
    """A name from the target table or `host`. None is the IR's own target, or else `host`."""
    print_after_all: bool = False
    print_after: tuple[str, ...] = ()
    """Passes, ours or IREE's, after which the IR goes to standard error."""
    dump_dir: Path | None = None
    timeout: float | None = None
    """Seconds that one run of IREE may take. None scales with the size of the model."""
    precision: str = EXACT
    weights: str | None = None
    """How weights are quantized. None keeps their values."""
    place: tuple[tuple[str, str], ...] = ()
    """Patterns of submodules' paths, each with its target. The last that matches decides."""
    memory_limits: tuple[tuple[str, int], ...] = ()
    """Scopes, each with the most bytes that it may take on a device."""
    tuning: "Choices | None" = None
    calibration: Calibration | None = None
    exclude: tuple[str, ...] = ()
    """Patterns of the submodules that `precision` and `weights` leave as they are."""

    def __post_init__(self) -> None:
        for name, default in (("precision", EXACT), ("weights", None)):
            if (value := getattr(self, name)) not in (allowed := [default, *values_of(name)]):
                choices = _either(list(map(repr, allowed)))
                raise UsageError(f"{name}={value!r} is not supported; choose {choices}")
        if self.calibration and not any(each.calibrates for each in self.schemes):
            choices = _either([f"{x.option}={x.value!r}" for x in SCHEMES if x.calibrates])
            raise UsageError(
                "calibration chooses the integers of a quantized model; "
                f"add {choices}, or leave it out"
            )
        if self.exclude and not self.schemes:
            raise UsageError("exclude exempts submodules from precision and weights; set one")

    @property
    def schemes(self) -> list[Scheme]:
        return requested(self.precision, self.weights)

    def excludes(self, op: ir.Operation) -> bool:
        path = module_path(op.location)
        return is_kept_exact(op.location) or any(covers(each, path) for each in self.exclude)


def _either(choices: list[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def parse_patterns(patterns: Iterable[str] | str | None) -> tuple[str, ...]:
    given = [patterns] if isinstance(patterns, str) else patterns or []
    found = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, str) for each in found):
        raise UsageError(f"exclude takes paths of submodules, as in ['head'], got {patterns!r:.80}")
    return tuple(each.strip() for each in found)


def parse_places(
    rules: Mapping[str, str] | Iterable[str] | str | None,
) -> tuple[tuple[str, str], ...]:
    """Parses a mapping of patterns to targets, or texts such as `layers.*=vulkan`."""
    if isinstance(rules, Mapping):
        rules = [f"{pattern}={target}" for pattern, target in rules.items()]
    if rules is not None and not isinstance(rules, Iterable):
        raise UsageError(f"place must map patterns to targets, got {rules!r}")
    places = []
    for rule in [rules] if isinstance(rules, str) else rules or []:
        pattern, _, target = (part.strip() for part in str(rule).rpartition("="))
        if not pattern or not target:
            raise UsageError(f"expected PATTERN=TARGET, as in 'layers.*=vulkan', got {rule!r}")
        places.append((pattern, target))
    return tuple(places)


def parse_limits(
    limits: Mapping[str, int | str] | Iterable[str] | int | str | None,
) -> tuple[tuple[str, int], ...]:
    """Parses a number of bytes, a mapping of scopes to sizes, or texts such as `weights=64MiB`."""
    if isinstance(limits, Mapping):
        limits = [f"{scope}={size}" for scope, size in limits.items()]
    if limits is not None and (isinstance(limits, str) or not isinstance(limits, Iterable)):
        limits = [str(limits)]
    parsed, scopes = [], (*Scope, *KERNEL_SCOPES)
    for limit in limits or []:
        scope, _, size = (part.strip() for part in str(limit).rpartition("="))
        if (scope or Scope.TOTAL) not in scopes:
            raise UsageError(f"'{scope}' is no scope of memory; choose from {', '.join(scopes)}")
        if not (found := _SIZE.fullmatch(size)):
            raise UsageError(f"expected a size such as 64MiB, 2GB or 4096, got '{size}'")
        number, prefix, is_binary = found.groups()
        power = " kmgt".index((prefix or " ").lower())
        parsed.append(
            (scope or Scope.TOTAL, int(float(number) * (1024 if is_binary else 1000) ** power))
        )
    return tuple(parsed)
