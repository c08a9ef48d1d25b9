"""Loads a causal language model without rounding it, and never runs the checkpoint's code."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.modeling_utils import load_state_dict

from tilewright.frontend.export import summary
from tilewright_runtime import CompileError, UsageError


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Only a terminal gets the library's progress bars and warnings."""
    if sys.stderr is not None and sys.stderr.isatty():
        yield
        return
    verbosity, has_bars = hf.logging.get_verbosity(), hf.logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        hf.logging.set_verbosity(hf.logging.CRITICAL)
        hf.logging.disable_progress_bar()
        try:
            yield
        finally:
            hf.logging.set_verbosity(verbosity)
            if has_bars:
                hf.logging.enable_progress_bar()


def locate(name: str) -> str:
    """A folder, or else a name on the hub. What can only be a path is not looked up there."""
    if not name:
        raise UsageError("name a model on Hugging Face or a folder, as in hf:openai-community/gpt2")
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"{path} has no config.json; name a folder that save_pretrained wrote")
        return str(path)
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UsageError(f"no such folder: {path}; name one that save_pretrained wrote")
    return name


def load_config(name: str) -> Any:
    """Refuses what it can before any weights are fetched."""
    try:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise UsageError(
            f"cannot find the model {name}, as a folder or on Hugging Face: {summary(error)}"
        ) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CompileError(
                f"{name} needs code of its own, which Tilewright never runs; "
                "load the model yourself, and pass a wrapper module to tw.compile"
            ) from error
        raise CompileError(f"cannot read the configuration of {name}: {summary(error)}") from error
    # The causal classes also take BERT's weights and a classifier's, and make up what is missing.
    saved_as = [getattr(hf, each) for each in config.architectures or () if hasattr(hf, each)]
    if (
        type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or not all(getattr(each, "can_generate", bool)() for each in saved_as)
    ):
        raise not_causal(name, f"it is a {(config.architectures or [config.model_type])[0]}")
    if getattr(config, "quantization_config", None):
        raise CompileError(
            f"{name} is already quantized; compile the original model with the option weights"
        )
    return config


def not_causal(name: str, reason: str) -> CompileError:
    return CompileError(
        f"{name} is not a causal language model: {reason}. hf: takes models such as Llama, Qwen, "
        "Gemma and GPT-2; pass any other to tw.compile as a module, with example arguments"
    )


def load_model(name: str, config: Any) -> Any:
    """transformers gives all weights one type, so a checkpoint with several is loaded in f32."""
    config.dtype = None  # the weights' own counts, and not what the configuration claims
    generation, model = _generation_config(name), _load_as(name, config, "auto")
    if model.dtype.itemsize < 4 and _stored_types(name) - {model.dtype}:
        del model
        model = _load_as(name, config, torch.float32)
    model.generation_config = generation or model.generation_config
    return model


def _generation_config(name: str) -> Any:
    """transformers passes over a file that it cannot read, such as one with a byte order mark."""
    file = hf.utils.GENERATION_CONFIG_NAME
    if not (path := hf.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)):
        return None
    try:
        return hf.GenerationConfig(**json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise CompileError(f"cannot read the {file} of {name}: {summary(error)}") from error


def _stored_types(name: str) -> set[torch.dtype]:
    """Of the floats in a checkpoint that has been fetched."""
    folder = Path(hf.utils.cached_file(name, hf.CONFIG_NAME)).parent
    files = list(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin")
    tables = (load_state_dict(str(file), map_location="meta", weights_only=True) for file in files)
    # A scalar is no weight: old checkpoints keep their value for masking so.
    return {x.dtype for each in tables for x in each.values() if x.is_floating_point() and x.dim()}


def _load_as(name: str, config: Any, dtype: torch.dtype | str) -> Any:
    has_sdpa = hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa
    try:
        model, report = hf.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            # Left open, the configuration could name a kernel to download.
            attn_implementation="sdpa" if has_sdpa else "eager",
            experts_implementation=None,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise CompileError(f"cannot load the weights of {name}: {summary(error)}") from error
    if missing := report["missing_keys"]:
        raise CompileError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
            f"{min(missing)}; name a complete checkpoint of a causal language model"
        )
    return model.eval().requires_grad_(False)


def computed_buffers(model: Any) -> dict[str, torch.Tensor]:
    """The 16-bit buffers that no checkpoint holds, as a model in f32 would have computed them.

    A scale of the embeddings, say, has lost most of its digits in a model that is loaded in bf16.
    """
    stored = model.state_dict()
    buffers = {
        name: buffer.float()
        for name, buffer in model.named_buffers()
        if name not in stored and buffer.dtype in (torch.float16, torch.bfloat16)
    }
    if buffers:
        with torch.device("meta"):
            twin = type(model)(model.config)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(twin.get_submodule(owner), attribute, buffer)
        twin.initialize_weights()
    return buffers
