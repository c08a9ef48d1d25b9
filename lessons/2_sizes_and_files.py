"""Lesson 2: take any number of rows, and keep the program in a file.

python lessons/2_sizes_and_files.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import tilewright as tw
import tilewright_runtime

# This is the matmul of lesson 1, with its right-hand side as the weight of a module. A weight is a
# constant of the program, so it is packed for the kernel once, at compile time.
layer = torch.nn.Linear(256, 128, bias=False).requires_grad_(False)

# `dynamic_shapes` is that of torch.export, with an entry for each argument. Here, axis 0 is free.
rows = torch.export.Dim("rows")
program = tw.compile(layer, (torch.randn(96, 256),), dynamic_shapes=({0: rows},))
print(program)

for count in (0, 1, 7, 1000):
    x = torch.randn(count, 256)
    torch.testing.assert_close(program(x), layer(x), rtol=0, atol=1e-4)

# The program has one kernel, which chooses among its schedules by the number of rows in a call.
(kernel,) = program.manifest.dispatches
print(*kernel.schedule, sep="\n")
assert len(kernel.schedule) > 1

with TemporaryDirectory() as folder:
    # The file holds the code and the weight. It may use every instruction of this CPU; for a file
    # that travels, compile with a target such as "x86-64-v3".
    program.save(path := Path(folder, "layer.vmfb"))
    assert path.stat().st_size > layer.weight.nbytes

    # Loading and calling need only numpy and the runtime, which imports no PyTorch and no compiler.
    # In a shell, that is `tilewright run layer.vmfb --input 7x256xf32`.
    loaded = tilewright_runtime.load(path)
    array = np.ones((7, 256), np.float32)
    assert np.array_equal(loaded(array), program(array))
