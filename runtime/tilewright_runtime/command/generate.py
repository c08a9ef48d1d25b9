import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

import tilewright_runtime
from tilewright_runtime import Generation
from tilewright_runtime.command.flags import add_program, add_threads, existing_program, positive
from tilewright_runtime.language.settings import MAX_TOKENS, TEMPERATURE

# The keywords of `generate` that are numbers, each with its type, its letter and its meaning.
_SETTINGS: dict[str, tuple[Any, str, str]] = {
    "max_tokens": (positive, "N", f"the most tokens to generate ({MAX_TOKENS})"),
    "min_tokens": (int, "N", "do not end before so many (0)"),
    "temperature": (float, "T", f"0 always takes the likeliest token ({TEMPERATURE})"),
    "top_k": (int, "K", "sample among the K likeliest tokens (0, which is all)"),
    "top_p": (float, "P", "sample among the likeliest tokens whose probabilities add up to P (1)"),
    "min_p": (float, "P", "leave out tokens less likely than P times the likeliest (0)"),
    "repetition_penalty": (float, "R", "above 1, makes tokens that have occurred less likely (1)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the user's message, or a text to continue")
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
    add("--seed", type=int, metavar="S", help="makes the samples repeatable")
    add_threads(parser)
    group = parser.add_argument_group("settings", "by default the checkpoint's, or else as in ()")
    for name, (kind, letter, meaning) in _SETTINGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=letter, help=meaning)
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )


def run(args: argparse.Namespace) -> None:
    generation = tilewright_runtime.generate(
        tilewright_runtime.load(existing_program(args), args.threads, target=args.target),
        args.prompt,
        template_variables=dict(args.template_variable),
        **{name: getattr(args, name) for name in (*_SETTINGS, "stop", "seed", "system", "raw")},
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale cannot spell
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    if generation.stop_reason == "context":
        print("stopped: the context is full; compile with a larger --context", file=sys.stderr)
    print(_speeds(generation), file=sys.stderr)


def _variable(text: str) -> tuple[str, Any]:
    """The value is JSON, `@` and a file of JSON, or else a text."""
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
    count = len(generation.prompt_tokens)
    prompt = f"prompt: {count} tokens, {count / generation.prompt_seconds:.1f} tokens/s"
    decoding = f"decoding: {len(generation.tokens)} tokens"
    if generation.steps:
        decoding += f", {generation.steps / generation.decoding_seconds:.1f} tokens/s"
    return f"{prompt}; {decoding}"
