"""Whole models by short name: unmodified Hugging Face modules, with example arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import nn

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

# Below this, BERT's and MPNet's vocabularies hold special and unused tokens.
_FIRST_WORD = 1000


@dataclass(frozen=True)
class Inputs:
    args: tuple[torch.Tensor, ...] = ()
    kwargs: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (*self.args, *self.kwargs.values())


@dataclass(frozen=True)
class Model:
    name: str
    module: nn.Module
    inputs: Inputs

    @property
    def title(self) -> str:
        return _TITLES.get(self.name, self.name)


def load(name: str) -> Model:
    """Returns the same weights and inputs in every run, so that built files stay right."""
    make_module, make_inputs = MODELS[name]
    torch.manual_seed(0)
    return Model(name, make_module().eval().requires_grad_(False), make_inputs())


def tokens(batch: int = 1, length: int = 128) -> Inputs:
    """Returns random tokens with a mask. The first row is full, and the others ever shorter."""
    ids = torch.randint(_FIRST_WORD, 20 * _FIRST_WORD, (batch, length))
    lengths = torch.linspace(length, length / 4, batch).ceil()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return Inputs((ids * mask,), {"attention_mask": mask})


def images(batch: int = 1, size: int = 224) -> Inputs:
    return Inputs((torch.randn(batch, 3, size, size),))


def spectrogram() -> Inputs:
    """Returns the features of thirty seconds, which is the only length that Whisper takes."""
    return Inputs((torch.randn(1, 80, 3000) / 2,))


def randomize(module: nn.Module, example: Inputs) -> nn.Module:
    """Gives every layer a share in the result, and activations a scale near 1, as training does.

    A fresh model has zero biases and norms that do nothing, and its activations may shrink to
    1e-20, so a wrong kernel could pass a comparison with it.
    """
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.2)
            else:
                parameter.uniform_(0.4, 0.8)
        for norm in norms:
            # With half of its units off, a deep random network amplifies rounding errors.
            norm.bias += 0.5
            norm.momentum = 1.0
            norm.train()
        if norms:
            module(*example.args, **example.kwargs)
    return module.eval()


def _trained(name: str, kind: Any = hf.AutoModel) -> Callable[[], nn.Module]:
    return partial(kind.from_pretrained, name, dtype=torch.float32)


def _random(family: str) -> Callable[[], nn.Module]:
    """Returns a maker of the family's default ImageNet classifier, with random weights."""

    def make() -> nn.Module:
        config = hf.AutoConfig.for_model(family, num_labels=1000)
        module = hf.AutoModelForImageClassification.from_config(config)
        return randomize(module.eval(), images(batch=2))

    return make


_TITLES = {
    "minilm": "all-MiniLM-L6-v2",
    "resnet50": "ResNet-50",
    "distilbert": "DistilBERT",
    "vit": "ViT-B/16",
    "whisper": "the encoder of whisper-tiny",
    "mobilenetv2": "MobileNetV2",
    "convnext": "ConvNeXt-T",
}
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Inputs]]] = {
    "minilm": (_trained("sentence-transformers/all-MiniLM-L6-v2"), tokens),
    "resnet50": (_trained("microsoft/resnet-50", hf.AutoModelForImageClassification), images),
    "distilbert": (_trained("distilbert/distilbert-base-uncased"), tokens),
    "vit": (_trained("google/vit-base-patch16-224", hf.AutoModelForImageClassification), images),
    "whisper": (lambda: _trained("openai/whisper-tiny")().encoder, spectrogram),
    "mobilenetv2": (_random("mobilenet_v2"), images),
    "convnext": (_random("convnext"), images),
}
