"""Decides whether a program that was exported elsewhere may take dynamic sizes of 0 and 1.

Its graph is the same whether or not the model had a branch such as `if rows > 1`. The only evidence
is the range declared for each size, and the source files that its stack traces name.
"""

import ast
import linecache
import re
from collections.abc import Iterator

from torch.export import ExportedProgram

from tilewright.frontend.programs import graph_modules
from tilewright.frontend.recording.symbols import CONVENTIONAL_MINIMUM
from tilewright.frontend.size_branches import may_change_answers

_FRAME = re.compile(r'File "([^"]+)", line (\d+)[^\n]*(?:\n {4}([^\n]*))?')
_SIZES = frozenset(("shape", "size", "numel", "nelement", "len"))

Function = ast.FunctionDef | ast.Lambda


class SavedBranches:
    def __init__(self, program: ExportedProgram) -> None:
        graphs = [x.graph for x in graph_modules(program)]
        traces = {node.meta.get("stack_trace") or "" for graph in graphs for node in graph.nodes}
        lines: dict[str, dict[int, str]] = {}
        for file, line, text in (frame for each in traces for frame in _FRAME.findall(each)):
            if may_change_answers(file) and "-packages/torch/" not in file:
                lines.setdefault(file, {})[int(line)] = text.strip()
        self._has_source, self._has_branch = True, False
        for file, recorded in lines.items():
            if (source := _unchanged_source(file, recorded)) is None:
                self._has_source = False
                code = list(filter(None, map(_parsed, recorded.values())))
            else:
                code = list(_functions_that_ran(source, set(recorded)))
            self._has_branch |= any(map(_tests_for_small_size, code))

    def least_size(self, declared: int) -> int:
        """Returns the least value accepted for a size whose exported range starts at `declared`.

        Ranges from 0 and from 2 are the defaults of a named and of an unnamed `Dim`. One from 1 was
        asked for, so it is followed even where the source is not at hand.
        """
        if self._has_branch or not (self._has_source or declared == 1):
            return max(declared, CONVENTIONAL_MINIMUM)
        return 0 if declared == CONVENTIONAL_MINIMUM else declared


def _unchanged_source(file: str, recorded: dict[int, str]) -> ast.AST | None:
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    if any(not 0 < at <= len(lines) or text not in lines[at - 1] for at, text in recorded.items()):
        return None
    return _parsed("".join(lines))


def _parsed(source: str) -> ast.AST | None:
    """Parses Python source. Returns None if it is invalid, as a part of a statement is."""
    try:
        return ast.parse(source)
    except SyntaxError:
        return None


def _functions_that_ran(source: ast.AST, lines: set[int]) -> Iterator[ast.AST]:
    """Yields the functions that contain the lines, and those of the same file that they name."""
    functions = [x for x in ast.walk(source) if isinstance(x, Function)]
    waiting = [x for x in functions if any(x.lineno <= at <= (x.end_lineno or 0) for at in lines)]
    while waiting:
        yield (function := waiting.pop())
        names = _names_in(function) - {"forward"}
        named = [x for x in functions if getattr(x, "name", None) in names]
        functions = [x for x in functions if x not in named]
        waiting += named


def _tests_for_small_size(code: ast.AST) -> bool:
    """Tells whether the code compares a size, or a parameter that may be one, with 0, 1 or 2."""
    nodes, sizes = list(ast.walk(code)), set(_SIZES)
    sizes |= {x.arg for x in nodes if isinstance(x, ast.arg)} - {"self"}
    values = [x for x in nodes if isinstance(x, ast.Assign | ast.AnnAssign | ast.NamedExpr)]
    derived = set(_SIZES)
    for each in sorted(values, key=lambda x: x.lineno):
        if each.value and _names_in(each.value) & derived:
            stored = (x for x in ast.walk(each) if isinstance(x, ast.Name))
            derived |= {x.id for x in stored if isinstance(x.ctx, ast.Store)}

    def is_size(operand: ast.expr) -> bool:
        if isinstance(operand, ast.Name):
            return operand.id in sizes | derived
        is_rank = _names_in(operand) & {"dim", "ndim"}
        return not is_rank and bool(_names_in(operand) & derived)

    def is_small(operand: ast.expr) -> bool:
        if isinstance(operand, ast.Tuple | ast.List | ast.Set):
            return any(map(is_small, operand.elts))
        is_number = isinstance(operand, ast.Constant) and type(operand.value) in (int, float)
        return is_number and ast.literal_eval(operand) <= CONVENTIONAL_MINIMUM

    conditions = [x.test for x in nodes if isinstance(x, ast.If | ast.IfExp | ast.While)]
    pairs = [[x.left, *x.comparators] for x in nodes if isinstance(x, ast.Compare)]
    return any(isinstance(x, ast.BinOp) and is_size(x) for x in conditions) or any(
        any(map(is_size, each)) and any(map(is_small, each)) for each in pairs
    )


def _names_in(code: ast.AST) -> set[str]:
    named = (x for x in ast.walk(code) if isinstance(x, ast.Name | ast.Attribute))
    return {x.id if isinstance(x, ast.Name) else x.attr for x in named}
