"""Tracing a function or a module with `torch.export`, and reading a saved trace."""

import contextlib
import inspect
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram, _trace
from torch.export.pt2_archive import is_pt2_package
from torch.export.pt2_archive._package import load_pt2
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental import proxy_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from tilewright.core.errors import UnsupportedModelError
from tilewright.core.unit import ENTRY
from tilewright.frontend import changes, eager_paths, shape_rules
from tilewright.frontend.entries import Entry
from tilewright.frontend.frames import FRAME, is_models
from tilewright.frontend.opaque_rnns import opaque_rnns
from tilewright.frontend.programs import refuse_subclasses
from tilewright.frontend.repeats import Subject
from tilewright.frontend.size_branches import COMPARISONS, watch_comparisons
from tilewright_runtime import CompileError, Error, UsageError

_MAX_LINES = 6
_CANNOT_TRACE = "torch.export cannot trace the model"

PARAMETERS = "tilewright_parameters"
"""The key of a graph's `meta` that names the model's positional parameters."""


def export(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    return export_entries({ENTRY: Entry(model, args, kwargs, dynamic_shapes)})[ENTRY]


def export_entries(entries: Mapping[str, Entry]) -> dict[str, ExportedProgram]:
    """Exports entry points together, so that an attribute one rebinds and one reads is state."""
    subjects = {name: _subject(each) for name, each in entries.items()}
    programs = _trace_subjects(subjects)
    for name, program in programs.items():
        program.graph_module.meta[PARAMETERS] = _positional_names(_signature(entries[name].model))
    return programs


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(getattr(model, "forward", model))
    except ValueError:  # a built-in, such as torch.matmul
        return inspect.signature(lambda *args, **kwargs: None)


def _subject(entry: Entry) -> Subject:
    """Checks that the examples fit the model, and wraps it in a module if export needs one."""
    model, args, kwargs = entry.model, tuple(entry.args), dict(entry.kwargs or {})
    try:
        (signature := _signature(model)).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"{model_name(model)} cannot be called with {len(args)} example inputs: {error}"
        ) from error
    module, shapes = model, entry.dynamic_shapes
    rest = next((x.name for x in signature.parameters.values() if x.kind is x.VAR_KEYWORD), None)
    if not isinstance(module, torch.nn.Module):
        module = _as_module(model, signature, len(args), list(kwargs))
    elif rest and isinstance(shapes, dict) and kwargs.keys() - signature.parameters.keys():
        # Export cannot match shapes to the keywords that `**kwargs` collects, so each gets a name.
        module = _as_module(module.__call__, signature, len(args), list(kwargs))
        if rest not in kwargs:
            shapes = {k: x for k, x in shapes.items() if k != rest} | (shapes.get(rest) or {})
    refuse_subclasses(dict([*module.named_parameters(), *module.named_buffers()]))
    return Subject(model, module, args, kwargs, shapes)


def _trace_subjects(subjects: Mapping[str, Subject]) -> dict[str, ExportedProgram]:
    if any(each.dynamic_shapes is not None for each in subjects.values()):
        # Some models need answers that PyTorch only gets by guarding on the example's sizes.
        with contextlib.suppress(CompileError), tracing(_CANNOT_TRACE), _without_shortcuts():
            return changes.trace_with_state(subjects, _trace_once)
    with tracing(_CANNOT_TRACE):
        return changes.trace_with_state(subjects, _trace_once)


def _positional_names(signature: inspect.Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _trace_once(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
) -> ExportedProgram:
    args, kwargs = _without_aliases((args, kwargs))
    with (
        tracing(_CANNOT_TRACE),
        eager_paths.followed(),
        opaque_rnns(),
        watch_comparisons() as comparisons,
    ):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    program.graph_module.meta[COMPARISONS] = comparisons
    return program


def load_exported(path: Path) -> ExportedProgram:
    import torch.ao.quantization.fx._decomposed  # registers PT2E's operators

    try:
        with _quiet(), path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise CompileError(_why_unreadable(path, error)) from error


def _why_unreadable(path: Path, error: Exception) -> str:
    """Finds why a .pt2 fails to load. `torch.export.load` only logs it, then tries old formats."""
    if not is_pt2_package(str(path)):
        return f"{path} is not a program saved by torch.export.save: {summary(error)}"
    try:
        with _quiet(), path.open("rb") as file:
            load_pt2(file)
    except Exception as cause:
        error = cause
    if found := re.search(r"failed to resolve torch\.ops\.(\w+\.\w+)", str(error)):
        return (
            f"{path} uses the operator {found[1]}, which is not registered; export the model "
            "with that operator written in PyTorch's own"
        )
    return f"PyTorch {torch.__version__} cannot read the program in {path}: {summary(error)}"


def model_name(model: object) -> str:
    return getattr(model, "__name__", type(model).__name__)


@contextlib.contextmanager
def tracing(failure: str) -> Iterator[None]:
    """Sets up tracing for inference. Turns a failure into a short error with the user's line."""
    try:
        with torch.no_grad(), _quiet(), _lean_nodes(), shape_rules.corrected():
            yield
    except Error as error:
        if type(error) is CompileError:
            raise UnsupportedModelError(*error.args) from error.__cause__
        raise
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if is_models(x.filename)]
        where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        raise UnsupportedModelError(f"{where}{failure}: {summary(error)}") from error


