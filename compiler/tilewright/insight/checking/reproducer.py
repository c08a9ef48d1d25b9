"""Writes a divergence as a standalone script that does not need the model."""

import re
import textwrap
from pathlib import Path

import torch
from torch.fx import GraphModule

from tilewright.insight.checking.bisection import Divergence
from tilewright_runtime.system.files import replacing

_SCRIPT = """\
{summary}

from math import inf, nan
from pathlib import Path

import torch
from torch import device
from torch.export import Dim

import tilewright as tw

ARGUMENTS, WEIGHTS = torch.load(Path(__file__).with_suffix(".pt"))


{classes}

dynamic_shapes = {dynamic_shapes}
options = {options}
program = tw.compile(Excerpt(), ARGUMENTS, dynamic_shapes=dynamic_shapes, **options)
results = program(*(each.clone() for each in ARGUMENTS))
for result, expected in zip(results, Excerpt()(*ARGUMENTS)):
    scale = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    atol = {tolerance!r} * scale * expected.is_floating_point()
    torch.testing.assert_close(result, expected, rtol=0, atol=atol, equal_nan=True)
print("The compiled excerpt matches eager PyTorch.")
"""
# This matches the `;  x = None` with which fx frees each value after its last use.
_FREEING = re.compile(r";  (\w+ = )+None$", re.MULTILINE)


def write_reproducer(divergence: Divergence, tolerance: float, path: Path) -> None:
    """Writes the script to `path`, and its tensors beside it with the suffix .pt."""
    excerpt = divergence.excerpt
    axes = [", ".join(f"{axis}: Dim.AUTO" for axis in each) for each in excerpt.dynamic_axes]
    summary = f"{divergence.origin}\ndiffers from eager PyTorch: {divergence.difference}"
    script = _SCRIPT.format(
        summary=textwrap.indent(summary, "# "),
        classes=_classes(excerpt.module, "Excerpt"),
        dynamic_shapes=f"[{', '.join(f'{{{x}}}' for x in axes)}]" if any(axes) else None,
        options=dict(divergence.options),
        tolerance=tolerance,
    )
    # Clone each buffer, since a view would be saved with all of its base's memory.
    weights = {
        name: each.clone() for name, each in excerpt.module.named_buffers(remove_duplicate=False)
    }
    with replacing(path.with_suffix(".pt")) as draft:
        torch.save((divergence.arguments, weights), draft)
    with replacing(path) as draft:
        draft.write_text(script, encoding="utf-8")


def _classes(module: GraphModule, name: str) -> str:
    """Returns the source of a class for the module, preceded by classes for its subgraphs."""
    children = {key: f"{name}_{key}" for key, _ in module.named_children()}
    buffers = [key for key, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
    setup = [f'self.register_buffer("{key}", WEIGHTS["{key}"].clone())' for key in buffers]
    setup += [f"self.{key} = {child}()" for key, child in children.items()]
    start = "\n    ".join(["def __init__(self):", "super().__init__()", *setup]) + "\n\n"
    body = (start if setup else "") + _FREEING.sub("", module.code).strip()
    inner = [_classes(getattr(module, key), child) + "\n\n" for key, child in children.items()]
    return "".join(
        [*inner, f"class {name}(torch.nn.Module):\n", textwrap.indent(body, "    "), "\n"]
    )
