"""Tells what a checkpoint is, loads it without rounding, and never runs its code."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.modeling_utils import load_state_dict

from tilewright.frontend.export import summary
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.tasks.table import CAUSAL, EMBEDDING, SPEECH, TEXT_TO_TEXT, Task

MODULES = "modules.json"
"""The file that lists the modules of a sentence-transformers checkpoint."""
# If this key is true, transformers drops the keys that it does not know, which we want to name.
_STATED = {"_from_model_config": False}

_CLASSES = {
    CAUSAL: hf.MODEL_FOR_CAUSAL_LM_MAPPING,
    TEXT_TO_TEXT: hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    SPEECH: hf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    EMBEDDING: hf.MODEL_FOR_TEXT_ENCODING_MAPPING,
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A folder, or a name on the hub."""
    config: Any
    task: Task | None

    def load(self, dtype: torch.dtype | str = "auto", is_as_saved: bool = False) -> Any:
        """Loads the model. transformers gives all weights one type, so several become f32."""
        self.config.dtype = None  # the weights' own counts, and not what the configuration claims
        generation, is_bare = _generation_config(self.name), self.task == EMBEDDING
        load = partial(_load_as, self.name, self.config, self._class(is_as_saved))
        model = load(dtype, is_bare and not is_as_saved)
        if model.dtype.itemsize < 4 and _stored_types(self.name) - {model.dtype}:
            del model
            model = load(torch.float32, is_bare)
        if generation:
            model.generation_config = generation
        return model

    def without_task(self) -> CompileError:
        kind = self._class(is_as_saved=True)
        return CompileError(
            f"{self.name} is not a causal language model: it is a {kind.__name__}, for which "
            "there is no task such as generate, transcribe or embed. To compile its forward pass, "
            f"give --input for each argument from {kind.main_input_name} on, or args in Python"
        )

    def _class(self, is_as_saved: bool) -> Any:
        key, own = type(self.config), _CLASSES[self.task] if self.task and not is_as_saved else {}
        saved = _saved_as(self.config) if is_as_saved else []
        # A checkpoint that timm has saved names no class, but states the size of its head.
        if not saved and (read_json(self.name, hf.CONFIG_NAME) or {}).get("num_classes"):
            own = own or hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        tables = (each[key] for each in (own, hf.MODEL_MAPPING) if key in each)
        if (found := next(chain(saved, tables), None)) is None:
            raise CompileError(f"transformers has no class for {self.name}, a {key.__name__}")
        return found[0] if isinstance(found, tuple) else found


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides the library's progress bars and warnings, unless they go to a terminal."""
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


def _locate(name: str) -> str:
    """Returns a folder, or else a name on the hub. A mere path is not looked up there."""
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


def open_checkpoint(source: str) -> Checkpoint:
    """Reads the configuration, and refuses what it can before any weights are fetched."""
    name = _locate(source)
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
    if getattr(config, "quantization_config", None):
        raise CompileError(
            f"{name} is already quantized; compile the original model with the option weights"
        )
    return Checkpoint(name, config, _task_of(name, config))


def _task_of(name: str, config: Any) -> Task | None:
    modules = read_json(name, MODULES)
    if isinstance(modules, list) and "Pooling" in str(modules):
        return EMBEDDING
    # The classes that generate also take a classifier's weights, and make up what is missing.
    if not all(getattr(each, "can_generate", bool)() for each in _saved_as(config)):
        return None
    tasks = (TEXT_TO_TEXT, SPEECH) if config.is_encoder_decoder else (CAUSAL,)
    return next((each for each in tasks if type(config) in _CLASSES[each]), None)


def _saved_as(config: Any) -> list[Any]:
    found = (getattr(hf, each, None) for each in config.architectures or ())
    return [x for x in found if isinstance(x, type) and issubclass(x, hf.PreTrainedModel)]


def not_causal(name: str, reason: str) -> CompileError:
    return CompileError(
        f"{name} is not a causal language model: {reason}. Load it, and pass it to tw.compile as a "
        "module, with example arguments"
    )


def find_file(name: str, file: str) -> str | None:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise CompileError(f"{name} names the file {file}, which lies outside it")
    if Path(name).is_dir():
        return str(path) if (path := Path(name, file)).is_file() else None
    return hf.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def read_json(name: str, file: str) -> Any:
    """Reads a checkpoint's file, with any byte order mark. Returns None if it is missing."""
    try:
        return json.loads(Path(path).read_bytes()) if (path := find_file(name, file)) else None
    except ValueError as error:
        raise CompileError(f"cannot read the {file} of {name}: {summary(error)}") from error


def _generation_config(name: str) -> Any:
    stated = read_json(name, file := hf.utils.GENERATION_CONFIG_NAME)
    try:
        return None if stated is None else hf.GenerationConfig(**{**stated, **_STATED})
    except (ValueError, TypeError) as error:
        raise CompileError(f"cannot read the {file} of {name}: {summary(error)}") from error


def _stored_types(name: str) -> set[torch.dtype]:
    """Returns the types of the floats in a checkpoint that has been fetched."""
    folder = Path(hf.utils.cached_file(name, hf.CONFIG_NAME)).parent
    files = list(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin")
    tables = (load_state_dict(str(file), map_location="meta", weights_only=True) for file in files)
    # A scalar is no weight: old checkpoints keep their value for masking so.
    return {x.dtype for each in tables for x in each.values() if x.is_floating_point() and x.dim()}


def _load_as(name: str, config: Any, kind: Any, dtype: torch.dtype | str, is_bare: bool) -> Any:
    try:
        model, report = kind.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            # Left open, the configuration could name a kernel to download.
            attn_implementation="sdpa" if kind._supports_sdpa else "eager",
            experts_implementation=None,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise CompileError(f"cannot load the weights of {name}: {summary(error)}") from error
    # Embeddings do not use an encoder's own pooler, and many checkpoints leave it out.
    missing = {x for x in report["missing_keys"] if not (is_bare and x.startswith("pooler."))}
    if missing:
        raise CompileError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
            f"{min(missing)}; name a complete checkpoint"
        )
    return model.eval().requires_grad_(False)


def computed_buffers(model: Any) -> dict[str, torch.Tensor]:
    """Returns the 16-bit buffers that no checkpoint holds, as a model in f32 would compute them.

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
            skeleton = type(model)(model.config)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(skeleton.get_submodule(owner), attribute, buffer)
        skeleton.initialize_weights()
    return buffers
