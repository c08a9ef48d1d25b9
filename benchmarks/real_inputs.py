"""Prose and photographs as a model's inputs. Calibration shares no source with the rest."""

from itertools import islice
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers as hf
from skimage import data
from torch.nn import functional

import zoo

_CALIBRATION = ("astronaut", "coffee", "rocket", "camera", "immunohistochemistry", "grass", "coins")
_EVALUATION = ("chelsea", "stereo_motorcycle", "clock", "hubble_deep_field", "brick")
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def examples(model: zoo.Model, count: int, for_calibration: bool) -> list[zoo.Inputs]:
    """Returns real inputs with the shapes of the model's example inputs."""
    size = model.inputs.args[0].shape[-1]
    if model.inputs.kwargs:
        tokenizer = hf.AutoTokenizer.from_pretrained(model.module.name_or_path)
        settings = {"max_length": size, "truncation": True, "return_tensors": "pt"}
        encoded = (tokenizer(each, **settings) for each in prose(for_calibration))
        whole = (x for x in encoded if x.input_ids.shape[1] == size)
        pairs = ((x.input_ids, x.attention_mask) for x in islice(whole, count))
        return [zoo.Inputs((ids,), {"attention_mask": mask}) for ids, mask in pairs]
    names, random = _CALIBRATION if for_calibration else _EVALUATION, np.random.default_rng(0)
    return [zoo.Inputs((_crop(names[at % len(names)], size, random),)) for at in range(count)]


def prose(for_calibration: bool) -> list[str]:
    """Returns half of the topics of Python's reference manual: one half calibrates."""
    return [topics[name] for name in sorted(topics)[for_calibration::2]]


def _crop(name: str, size: int, random: np.random.Generator) -> torch.Tensor:
    found = getattr(data, name)()
    pixels = torch.from_numpy(np.atleast_3d(found[0] if isinstance(found, tuple) else found)) / 255
    side = int(min(pixels.shape[:2]) * random.uniform(0.5, 1))
    top, left = (random.integers(length - side + 1) for length in pixels.shape[:2])
    square = pixels[top : top + side, left : left + side].expand(-1, -1, 3)
    image = functional.interpolate(
        square.permute(2, 0, 1)[None], size, mode="bilinear", antialias=True
    )
    mean, deviation = (torch.tensor(each).view(3, 1, 1) for each in (_MEAN, _DEVIATION))
    return ((image - mean) / deviation).contiguous()
