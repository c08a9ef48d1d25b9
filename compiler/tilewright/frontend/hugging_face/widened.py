"""The base of the modules that wrap a checkpoint's model, whose forward they call unchanged."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tilewright.frontend.hugging_face.checkpoints import computed_buffers


class Widened(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._computed = model, computed_buffers(model)
        self._keywords = set(inspect.signature(model.forward).parameters)

    def in_f32(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model with f32 weights. Outside a trace, each is widened only as it is used."""
        stored = (*self.model.named_parameters(), *self.model.named_buffers())
        narrow = {
            name: x for name, x in stored if x.is_floating_point() and x.dtype != torch.float32
        }
        if any(map(is_fake, narrow.values())):
            wide = {name: tensor.float() for name, tensor in narrow.items()}
            return torch.func.functional_call(self.model, wide | self._computed, args, kwargs)
        with _Widening(narrow.values()) if narrow else nullcontext():
            return torch.func.functional_call(self.model, self._computed, args, kwargs)

    def accepted(self, **offered: Any) -> dict[str, Any]:
        """Returns those of the keywords that the model's forward names."""
        if "cache" in offered and "cache" not in self._keywords:
            offered["past_key_values"] = offered["cache"]
        return {key: value for key, value in offered.items() if key in self._keywords}


class _Widening(TorchFunctionMode):
    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._weights = set(map(id, weights))

    def __torch_function__(
        self, func: Any, _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(
            lambda x: x.float() if id(x) in self._weights else x, (args, kwargs or {})
        )
        return func(*args, **kwargs)
