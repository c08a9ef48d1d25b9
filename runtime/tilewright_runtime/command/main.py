"""Parses the command line, runs one verb, and turns what goes wrong into a message and a status."""

import argparse
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from tilewright_runtime import Error, UsageError

VERBS = {
    "run": "call a compiled program",
    "generate": "generate text with a compiled language model",
    "transcribe": "turn recordings into text with a compiled speech recognizer",
    "embed": "turn texts into vectors with a compiled embedding model",
    "bench": "time a program's calls",
}
FAILURE, WRONG_CALL, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


@dataclass(frozen=True)
class Tool:
    distribution: str
    summary: str
    verbs: Mapping[str, str]
    """The summary of each verb. A verb that is not the runtime's is a module of `package`."""
    package: str = __package__


RUNTIME = Tool("tilewright-runtime", "Runs programs that Tilewright compiled.", VERBS)


def command(tool: Tool = RUNTIME) -> int:
    """The process's entry point.

    Importing PyTorch makes a million objects that never die. Looking for cycles among them, as they
    are made and again at exit, would take a quarter of a small compilation's time.
    """
    gc.set_threshold(100_000)
    try:
        return main(None, tool)
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None, tool: Tool = RUNTIME) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv, tool).parse_args(argv)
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


def _parser(argv: Sequence[str], tool: Tool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilewright", description=tool.summary)
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version(tool.distribution)}"
    )
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, summary in tool.verbs.items():
        verb = verbs.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + "."
        )
        if name in argv[:1]:  # importing only this verb keeps the compiler out of `run`
            module = importlib.import_module(
                f".{name}", __package__ if name in VERBS else tool.package
            )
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
