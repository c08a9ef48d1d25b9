import argparse
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten

from tilewright.calibration.examples import text_calls
from tilewright.frontend import export, frames
from tilewright.frontend.sources import (
    HUGGING_FACE,
    is_hugging_face,
    load_hugging_face,
    require_transformers,
)
from tilewright.insight.checking.check import LOSSY_TOLERANCE, Subject, Verdict, check
from tilewright.insight.checking.reproducer import write_reproducer
from tilewright_runtime import Error, UsageError
from tilewright_runtime.command.flags import check_output, positive_number
from tilewright_runtime.examples import EXAMPLE_SIZE
from tilewright_runtime.format.signature import ENTRY, choose_entry
from tilewright_runtime.tasks.table import CAUSAL
from tilewright_runtime.tasks.text.model import Model
from tilewright_runtime.tensors import as_torch
from tilewright_runtime.text import file_and_line, table
from tilewright_tools.examples import Example, add_source_flags, read_examples
from tilewright_tools.flags import add_build_flags, build_options, caching
from tilewright_tools.sources import entry_of, is_python, load_python, source_path

_REPRODUCER = "reproducer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_flags(parser, "file.py:name, pkg.module:name, model.pt2 or hf:NAME_OR_FOLDER")
    add_build_flags(parser)
    parser.add_argument(
        "--tolerance",
        type=positive_number,
        metavar="SHARE",
        help="the largest error, as a share of a result's scale; default: 1e-4 for f32",
    )
    parser.add_argument(
        "--reproducer",
        type=Path,
        metavar="FILE",
        help="the script to write on a mismatch; default: reproducer.py, or a free name like it",
    )


def run(args: argparse.Namespace) -> None:
    options, path = build_options(args), args.reproducer or _free_name()
    if path.suffix != ".py":
        raise UsageError(f"the reproducer is a script, so its name must end in .py, unlike {path}")
    check_output(path, source_path(args.source))
    verdict = check(_subject(args, read_examples(args)), options, args.tolerance)
    print("\n".join(_report(verdict)))
    if verdict.divergence:
        write_reproducer(verdict.divergence, verdict.tolerance, path)
        print(f"reproducer: {path}, with its tensors in {path.with_suffix('.pt')}")
    if not verdict.matches:
        raise Error("the program does not match eager PyTorch")


def _free_name() -> Path:
    path, number = Path(f"{_REPRODUCER}.py"), 1
    while path.exists() or path.with_suffix(".pt").exists():
        path = Path(f"{_REPRODUCER}{(number := number + 1)}.py")
    return path


def _subject(args: argparse.Namespace, examples: list[Example]) -> Subject:
    values = [as_torch(each.values) for each in examples]
    if is_hugging_face(args.source) and (subject := _language_model(args, values)):
        return subject
    return replace(_tensor_model(args, examples, values), calibration=args.calibration)


def _tensor_model(
    args: argparse.Namespace, examples: list[Example], values: list[torch.Tensor]
) -> Subject:
    path = source_path(args.source)
    if is_hugging_face(args.source):
        if not examples:
            raise UsageError(
                "check compares this model's forward pass; give --input for each argument"
            )
        model, _ = load_hugging_face(args.source, caching(args))
    elif is_python(args.source):
        model, _ = load_python(args.source, has_inputs=bool(examples))
    elif not path.is_file():
        raise UsageError(f"no such file: {path}")
    elif path.suffix.lower() == ".pt2":
        model = export.load_exported(path)
    else:
        raise UsageError(f"{path} has no eager form to compare with; name a .py or a .pt2 source")
    if isinstance(model, Mapping):
        entry = entry_of(model, args.entry)
        kwargs = entry.kwargs or {}
        exported = export.export(entry.model, entry.args, kwargs, entry.dynamic_shapes)
        return replace(_exported(exported, values), model=entry.model)
    choose_entry(args.entry, [ENTRY])
    if isinstance(model, torch.export.ExportedProgram):
        return _exported(model, values)
    if not callable(model):
        raise UsageError(f"expected a function or an nn.Module, got {type(model).__name__}")
    free = [
        [at for at, x in enumerate(each.spec.shape) if not isinstance(x, int)] for each in examples
    ]
    # Export would take a size of 0 or 1 for a fixed one.
    traced = [
        each.new_empty([max(size, 2) if at in axes else size for at, size in enumerate(each.shape)])
        for each, axes in zip(values, free, strict=True)
    ]
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free)
    return Subject(model, export.export(model, traced, {}, shapes), values)


def _exported(exported: torch.export.ExportedProgram, values: list[torch.Tensor]) -> Subject:
    """Makes the subject of an exported program, with its own examples unless values are given."""
    if exported.example_inputs is None:
        return Subject(exported.module(), exported, values)
    leaves, nesting = tree_flatten(exported.example_inputs)
    if values and len(values) != (count := sum(map(torch.is_tensor, leaves))):
        raise UsageError(f"give --input once for each tensor: the model takes {count}")
    given = iter(values)
    args, kwargs = nesting.unflatten([next(given, x) if torch.is_tensor(x) else x for x in leaves])
    return Subject(exported.module(), exported, args, kwargs)


def _language_model(args: argparse.Namespace, values: list[torch.Tensor]) -> Subject | None:
    """Makes the subject of a causal language model, or returns None for another checkpoint."""
    require_transformers()
    from tilewright.frontend.hugging_face import checkpoints
    from tilewright.frontend.hugging_face.import_language_model import wrap

    with checkpoints.quiet():
        checkpoint = checkpoints.open_checkpoint(args.source.removeprefix(HUGGING_FACE))
        if checkpoint.task != CAUSAL:
            return None
        entry, _, description = wrap(checkpoint, caching(args))
        exported = export.export(entry.model, entry.args, {}, entry.dynamic_shapes)
        frames.unwrap_paths(exported, "model")
        model = Model(description, checkpoint.config.get_text_config().vocab_size)
        pieces = [x for _, x in text_calls(args.calibration, model)] if args.calibration else None
    # The module's own forward needs the branches that transformers takes while it is traced.
    return Subject(
        exported.module(),
        exported,
        values or list(map(as_torch, model.example_arguments(EXAMPLE_SIZE))),
        calibration=pieces,
    )


def _report(verdict: Verdict) -> Iterator[str]:
    for name, difference in verdict.differences.items():
        is_close = difference.error <= verdict.tolerance
        yield f"{name}: " + (
            f"off by {difference.error:.1e} of its scale" if is_close else f"differs: {difference}"
        )
    if verdict.layers:
        yield "\nthe error that each layer adds, as a share of the root mean square:"
        rows = [
            [f"{x.added:.1e}", f"{x.own:.1e}", at.module, at.operator, file_and_line(at.source)]
            for x, at in ((each, each.origin) for each in verdict.layers)
        ]
        yield from table([">in the results", ">in its own", "module", "operator", "source"], rows)
        yield ""
    if verdict.matches and verdict.tolerance == LOSSY_TOLERANCE:
        yield "rounding is expected, so any error below the scale passes; --tolerance sets a limit"
    elif verdict.matches:
        yield f"the program matches eager PyTorch within {verdict.tolerance:g}"
    elif verdict.divergence:
        yield f"first to diverge: {verdict.divergence.origin}"
        yield f"  it differs: {verdict.divergence.difference}"
    else:
        yield (
            "no operator of the exported graph diverges in a first call: look for randomness, for "
            "state that export does not see, or for an error that only the whole program shows"
        )
