import argparse
from dataclasses import replace
from pathlib import Path

from tilewright import pipeline, progress
from tilewright.core.options import parse_limits
from tilewright.core.unit import Unit
from tilewright_runtime import UsageError
from tilewright_runtime.command.flags import add_entry, add_inputs, check_output, positive
from tilewright_runtime.command.specs import parse_spec
from tilewright_runtime.format.artifact import Artifact
from tilewright_tools.flags import add_caching, add_pass_flags, caching, pass_options
from tilewright_tools.sources import check_caching, import_source, source_path

_LAST = pipeline.STAGE_NAMES[-1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    stages = ", ".join(pipeline.STAGE_NAMES)
    parser.add_argument(
        "source", help="file.py:name, pkg.module:name, model.pt2, file.mlir or hf:NAME_OR_FOLDER"
    )
    add_inputs(
        parser, "an argument's type, as ?x?x3200xf32 or f32[batch,rows,3200]; one for each", "SPEC"
    )
    add_caching(parser)
    add_entry(parser, "of several entry points, the only one to compile")
    parser.add_argument("-o", "--output", type=Path, help="the .vmfb, or the IR of --compile-to")
    add_pass_flags(parser)
    parser.add_argument(
        "--memory-limit",
        action="append",
        default=[],
        metavar="[SCOPE=]SIZE",
        help="fail if a device would hold more, as in 64MiB or transient=8MiB; may be repeated",
    )
    parser.add_argument(
        "--dump-dir",
        type=Path,
        metavar="DIR",
        help="write each stage's IR, the LLVM IR, the assembly and the ELF file here",
    )
    parser.add_argument(
        "--compile-to",
        choices=pipeline.STAGE_NAMES,
        default=_LAST,
        metavar="STAGE",
        help=f"stop after this stage and write its IR: {stages}",
    )
    parser.add_argument(
        "--compile-from",
        choices=pipeline.STAGE_NAMES,
        metavar="STAGE",
        help="resume from the IR that --compile-to STAGE wrote",
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="after which a run of IREE counts as hung; default: about 300",
    )


def run(args: argparse.Namespace) -> None:
    specs = [parse_spec(text) for text in args.input]
    check_caching(args)
    output = None if args.output == Path("-") else args.output
    if output is None and args.compile_to == _LAST:
        raise UsageError("name the file to write with -o, as in -o model.vmfb")
    check_output(output, source_path(args.source))
    if args.memory_limit and (args.compile_to != _LAST or args.compile_from == _LAST):
        raise UsageError(f"--memory-limit is checked in the stage {_LAST}, which would not run")
    if args.compile_from == _LAST:  # nothing is left to do
        if output is None or args.compile_to != _LAST:
            raise UsageError(f"a program is past the stage {args.compile_to}")
        Artifact(args.source).save(output)
        return
    limits = parse_limits(args.memory_limit)
    options = replace(
        pass_options(args), dump_dir=args.dump_dir, timeout=args.timeout, memory_limits=limits
    )
    with pipeline.compilation(options):
        with progress.shown(pipeline.STAGE_NAMES, options):
            unit = import_source(args.source, specs, caching(args), args.entry)
            _check_resumption(unit, args.compile_from)
            if output is not None and args.compile_to == _LAST:
                pipeline.build(unit, output, options)
                return
            pipeline.run_stages(unit, options, args.compile_to)
        if output is None:
            print(unit.text(), end="")
        else:
            unit.write(output)


def _check_resumption(unit: Unit, stage: str | None) -> None:
    # IR that was written elsewhere has no stage, and is as good as what the first two make.
    allowed = pipeline.STAGE_NAMES[:2] if unit.stage is None else (unit.stage,)
    if stage is not None and stage not in allowed:
        found = f"it stopped after {unit.stage}" if unit.stage else "no stage has run on it"
        raise UsageError(f"cannot resume the source from {stage}: {found}")
