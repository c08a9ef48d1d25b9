import argparse
import io
import sys

import tilewright_runtime
from tilewright_runtime.language.generation import MAX_TOKENS, TEMPERATURE, Generation
from tilewright_tools.flags import add_program, existing_program, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the user's message, or a text to continue")
    add("--system", metavar="TEXT", help="a system message to put first")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-tokens", type=positive, default=MAX_TOKENS, metavar="N", help="default: %(default)s")
    add(
        "--temperature",
        type=float,
        default=TEMPERATURE,
        metavar="T",
        help="0 always takes the likeliest token; default: %(default)s",
    )
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample among the likeliest tokens whose probabilities add up to P; default: all",
    )
    add("--seed", type=int, metavar="S", help="makes the samples repeatable")
    add("--threads", type=positive, metavar="N", help="default: all usable cores")


def run(args: argparse.Namespace) -> None:
    generation = tilewright_runtime.generate(
        tilewright_runtime.load(existing_program(args), args.threads, target=args.target),
        args.prompt,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
        seed=args.seed,
        system=args.system,
        raw=args.raw,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale cannot spell
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    if generation.stop_reason == "context":
        print("stopped: the context is full; compile with a larger --context", file=sys.stderr)
    print(_speeds(generation), file=sys.stderr)


def _speeds(generation: Generation) -> str:
    count = len(generation.prompt_tokens)
    prompt = f"prompt: {count} tokens, {count / generation.prompt_seconds:.1f} tokens/s"
    decoding = f"decoding: {len(generation.tokens)} tokens"
    if generation.steps:
        decoding += f", {generation.steps / generation.decoding_seconds:.1f} tokens/s"
    return f"{prompt}; {decoding}"
