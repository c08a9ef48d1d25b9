"""The time and the peak memory of the command `tilewright compile`, imports included."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf

from built_files import ROOT, Files
from contests import Contest
from decoders import MODEL
from footprint import footprint
from results import OURS

_MMT_INPUTS = ["--input=?x?x3200xf32", "--input=8640x3200xf16"]
_LARGE = "a Llama of 1.2B random parameters in bf16"

_ARGUMENTS = {
    "the feed-forward matmul": [f"{ROOT}/samples/mmt.py:mmt", *_MMT_INPUTS],
    "all-MiniLM-L6-v2, for any texts": ["hf:sentence-transformers/all-MiniLM-L6-v2"],
    "ResNet-50": ["hf:microsoft/resnet-50", "--input=1x3x224x224xf32"],
    "SmolLM2-135M": [f"hf:{MODEL}"],
}
CASES = [*_ARGUMENTS, _LARGE]


def contests(case: str, files: Files) -> Iterator[Contest]:
    """Checks no answer, since the other sections check programs of these kinds."""
    if case == _LARGE:
        arguments = [f"hf:{files.other('llama-1b', _write_large_checkpoint)}"]
    else:
        arguments = _ARGUMENTS[case]
    sizes: dict[str, int] = {}

    def compile() -> None:
        with TemporaryDirectory() as folder:
            peak = footprint("compile", *arguments, "-o", path := Path(folder, "program.vmfb"))
            sizes["file, MB"] = path.stat().st_size
        sizes["peak memory, MB"] = peak.resident
        sizes["without mapped files"] = peak.anonymous

    def details() -> dict[str, str]:
        return {title: f"{size / 1e6:,.1f}" for title, size in sizes.items()}

    yield Contest(case, {OURS: compile}, error=None, details=details)


def _write_large_checkpoint(folder: Path) -> None:
    """Writes a checkpoint with the sizes of Llama 3.2 1B."""
    config = hf.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