@contextlib.contextmanager
def _without_shortcuts() -> Iterator[None]:
    """Stops PyTorch from guarding on a size of 1 to save work, by which `x[1:]` excludes 2 rows.

    `backed_size_oblivious` does that, but also drops the assumption that sizes are at least 2. The
    symbols are made with it off, so that libraries' branches on a size of 1 leave no guards.
    """
    make_symbols = symbolic_config.patch(backed_size_oblivious=False)(_trace.make_fake_inputs)
    with (
        symbolic_config.patch(backed_size_oblivious=True),
        mock.patch.object(_trace, "make_fake_inputs", make_symbols),
    ):
        yield


def _without_aliases(examples: Any) -> Any:
    """Replaces examples that share memory, which export would assume to alias in every call."""
    seen: set[StorageWeakRef] = set()

    def own(example: torch.Tensor) -> torch.Tensor:
        if example.layout is not torch.strided or example.is_nested:
            return example
        storage = StorageWeakRef(example.untyped_storage())
        is_shared = storage in seen
        seen.add(storage)
        return torch.empty_like(example) if is_shared else example

    return tree_map_only(torch.Tensor, own, examples)


def _as_module(
    function: Callable[..., Any], signature: inspect.Signature, count: int, keywords: list[str]
) -> torch.nn.Module:
    """Wraps a function in a module with a named parameter per argument, for `dynamic_shapes`."""
    plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = _positional_names(signature)[:count]
    names += [f"arg{position}" for position in range(len(names), count)]

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    parameters = [inspect.Parameter(name, plain) for name in [*names, *keywords]]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = torch.nn.Module()
    module.forward = forward
    # For a bound method, share its module's tables, so weights and submodules keep their paths.
    if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(module)[table] = vars(owner)[table]
    return module


def _recorded_frames() -> traceback.StackSummary:
    """Returns the model's frames on the current stack, from its first `forward` inwards."""
    if replayed := torch.fx.traceback.get_current_meta().get("stack_trace"):
        frames = [(file, int(line), "", "") for file, line in FRAME.findall(replayed)]
        return traceback.StackSummary.from_list(frames)
    inner_first = traceback.walk_stack(sys._getframe())
    stack = [(x.f_code.co_filename, line, x.f_code.co_name, "") for x, line in inner_first][:0:-1]
    entry = max((i for i, frame in enumerate(stack) if frame[0] == __file__), default=0)
    first_forward = next((i for i, frame in enumerate(stack) if frame[2] == "forward"), entry)
    kept = [frame for frame in stack[max(entry, first_forward) :] if is_models(frame[0])]
    return traceback.StackSummary.from_list(kept)


@contextlib.contextmanager
def _lean_nodes() -> Iterator[None]:
    """Stops tracing from recording node data that we never read, which takes a quarter of its time.

    That data is a summary of the whole stack, the result's `tensor_meta`, and Python source.
    """
    unsummarized = SimpleNamespace(extract=lambda: SimpleNamespace(summary=_recorded_frames))
    with (
        mock.patch.object(torch.fx.proxy, "CapturedTraceback", unsummarized),
        # Export keeps only frames named `forward`, which loses every line of a plain function.
        mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, x: x),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None),
        _use_lazy_graph_module(True),
    ):
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences PyTorch's warnings about its internals, and what it prints before it raises."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()) as printed:
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "The tensor attributes self._flat_weights")  # RNNs
            warnings.filterwarnings("ignore", module=r"torch\.")
            yield
        sys.stderr.write(printed.getvalue())
    finally:
        logging.disable(disabled)


def summary(error: Exception) -> str:
    paragraph = str(error).strip().split("\n\n")[0]
    return "\n".join(paragraph.splitlines()[:_MAX_LINES]) or type(error).__name__
