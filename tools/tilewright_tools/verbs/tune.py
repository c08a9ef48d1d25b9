import argparse
import sys
from pathlib import Path

import numpy as np

from tilewright.core.unit import Unit
from tilewright.tuning.tuner import Request, parse_budget, tune
from tilewright_runtime.command.flags import add_threads, check_output, positive_number
from tilewright_tools.examples import add_source_flags, read_examples
from tilewright_tools.flags import add_code_flags, code_options
from tilewright_tools.sources import import_source, is_python, source_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_flags(
        parser, "file.py:name, pkg.module:name, model.pt2, file.mlir or hf:NAME_OR_FOLDER"
    )
    add_code_flags(parser)
    parser.add_argument(
        "--log",
        type=Path,
        default=Path("tuning.jsonl"),
        metavar="FILE",
        help="to append to; what it has is not measured again; default: tuning.jsonl",
    )
    parser.add_argument(
        "--budget", default="120s", metavar="TIME", help="such as 90s, 5m or 1h; default: 120s"
    )
    add_threads(parser)
    parser.add_argument(
        "--timeout",
        type=positive_number,
        metavar="SECONDS",
        help="after which one candidate counts as hung; default: 20, and ten builds of the model",
    )


def run(args: argparse.Namespace) -> None:
    check_output(args.log, source_path(args.source))
    request = Request(args.log, parse_budget(args.budget), args.threads, args.timeout)
    examples = read_examples(args)

    def load() -> tuple[Unit, list[np.ndarray]]:
        specs = [each.spec for each in examples] if is_python(args.source) else []
        return import_source(args.source, specs, args.context), [each.values for each in examples]

    try:
        print(tune(load, code_options(args), request))
    except KeyboardInterrupt:
        print(f"interrupted; the same command goes on from what {args.log} has", file=sys.stderr)
        raise
