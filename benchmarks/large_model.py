"""A model of about 1B random parameters in bf16: the memory that compiling needs, and the speed."""

import argparse
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf

import limits
from decoders import EXACT_TOLERANCE, PROMPT, STEPS, Compiled, decode, quality, teacher_forced
from footprint import footprint, megabytes
from harness import Engine, print_header, print_machine, print_row, race

_HEAD_SIZE = 64


def write_checkpoint(folder: Path, family: str, layers: int, width: int, vocabulary: int) -> None:
    """The defaults of the flags give the sizes of Llama 3.2 1B."""
    config = hf.AutoConfig.for_model(
        family,
        head_dim=_HEAD_SIZE,
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // _HEAD_SIZE,
        num_key_value_heads=max(1, width // _HEAD_SIZE // 4),
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def eager_logits(folder: Path, tokens: list[int], count: int) -> np.ndarray:
    """Of the last positions, in f32. A layer's weights are that wide only while it runs."""

    def convert(dtype: torch.dtype, layer: torch.nn.Module, *_: object) -> None:
        layer.to(dtype)

    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.modules():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(partial(convert, torch.float32))
            layer.register_forward_hook(partial(convert, torch.bfloat16))
    with torch.no_grad():
        return model(torch.tensor([tokens]), logits_to_keep=count).logits[0].numpy()


def measure(flags: argparse.Namespace, checkpoint: Path, path: Path) -> None:
    weights = sum(each.stat().st_size for each in checkpoint.glob("*.safetensors"))
    given = {name: getattr(flags, name) for name in ("weights", "streams", "cache")}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    compiling = footprint("compile", f"hf:{checkpoint}", *options, "-o", path)
    print_header(["", "measured"])
    print_row("checkpoint, MB", megabytes(weights))
    print_row("file, MB", megabytes(path.stat().st_size))
    print_row("compile, s", f"{compiling.seconds:.1f}")
    for kind, peak in (("resident", compiling.resident), ("anonymous", compiling.anonymous)):
        print_row(f"its peak {kind} memory, MB", f"{megabytes(peak)} ({peak / weights:.2f}x)")
    ours = Compiled(path, compiling.seconds)
    print_row("load, s", f"{ours.load_seconds:.2f}")
    print_row("first call, s", f"{ours.first_call_seconds:.2f}")

    words = hf.AutoConfig.from_pretrained(checkpoint).vocab_size
    tokens = np.random.default_rng(0).integers(words, size=PROMPT + STEPS).tolist()
    expected = eager_logits(checkpoint, tokens, STEPS + 1)
    found = quality(teacher_forced(ours, tokens, PROMPT), expected)
    print_row("largest logit error", f"{found.largest_error:.2e}")
    print_row("mean KL divergence", f"{found.divergence:.2e}")
    if not (flags.weights or flags.cache) and not found.largest_error <= EXACT_TOLERANCE:
        sys.exit(f"Tilewright is wrong: {found}")

    engines: dict[str, Engine] = {
        "prompt": partial(ours, tokens[:PROMPT], 0),
        "steps": partial(decode, ours, tokens),
        "stream": limits.read_stream(ours.weight_bytes),
    }
    times = race(engines, flags.rounds)
    print_row(f"prompt of {PROMPT}, tokens/s", f"{PROMPT / times['prompt']:.1f}")
    print_row(f"{STEPS} steps, tokens/s", f"{STEPS / times['steps']:.1f}")
    print_row("share of the bandwidth", f"{STEPS * times['stream'] / times['steps']:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--family", default="llama", help="a model type of transformers, such as qwen3")
    add("--streams", type=int)
    add("--cache", choices=["f16", "int8"])
    add("--layers", type=int, default=16)
    add("--width", type=int, default=2048, help=f"a multiple of {4 * _HEAD_SIZE}")
    add("--vocabulary", type=int, default=128256)
    add("--weights", choices=["int8", "int4", "fp8"])
    add("--rounds", type=int, default=2, help="bursts for each engine")
    add("--keep", type=Path, metavar="DIR", help="keeps the checkpoint here, and reuses it")
    flags = parser.parse_args()
    hf.logging.disable_progress_bar()
    print_machine("torch", "iree-base-compiler", "transformers")
    with TemporaryDirectory() as scratch:
        sizes = flags.family, flags.layers, flags.width, flags.vocabulary
        checkpoint = Path(flags.keep or scratch, "llama-{}-{}-{}".format(*sizes))
        if not list(checkpoint.glob("*.safetensors")):
            write_checkpoint(checkpoint, *sizes)
        measure(flags, checkpoint, Path(scratch, "llama.vmfb"))


if __name__ == "__main__":
    main()
