"""What a checkpoint's sentence-transformers files put after the model: pooling, layers, a norm."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tilewright.frontend.hugging_face import known_keys
from tilewright.frontend.hugging_face.checkpoints import MODULES, find_file, read_json
from tilewright.frontend.hugging_face.known_keys import require_known
from tilewright.frontend.hugging_face.sentence_settings import refusing

# In the order in which their results are joined. Older files have a flag for each.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Head(nn.Module):
    def __init__(self, name: str, dimensions: int | None) -> None:
        """Takes in `dimensions` how many of a vector's first elements to keep, or None for all."""
        super().__init__()
        listed, self._dimensions = read_json(name, MODULES), dimensions
        with refusing(name):
            for each in listed:
                require_known(each, known_keys.SENTENCE_MODULE, MODULES)
            kinds = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
            if [kind for kind, _ in kinds[:2]] != ["Transformer", "Pooling"] or kinds[0][1]:
                raise ValueError(
                    "they do not start with the model in the top folder, and a pooling"
                )
            pooling, *configs = (_config(name, *each) for each in kinds[1:])
            self._modes = _pooling_modes(pooling)
            self.pools_prompt = bool(pooling.get("include_prompt", True))
            self.layers = nn.Sequential(
                *(_layer(name, *kind, x) for kind, x in zip(kinds[2:], configs, strict=True))
            )

    def forward(self, hidden: Tensor, positions: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
        """Pools the rows of each text's tokens, from its first to its end, and projects them."""
        rows = torch.arange(hidden.shape[0])
        members, counts = (
            (firsts[:, None] <= rows) & (rows < ends[:, None]),
            (ends - firsts)[:, None],
        )

        def total(weights: Tensor) -> Tensor:
            """Sums the weighted rows as a reduction, which no `precision` rounds."""
            return (weights[:, :, None] * hidden).sum(1)

        pools: dict[str, Callable[[], Tensor]] = {
            "cls": lambda: hidden[firsts],
            "max": lambda: hidden.where(members[:, :, None], -torch.inf).amax(1),
            "mean": lambda: total(members) / counts,
            "mean_sqrt_len_tokens": lambda: total(members) / counts.sqrt(),
            "weightedmean": lambda: total(x := members * (positions + 1)) / x.sum(1, keepdim=True),
            "lasttoken": lambda: hidden[ends - 1],
        }
        vectors = self.layers(torch.cat([pools[mode]() for mode in self._modes], 1))
        return vectors[:, : self._dimensions]


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def _config(name: str, kind: str, folder: str) -> Mapping[str, Any]:
    if kind not in known_keys.SENTENCE_MODULES:
        raise ValueError(f"a module of the type {kind} is not supported")
    config = read_json(name, file := f"{folder}/config.json") or {}
    require_known(config, known_keys.SENTENCE_MODULES[kind], file)
    return config


def _pooling_modes(config: Mapping[str, Any]) -> Sequence[str]:
    flagged = [mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - _FLAGS.keys():
        raise ValueError(f"the pooling {min(unknown)} is unknown")
    return modes


def _layer(name: str, kind: str, folder: str, config: Mapping[str, Any]) -> nn.Module:
    names = {config.get(f"module_{side}_name") for side in ("input", "output")}
    if names - {None, "sentence_embedding"} or config.get("use_residual"):
        raise ValueError(f"the settings of {folder} are not supported")
    if kind == "Normalize":
        return _Normalize()
    if kind == "Dropout":
        return nn.Identity()
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation function {activation} is not supported")
    if file := find_file(name, f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(file)
    elif file := find_file(name, f"{folder}/pytorch_model.bin"):
        weights = torch.load(file, "cpu", weights_only=True)
    else:
        raise ValueError(f"{folder} has no weights")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({key.removeprefix("linear."): x for key, x in weights.items()})
    return nn.Sequential(linear.requires_grad_(False), getattr(nn, activation)())
