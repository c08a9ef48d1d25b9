"""Follows each line of the user's source through the passes.

A view is the IR that comes from one line in one submodule. Its values are numbered anew, so that
it changes only when a pass changes it, and so that equal layers share their text.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.locations import origins

Site = tuple[str, int, str]
"""A source site: a file, a line and a submodule's path."""

_SHOWN_ELEMENTS = 16
_VALUE = re.compile(r"%[\w$.-]+")
_NUMBERED = re.compile(r"%(?!arg\d)(.*?)_?\d*")
# After `cse`, several source lines share these operations, which keep only one line's location.
_SHARED = ("arith.constant", "tensor.empty", "tensor.dim", "util.global.load")


class Lineage:
    def __init__(self) -> None:
        self.passes: list[tuple[str, str]] = []
        """The passes that have run, each as (stage, name)."""
        self.texts: dict[str, int] = {}
        """The number of each distinct text of IR. Views refer to texts by these numbers."""
        self.views = defaultdict[Site, list[tuple[int, list[int]]]](list)
        """Each site's history: the number of each pass that changed its view, and the new texts."""
        self.kernels = defaultdict[Site, dict[str, None]](dict)
        self._last = ""

    def record(self, unit: Unit, stage: str, name: str) -> None:
        self.passes.append((stage, name))
        printed = unit.op.get_asm(large_elements_limit=_SHOWN_ELEMENTS, use_local_scope=True)
        if printed == self._last:
            return
        self._last, found = printed, self._views(unit, printed)
        for site in [*found, *(each for each in self.views if each not in found)]:
            view = [self.texts.setdefault(each, len(self.texts)) for each in found.get(site, [])]
            if not (history := self.views[site]) or history[-1][1] != view:
                history.append((len(self.passes) - 1, view))

    def _views(self, unit: Unit, printed: str) -> dict[Site, list[str]]:
        """Returns each site's view: its statements, then each function or kernel that they call."""
        symbols = {
            ops.symbol_name(op): text
            for op, text in _with_text(unit.op, printed)
            if "sym_name" in op.attributes
        }
        statements = defaultdict[Site, list[str]](list)
        callees = defaultdict[Site, dict[str, None]](dict)
        shared = {}
        ((entry, function),) = unit.entries.items()
        for op, text in _with_text(function, symbols[entry]):
            if op.name in _SHARED:
                shared[text.partition(" ")[0]] = text
                continue
            for site in sorted(origins(op.location)) if op.results else []:
                statements[site].append(text)
                if op.name == "util.call":
                    callees[site][attributes.get(op, "callee")] = None
                elif op.name == "flow.dispatch":
                    name = op.attributes["entry_points"][0].value[0]
                    callees[site][name] = self.kernels[site][name] = None
        return {
            site: [
                _renumbered(_with_definitions(texts, shared)),
                *(symbols[x] for x in callees[site]),
            ]
            for site, texts in statements.items()
        }


def _with_text(parent: ir.Operation, printed: str) -> Iterator[tuple[ir.Operation, str]]:
    """Pairs each operation in the parent's body with its text, which indentation delimits."""
    body = "\n".join(line.removeprefix("  ") for line in printed.rstrip().splitlines()[1:-1])
    texts = re.split(r"\n(?=[^\s}^])", body)
    return zip(ops.operations(ops.body(parent)), texts, strict=False)


def _with_definitions(statements: list[str], shared: dict[str, str]) -> str:
    """Joins the statements, putting each `shared` definition before its first use. `tensor.empty`
    is left out, since its user's types say as much."""
    lines: dict[str, None] = {}
    for text in statements:
        used = [shared[each] for each in _VALUE.findall(text) if each in shared]
        lines |= dict.fromkeys([*(x for x in used if " = tensor.empty(" not in x), text])
    return "\n".join(lines)


def _renumbered(text: str) -> str:
    names: dict[str, str] = {}
    counts = defaultdict[str, int](int)

    def rename(value: re.Match[str]) -> str:
        if value[0] not in names:
            found = _NUMBERED.fullmatch(value[0])
            if found is None or re.fullmatch(r"%c-?\d+(_i\d+)?", value[0]):
                return value[0]
            stem, number = found[1], counts[found[1]]
            names[value[0]] = (
                f"%{number}" if not stem else f"%{stem}_{number}" if number else f"%{stem}"
            )
            counts[stem] += 1
        return names[value[0]]

    return _VALUE.sub(rename, text)
