import argparse
import sys
from pathlib import Path

import numpy as np

from tilewright.core.unit import Unit
from tilewright.tuning.tuner import Request, parse_budget, tune
from tilewright_runtime.command.flags import add_threads, check_output, positive_number
from tilewright_runtime.format.signature import choose_entry
from tilewright_tools.examples import add_source_flags, read_examples, specs_for
from tilewright_tools.flags import add_code_flags, caching, code_options
from tilewright_tools.sources import import_source, source_path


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
        specs = specs_for(args.source, examples)
        unit = import_source(args.source, specs, caching(args), args.entry)
        unit.keep_entry(choose_entry(args.entry, list(unit.entries)))
        return unit, [each.values for each in examples]

    try:
        print(tune(load, code_options(args), request))
    except KeyboardInterrupt:
        print(f"interrupted; the same command goes on from what {args.log} has", file=sys.stderr)
        raise
