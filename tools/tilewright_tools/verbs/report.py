import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import ismodule
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tilewright import pipeline, progress
from tilewright.core.options import Options
from tilewright.frontend.sources import is_hugging_face
from tilewright.insight.profile import Profile, profile
from tilewright.insight.report.contents import contents
from tilewright.insight.report.lineage import Lineage
from tilewright.insight.report.page import render
from tilewright_runtime import LoadError, Program, UsageError
from tilewright_runtime.command.arrays import read_arrays
from tilewright_runtime.command.flags import add_seconds, add_threads, check_output
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.signature import Signature, choose_entry
from tilewright_runtime.system.files import replacing
from tilewright_runtime.tasks.inputs import default_inputs
from tilewright_tools.examples import add_source_flags, read_examples, specs_for
from tilewright_tools.flags import add_build_flags, build_options, caching
from tilewright_tools.sources import import_source, is_python, source_path

_Values = Callable[[Signature], list[np.ndarray]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_flags(
        parser,
        "file.py:name, pkg.module:name, model.pt2, file.mlir, hf:NAME_OR_FOLDER or model.vmfb",
    )
    add_build_flags(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .html file")
    add_threads(parser)
    add_seconds(parser)


def run(args: argparse.Namespace) -> None:
    check_output(args.output, source_path(args.source))
    lineage, is_program = Lineage(), args.source.lower().endswith(".vmfb")
    artifact, values = _read(args) if is_program else _compile(args, lineage)
    program = Program(artifact, args.threads)
    program = program[choose_entry(args.entry, program.entries)]
    inputs = values(program.signature) or default_inputs(
        program.signature, program.manifest.task, program.attachments
    )
    amounts, timings = program.amounts(inputs), _timings(program, inputs, args)
    page = render(
        contents(artifact, program.manifest, lineage, amounts, timings, _sources(args.source))
    )
    with replacing(args.output) as draft:
        draft.write_text(page, encoding="utf-8")


def _read(args: argparse.Namespace) -> tuple[Artifact, _Values]:
    """Opens a compiled file. Its page will have no IR, which only a compilation can show."""
    if replace(build_options(args), target=None) != Options() or caching(args).given:
        raise UsageError(f"{args.source} is compiled already; leave out the flags for compiling")
    if not Path(args.source).exists():
        raise UsageError(f"no such file: {args.source}")
    artifact = Artifact(args.source, target=args.target)
    return artifact, lambda x: read_arrays(args.input, x.input_names) if args.input else []


def _compile(args: argparse.Namespace, lineage: Lineage) -> tuple[Artifact, _Values]:
    options, examples = build_options(args), read_examples(args)
    specs = specs_for(args.source, examples)
    with (
        pipeline.compilation(options),
        progress.shown(pipeline.STAGE_NAMES, options),
        TemporaryDirectory(prefix="tilewright-") as folder,
    ):
        unit = import_source(args.source, specs, caching(args), args.entry)
        unit.keep_entry(choose_entry(args.entry, list(unit.entries)))
        if unit.stage is not None:
            lineage.record(unit, unit.stage, "resumed")
        pipeline.run_stages(unit, options, watch=partial(lineage.record, unit))
        path = Path(folder, "program.vmfb")
        pipeline.build(unit, path, replace(options, tuning=None, calibration=None))
        return Artifact(path), lambda _: [each.values for each in examples]


def _sources(source: str) -> set[str]:
    """Lists the modules that a trace may have run through, or else the file of IR itself."""
    if is_python(source) or is_hugging_face(source):
        files = (
            vars(each).get("__file__") for each in list(sys.modules.values()) if ismodule(each)
        )
        return {each for each in files if isinstance(each, str) and each.lower().endswith(".py")}
    return {source, str(Path(source).resolve())} if source.lower().endswith(".mlir") else set()


def _timings(program: Program, inputs: list[np.ndarray], args: argparse.Namespace) -> Profile | str:
    """Profiles the program, or returns why it cannot, since the page can still show its code."""
    try:
        return profile(program, inputs, args.seconds, args.threads)
    except (LoadError, UsageError) as error:
        print(f"tilewright report: the page has no times: {error}", file=sys.stderr)
        return str(error)
