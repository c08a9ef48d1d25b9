"""Parses the command line, runs one verb, and turns what goes wrong into a message and a status."""

import argparse
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

from tilewright_runtime import Error, UsageError

VERBS = {
    "compile": "compile a model to a .vmfb file",
    "run": "call a compiled program",
    "generate": "generate text with a compiled language model",
    "inspect": "list a program's signature, dispatches, layouts and memory",
    "bench": "time a program's calls",
    "profile": "time each dispatch, and compare it with this machine's roofline",
    "check": "compare a compiled model with eager PyTorch, and find where they part",
    "report": "write a page with a model's profile, memory, IR and assembly",
    "tune": "search for schedules that run a model faster on this machine",
    "objdump": "disassemble a program's kernels",
    "opt": "run single passes on MLIR text",
    "targets": "list the CPUs and GPUs to compile for",
}
FAILURE, WRONG_CALL, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


def command() -> int:
    """The process's entry point.

    Importing PyTorch makes a million objects that never die. Looking for cycles among them, as they
    are made and again at exit, would take a quarter of a small compilation's time.
    """
    gc.set_threshold(100_000)
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv).parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, args.verb, warnings.showwarning)
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        print(f"tilewright {args.verb}: error: {_message(error)}", file=sys.stderr)
        return WRONG_CALL if isinstance(error, UsageError) else FAILURE
    return 0


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilewright", description="Compiles PyTorch models to native kernels, and runs them."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('tilewright')}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, summary in VERBS.items():
        verb = verbs.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if name in argv[:1]:  # importing only this verb keeps the compiler out of `run`
            module = importlib.import_module(f"tilewright_tools.verbs.{name}")
            module.add_arguments(verb)
            verb.add_argument("--traceback", action="store_true", help="show where an error arose")
            verb.set_defaults(run=module.run)
    return parser


def _show_warning(
    verb: str, others: Callable[..., None], message: object, category: type, *where: object
) -> None:
    if category.__module__.startswith("tilewright"):
        print(f"tilewright {verb}: notice: {message}", file=sys.stderr)
    else:
        others(message, category, *where)


def _message(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory: {error}"
    return f"internal fault ({type(error).__name__}: {error}); --traceback shows where"
