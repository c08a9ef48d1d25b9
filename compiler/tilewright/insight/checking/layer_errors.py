"""Ranks a model's layers by the error that `weights` or `precision` adds in each.

One program holds every layer on its own, so that each gets eager's exact inputs. Its result then
replaces that one layer's in an eager run, which shows how much of its error reaches the outputs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from tilewright import api
from tilewright.core.submodules import covers
from tilewright.insight.checking.differences import relative_norm
from tilewright.insight.checking.excerpts import Origin, Whole, call_of, is_tensor

_PRODUCTS = (
    *("linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "einsum", "tensordot"),
    *("addmm", "addmv", "baddbmm", "addbmm", "scaled_dot_product_attention", "convolution"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "recurrent", "_native_multi_head_attention"),
)
_LOOKUPS = ("embedding", "index", "index_select")


@dataclass(frozen=True)
class LayerError:
    origin: Origin
    own: float
    """The error in the layer's own result, as a share of that result's root mean square."""
    added: float
    """The error that it adds to the model's results, as a share of their root mean square."""


def rank_layers(
    whole: Whole,
    options: Mapping[str, Any],
    exclude: Sequence[str] = (),
    examples: Iterable[Sequence[Any]] | None = None,
) -> list[LayerError]:
    """Lists the layers, the worst first. `examples` has the tensors of each calibration call."""
    layers = [node for node in whole.steps if _is_changed(node, whole, options)]
    layers = [x for x in layers if not any(covers(each, Origin.of(x).module) for each in exclude)]
    if not layers:
        return []
    excerpt = whole.excerpt(set(layers), layers, are_apart=True)
    exact = whole.values({*excerpt.inputs, *layers, *whole.results})
    arguments = [exact[node] for node in excerpt.inputs]
    seen = (whole.called_with(each).values(set(excerpt.inputs)) for each in examples or ())
    calibration = examples and (tuple(each[x] for x in excerpt.inputs) for each in seen)
    shapes = excerpt.dynamic_shapes if examples else None
    program = api.compile(
        excerpt.module, arguments, None, shapes, calibration=calibration, **options
    )
    results, found = program(*arguments), []
    for layer, result in zip(layers, results, strict=True):
        changed = whole.values(set(whole.results), {layer: result})
        added = relative_norm(*([values[x] for x in whole.results] for values in (changed, exact)))
        found.append(LayerError(Origin.of(layer), relative_norm([result], [exact[layer]]), added))
    return sorted(found, key=lambda each: (-each.added, -each.own))


def _is_changed(node: Node, whole: Whole, options: Mapping[str, Any]) -> bool:
    if not node.meta["val"].is_floating_point():
        return False
    name = Origin.of(node).operator.removeprefix("aten.")
    operands = filter(is_tensor, call_of(node).all_input_nodes)
    weights = [each.meta["val"] for each in operands if each not in whole.varying]
    has_weight = any(each.is_floating_point() and each.dim() > 1 for each in weights)
    is_quantized = options["weights"] and has_weight and name in (*_PRODUCTS, *_LOOKUPS)
    return bool(is_quantized or (options["precision"] != "exact" and name in _PRODUCTS))
