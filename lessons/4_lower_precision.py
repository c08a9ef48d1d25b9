"""Lesson 4: trade accuracy for size and speed.

python lessons/4_lower_precision.py
"""

import torch

import tilewright as tw

torch.manual_seed(0)
layer = torch.nn.Linear(256, 128).requires_grad_(False)
x = torch.randn(96, 256)


def build(title: str, weights: str | None = None, precision: str = "exact") -> tuple[int, float]:
    """Compiles the layer, and returns the bytes of its stored weights and its relative error."""
    program = tw.compile(layer, (x,), weights=weights, precision=precision)
    size = sum(each.bytes for each in program.manifest.weights)
    error = float((program(x) - layer(x)).norm() / layer(x).norm())
    print(f"{title:18} {size:7,} bytes, an error of {error:.1e}")
    return size, error


# By default nothing is rounded, and only the order of the sums differs from eager PyTorch's.
exact_size, exact_error = build("exact")
assert exact_error < 1e-6

# `weights` chooses how the weights are stored. That pays where reading them sets the pace, as when
# a language model decodes one token at a time.
int8_size, int8_error = build('weights="int8"', weights="int8")
assert int8_size < exact_size / 3 and exact_error < int8_error < 0.02

# Half as many bits have about sixteen times the error.
int4_size, int4_error = build('weights="int4"', weights="int4")
assert int4_size < exact_size / 6 and 8 * int8_error < int4_error < 0.15

# `precision` chooses what the kernel multiplies. It rounds the layer's input too, and uses the
# CPU's instructions for bytes. That pays where arithmetic sets the pace, as with many rows.
size, error = build('precision="int8"', precision="int8")
assert size < exact_size / 3 and exact_error < error < 0.03

# On a real model, pass a few dozen real inputs as `calibration`, and let `tilewright check` rank
# the layers by the error that they add. docs/quantization.md says which option to choose.
