"""Guards: the conditions on the arguments' sizes under which a program is valid, as formulas."""

import itertools
import keyword
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils._sympy.printers import PythonPrinter

from tilewright.frontend import guard_code
from tilewright.frontend.recording.symbols import Symbols, expression_of, static
from tilewright.frontend.recording.traced import Recording
from tilewright.frontend.size_branches import COMPARISONS
from tilewright_runtime import CompileError
from tilewright_runtime.backends.limits import MAX_ELEMENTS
from tilewright_runtime.format import sizes

Bounds = tuple[int, int | None]


def declare_symbols(
    symbols: Symbols,
    program: ExportedProgram,
    examples: Sequence[torch.Tensor],
    names: Mapping[tuple[int, int], str],
) -> dict[str, Bounds]:
    """Declares a symbol for each of export's, with the user's name or d0, d1... Returns ranges."""
    dynamic = {
        (position, axis): size.node
        for position, example in enumerate(examples)
        for axis, size in enumerate(example.shape)
        if static(size) is None
    }
    named = _names_of_dims(next(iter(dynamic.values())).shape_env) if dynamic else {}
    named |= {x.expr: names[axis] for axis, x in reversed(dynamic.items()) if axis in names}
    fresh = (name for name in map("d{}".format, itertools.count()) if name not in named.values())
    ranges: dict[str, Bounds] = {}
    declared: set[Any] = set()
    for node in dynamic.values():
        for symbol in sorted(node.expr.free_symbols - declared, key=str):
            declared.add(symbol)
            name = named.get(symbol) or next(fresh)
            low, high = ranges.get(name, (0, None))
            bounds = program.range_constraints.get(symbol) or node.shape_env.var_to_range[symbol]
            low = max(low, symbols.least_size(int(bounds.lower)))
            if bounds.upper < sys.maxsize - 1:
                high = int(bounds.upper) if high is None else min(high, int(bounds.upper))
            ranges[name] = low, high
            symbols.declare(
                symbol, name, int(node.shape_env.backed_var_to_val[symbol]), (low, high)
            )
    return {name: bounds for name, bounds in ranges.items() if bounds != (0, None)}


def _names_of_dims(environment: Any) -> dict[Any, str]:
    """Maps export's symbols to the names of their `Dim`s. A saved program has lost the names."""
    named, known = dict[Any, str](), environment.source_name_to_debug_name
    for symbol, sources in environment.var_to_sources.items():
        # The root of a derived size, such as `2 * half`, is a source by itself.
        for name in (known.get(each.name, each.name) for each in sources) if known else ():
            if name.isidentifier() and not keyword.iskeyword(name):
                named.setdefault(environment.replace(symbol), name)
    return named


def replay(symbols: Symbols, program: ExportedProgram, arguments: Sequence[Any]) -> None:
    """Imposes export's guards and recorded comparisons on our symbols.

    A saved program has its guards only as Python code over its arguments.
    """
    given = iter(arguments)
    leaves = [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else next(given)
        for spec in program.graph_signature.input_specs
        if spec.kind == InputKind.USER_INPUT
    ]
    if program._guards_code:
        args, kwargs = program.call_spec.in_spec.unflatten(leaves)
        names = program.module_call_graph[0].signature.forward_arg_names or []
        scope: dict[str, Any] = {"flat_args": leaves, "kwargs": kwargs, "args": args}
        scope |= dict(zip(names, args, strict=False)) | kwargs
        for stem, group in itertools.groupby(names, lambda name: re.sub(r"_\d+$", "", name)):
            scope.setdefault(stem, [scope.get(name) for name in group])  # *args
        for code in program._guards_code:
            torch._check(guard_code.evaluate(code, scope))
    for each in program.graph_module.meta.get(COMPARISONS, []):
        if all(map(symbols.can_adopt, each.operands)):
            holds = each.relation(*map(symbols.adopt, each.operands))
            torch._check(holds if each.outcome else torch.sym_not(holds))


def formula(number: Any, symbols: Symbols) -> int | str | None:
    """Returns a size as a number or a formula of argument sizes, or None if it depends on data."""
    if (known := static(number)) is not None:
        return known
    return _spell(expression_of(number), symbols) if symbols.is_known_at_call(number) else None


def conditions(symbols: Symbols) -> tuple[str, ...]:
    """Returns the guards that the runtime checks before a call, as formulas."""
    deferred = [each.expr for group in symbols.deferred_runtime_asserts.values() for each in group]
    every = [*(guard.expr for guard in symbols.guards), *deferred]
    found = _distinct(_spell(e, symbols) for e in every if e.free_symbols <= symbols.names.keys())
    example = {name: int(symbols.backed_var_to_val[each]) for each, name in symbols.names.items()}
    for condition in found:
        if not sizes.evaluate(condition, example):
            raise CompileError(
                f"the model needs {condition}, which a call could not be checked for"
            )
    return found


def element_counts(state: Recording) -> tuple[str, ...]:
    """Returns formulas for the element counts that the runtime must check against its limit."""
    counts = [formula(count, state.symbols) for count in state.element_counts]
    largest = max((count for count in counts if isinstance(count, int)), default=0)
    if largest > MAX_ELEMENTS:
        raise CompileError(f"a tensor has {largest:,} elements, and the limit is {MAX_ELEMENTS:,}")
    return _distinct(count for count in counts if isinstance(count, str))


def _spell(expression: Any, symbols: Symbols) -> str:
    renamed = {str(symbol): name for symbol, name in symbols.names.items()}
    text = PythonPrinter().doprint(expression)
    return re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), text)


def _distinct(formulas: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(formulas))
