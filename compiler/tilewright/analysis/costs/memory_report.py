"""A program's memory by device and scope, with the buffers that make it up."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tilewright.analysis.costs.formula import of_factors
from tilewright_runtime.errors import UsageError
from tilewright_runtime.format.costs import Amounts, MemoryPlan, Scope, bytes_of
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.sizes import names_in

# A longer formula helps nobody, and `inspect --json` has it whole.
_SHOWN_CHARACTERS = 100
_ASSUMED_SIZE = 64
SHOWN_BUFFERS = 8


@dataclass(frozen=True)
class Amount:
    """A buffer, or the sum of some."""

    device: str
    scope: str
    formula: str
    bytes: int | None
    """The formula's value, or None if it needs a size that is not known."""
    name: str = ""

    @property
    def size(self) -> str:
        formula = self.formula
        if len(formula) > _SHOWN_CHARACTERS:
            formula = f"{formula[:_SHOWN_CHARACTERS]}..."
        if self.bytes is None:
            return formula
        return f"{self.bytes:,}" + ("" if formula.isdecimal() else f" = {formula}")


def plan_of(manifest: Manifest) -> MemoryPlan:
    """Returns the memory plan, for a tool that is useless if the plan's amounts are unknown."""
    if manifest.costs_notice:
        raise UsageError(manifest.costs_notice)
    return manifest.memory


def scopes(manifest: Manifest, amounts: Amounts) -> list[Amount]:
    return [
        Amount(device, scope, formula, amounts(formula))
        for device, own in manifest.memory.scopes.items()
        for scope, formula in own.items()
    ]


def largest_buffers(manifest: Manifest, amounts: Amounts) -> list[Amount]:
    """Lists all the buffers, largest first. For the ranking, an unknown size counts as 64."""
    assumed = Amounts(dict.fromkeys(dimension_names(manifest), _ASSUMED_SIZE) | amounts.known)
    found = [
        Amount(x, scope, size, amounts(size), name) for x, scope, size, name in _buffers(manifest)
    ]
    return sorted(found, key=lambda each: -(assumed(each.formula) or 0))


def summary(manifest: Manifest, amounts: Amounts) -> dict[str, list[dict[str, Any]]]:
    """Returns the scopes and the largest buffers, for JSON."""
    largest = largest_buffers(manifest, amounts)[:SHOWN_BUFFERS]
    return {"scopes": [*map(asdict, scopes(manifest, amounts))], "largest": [*map(asdict, largest)]}


def dimension_names(manifest: Manifest) -> set[str]:
    factors = [x for spec in manifest.signature.inputs for x in bytes_of(spec)]
    return {name for each in factors if isinstance(each, str) for name in names_in(each)}


def _buffers(manifest: Manifest) -> Iterator[tuple[str, Scope, str, str]]:
    signature = manifest.signature
    for weight in manifest.weights:
        yield weight.device, Scope.WEIGHTS, str(weight.bytes), weight.name
    for at, spec in enumerate([*signature.inputs, *signature.state]):
        scope = Scope.ARGUMENTS if at < len(signature.inputs) else Scope.STATE
        yield manifest.device_of_operand(at), scope, str(of_factors(bytes_of(spec))), spec.name
    state = len(signature.results) - len(signature.state)
    for at, spec in enumerate(signature.results):
        if at - state not in manifest.state_in_place:
            size = str(of_factors(bytes_of(spec)))
            yield manifest.device_of_result(at), Scope.RESULTS, size, spec.name
    for each in manifest.memory.intermediates:
        writer = manifest.dispatches[each.writer]
        origin = ", ".join(filter(None, [writer.module, writer.source]))
        name = f"a result of {writer.name}" + (f" ({origin})" if origin else "")
        yield writer.device, Scope.TRANSIENT, each.bytes, name
