"""llama.cpp as a peer: a Hugging Face Llama as GGUF files, run through its C interface."""

import ctypes
import json
import os
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import transformers as hf
from llama_cpp._logger import set_verbose

from built_files import Files
from limits import CPUS

_QUANTIZED = {
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}

set_verbose(False)
llama_cpp.llama_backend_init()


class Llama:
    """A model with its cache. `llama_cpp.Llama` would add bookkeeping and a copy to each step."""

    def __init__(self, path: Path, context: int, streams: int = 1) -> None:
        loading = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}; delete it to have it made again")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context * streams
        settings.n_seq_max = streams
        settings.n_threads = settings.n_threads_batch = len(CPUS)
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        settings.no_perf = True
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        weakref.finalize(self, _free, self._context, self._model)
        self._memory = llama_cpp.llama_get_memory(self._context)
        words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._logits = ctypes.c_float * words

    def __call__(self, tokens: Sequence[int], start: int) -> np.ndarray:
        """Feeds tokens from position `start`. The last one's logits last until the next call."""
        llama_cpp.llama_memory_seq_rm(self._memory, 0, start, -1)
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        self._decode(llama_cpp.llama_batch_get_one(ids, len(tokens)))
        return self._logits_at(-1)

    def answer(self, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
        """Returns `count` greedy tokens for each. The prompts are one batch, as is each step."""
        llama_cpp.llama_memory_clear(self._memory, False)
        batch = llama_cpp.llama_batch_init(sum(map(len, prompts)), 0, 1)
        sequences, fed = [list(each) for each in prompts], [0] * len(prompts)
        for _ in range(count):
            row, lasts = 0, []
            for number, sequence in enumerate(sequences):
                for at in range(fed[number], len(sequence)):
                    batch.token[row], batch.pos[row], batch.n_seq_id[row] = sequence[at], at, 1
                    batch.seq_id[row][0], batch.logits[row] = number, at == len(sequence) - 1
                    row += 1
                fed[number] = len(sequence)
                lasts.append(row - 1)
            batch.n_tokens = row
            self._decode(batch)
            for sequence, last in zip(sequences, lasts, strict=True):
                sequence.append(int(self._logits_at(last).argmax()))
        llama_cpp.llama_batch_free(batch)
        return [each[-count:] for each in sequences]

    def _decode(self, batch: Any) -> None:
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")

    def _logits_at(self, row: int) -> np.ndarray:
        first = llama_cpp.llama_get_logits_ith(self._context, row).contents
        return np.frombuffer(self._logits.from_address(ctypes.addressof(first)), np.float32)


def _free(context: Any, model: Any) -> None:
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)


def gguf_file(name: str, kind: str, files: Files) -> Path:
    """Returns the model in the format f16, Q8_0 or Q4_0."""
    halves = files.other(f"{name} f16.gguf", partial(_convert, name))
    if kind == "f16":
        return halves
    return files.other(f"{name} {kind}.gguf", partial(_quantize, halves, _QUANTIZED[kind]))


def _quantize(source: Path, file_type: int, target: Path) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = file_type
    paths = map(os.fsencode, (source, target))
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantize {source}")


def _convert(name: str, path: Path) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise RuntimeError(f"expected a Llama without rotary scaling, got {name}")
    writer = gguf.GGUFWriter(path, "llama")
    _add_sizes(writer, config)
    _add_tokenizer(writer, hf.AutoTokenizer.from_pretrained(name), config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied output weight is listed once, and llama.cpp then uses the embeddings for it.
    for key, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if ".q_proj." in key or ".k_proj." in key:
            values = _pair_halves(values, config.head_dim)
        stored = values.astype(np.float16 if values.ndim > 1 else np.float32)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_halves(rows: np.ndarray, head_size: int) -> np.ndarray:
    """Reorders each head: transformers rotates row i with i + half, and llama.cpp with i + 1."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def _add_sizes(writer: Any, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    """Adds a byte-level BPE. It counts in the file's size, though the benchmarks pass token ids."""
    words = {index: word for word, index in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(words, gguf.TokenType.NORMAL)
    for index, added in tokenizer.added_tokens_decoder.items():
        kinds[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([words.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for role in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
