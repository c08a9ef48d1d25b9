"""`tilewright generate`: answers one prompt, a file of prompts, or the turns of a chat."""

import argparse
import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import tilewright_runtime
from tilewright_runtime import Generation, Program, TruncationWarning, UsageError
from tilewright_runtime.command.flags import add_program, add_threads, load_program, positive
from tilewright_runtime.command.outputs import checked_output
from tilewright_runtime.command.prompts import ANSWERS, answer_file
from tilewright_runtime.tasks.text.settings import MAX_TOKENS, TEMPERATURE

# The keywords of `generate` that are numbers, each with its type, its letter and its meaning.
_SETTINGS: dict[str, tuple[Any, str, str]] = {
    "max_tokens": (positive, "N", f"the most tokens to generate ({MAX_TOKENS})"),
    "min_tokens": (int, "N", "do not end before so many (0)"),
    "temperature": (float, "T", f"0 always takes the likeliest token ({TEMPERATURE})"),
    "top_k": (int, "K", "sample among the K likeliest tokens (0, which is all)"),
    "top_p": (float, "P", "sample among the likeliest tokens whose probabilities add up to P (1)"),
    "min_p": (float, "P", "leave out tokens less likely than P times the likeliest (0)"),
    "repetition_penalty": (float, "R", "above 1, makes tokens that have occurred less likely (1)"),
    "beams": (positive, "N", "search with N beams and do not sample (1)"),
    "length_penalty": (float, "P", "a beam's score is divided by its length to this power (1)"),
}
_OTHERS = ("stop", "seed", "system", "raw", "source_language", "target_language")
_FORGET = "/clear"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--prompt", metavar="TEXT", help="the user's message, or a text to continue")
    source(
        "--prompts",
        type=Path,
        metavar="FILE",
        help='JSON Lines: on each a text, or as in {"prompt": "Hello", "top_k": 9}; - is the input',
    )
    source("--chat", action="store_true", help="answer each line of the input, as one conversation")
    add("-o", "--output", help="a .jsonl file for the results of --prompts; default: the output")
    add("--system", metavar="TEXT", help="a system message to put first")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add(
        "--template-variable",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME=VALUE",
        help="for the chat template, as in enable_thinking=false or tools=@tools.json",
    )
    add("--source-language", metavar="CODE", help="the prompt's, for a translator such as NLLB")
    add("--target-language", metavar="CODE", help="the language that such a model is to write")
    add("--seed", type=int, metavar="S", help="makes the samples repeatable")
    add_threads(parser)
    group = parser.add_argument_group("settings", "by default the checkpoint's, or else as in ()")
    for name, (kind, letter, meaning) in _SETTINGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=letter, help=meaning)
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )


def run(args: argparse.Namespace) -> None:
    if args.output and not args.prompts:
        raise UsageError("--output takes the results of --prompts; leave it out, or redirect")
    output = args.output and checked_output(args.output, ANSWERS, (args.program, args.prompts))
    program = load_program(args)
    options = {name: getattr(args, name) for name in (*_SETTINGS, *_OTHERS)}
    options["template_variables"] = dict(args.template_variable)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale cannot spell
    if args.prompts:
        answer_file(program, args.prompts, output, options)
    elif args.chat:
        _chat(program, options)
    else:
        _answer(tilewright_runtime.generate(program, args.prompt, **options), [])


def _answer(generation: Generation, pieces: list[str]) -> None:
    """Prints the answer, and appends its pieces to `pieces`, where they survive an interrupt."""
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        for piece in generation:
            pieces.append(piece)
            print(piece, end="", flush=True)
    print(flush=True)
    if generation.is_cut_by_default:
        limit = f"the default limit of {len(generation.tokens)} tokens"
        print(
            f"stopped: the answer was cut at {limit}; give a larger --max-tokens", file=sys.stderr
        )
    if generation.stop_reason == "context":
        print("stopped: the context is full; compile with a larger --context", file=sys.stderr)
    print(_speeds(generation), file=sys.stderr)


def _chat(program: Program, options: dict[str, Any]) -> None:
    """Answers each line of the input as the next message of one conversation.

    At a terminal, the chat goes on after Ctrl-C has cut an answer or a message has been refused.
    """
    greeting = [{"role": "user", "content": "Hello"}]
    tilewright_runtime.generate(program, greeting, **options)  # only checks the options
    messages, is_live = list[dict[str, str]](), sys.stdin.isatty()
    if is_live:
        print(f"{_FORGET} starts a new conversation, and Ctrl-D ends it.", file=sys.stderr)
    for line in _typed_lines(is_live):
        if line.lower() == _FORGET:
            messages.clear()
            continue
        asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
        try:
            _answer(tilewright_runtime.generate(program, asked, **options), pieces)
        except (UsageError, KeyboardInterrupt) as error:
            if not is_live:
                raise
            print(f"{error}, or type {_FORGET}" if str(error) else "", file=sys.stderr)
        if pieces:
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _typed_lines(is_live: bool) -> Iterator[str]:
    if is_live:
        with suppress(ImportError):
            import readline  # noqa: F401  `input` then has editing and a history
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    with suppress(EOFError):
        while True:
            if line := input("> " if is_live else "").strip():
                yield line


def _variable(text: str) -> tuple[str, Any]:
    """Parses NAME=VALUE, whose value is JSON, `@` and a file of JSON, or else a text."""
    name, has_value, value = (each.strip() for each in text.partition("="))
    if not (has_value and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got '{text}'")
    if value.lower() in ("true", "false", "null"):
        value = value.lower()
    try:
        return name, json.loads(Path(value[1:]).read_bytes() if value[:1] == "@" else value)
    except (OSError, ValueError) as error:
        if value.startswith(("@", "[", "{")):
            raise argparse.ArgumentTypeError(f"cannot read {name} as JSON: {error}") from error
        return name, value


def _speeds(generation: Generation) -> str:
    count, reused = len(generation.prompt_tokens), generation.reused_tokens
    prompt = f"prompt: {count} tokens" + (f", {reused} of them cached" if reused else "")
    prompt += f", {(count - reused) / generation.prompt_seconds:.1f} tokens/s"
    decoding = f"decoding: {len(generation.tokens)} tokens"
    if generation.steps:
        count = generation.steps + generation.guessed_tokens
        decoding += f", {count / generation.decoding_seconds:.1f} tokens/s"
    return f"{prompt}; {decoding}"
