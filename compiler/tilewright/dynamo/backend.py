"""The entry point that `torch.compile(backend="tilewright")` calls for each graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch._inductor
from torch.fx import GraphModule

from tilewright.dynamo.compiled_graph import CompiledGraph
from tilewright.dynamo.fallback import Eager, WithFallback
from tilewright.dynamo.transforms import refusal_of_transform
from tilewright_runtime import CompileError, Error, UsageError

_OPTIONS = (
    *("freeze", "fallback", "target", "precision", "weights", "tuning", "place", "memory_limit"),
    *("exclude", "threads", "dump_dir", "print_ir_after_all", "print_ir_after", "timeout"),
)


def backend(
    module: GraphModule,
    _examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Returns a callable that compiles and runs one of Dynamo's graphs.

    `options` are `freeze`, `fallback`, and keyword arguments of `tilewright.compile`. The modes
    choose among Inductor's own techniques, so all give the same program.
    """
    options = dict(options or {})
    if problem := _problem(options, mode):
        # Dynamo would wrap an error that is raised here, or swallow it.
        return partial(_refuse, UsageError, problem)
    may_fall_back = options.pop("fallback", True)
    if reason := refusal_of_transform(module):
        if not may_fall_back:
            return partial(_refuse, CompileError, f"the graph cannot be compiled: {reason}")
        return Eager(module, reason)
    return WithFallback(module, options) if may_fall_back else CompiledGraph(module, options)


def _problem(options: Mapping[str, Any], mode: str | None) -> str | None:
    if mode and mode not in (modes := torch._inductor.list_mode_options()):
        return f"unknown mode {mode!r}; PyTorch has {', '.join(modes)}"
    for name, value in options.items():
        if name == "calibration":
            return "a graph's inputs are not the model's, so calibration needs tilewright.compile"
        if name not in _OPTIONS:
            return f"unknown option {name!r}; the tilewright backend has {', '.join(_OPTIONS)}"
        if name == "fallback" and not isinstance(value, bool):
            return f"{name} must be True or False, got {value!r}"
    return None


def _refuse(error: type[Error], problem: str, *_args: Any) -> NoReturn:
    raise error(problem)
