"""Lesson 3: read the IR and the assembly.

python lessons/3_ir_and_assembly.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import tilewright as tw


def show(title: str, text: str, word: str, count: int = 1) -> None:
    """Prints the start of `count` lines, from the first that has the word, which must be there."""
    lines = text.splitlines()
    first = next(at for at, line in enumerate(lines) if word in line)
    print(f"\n{title}:", *(f"  {line.strip()[:120]}" for line in lines[first:][:count]), sep="\n")


# The layer of lesson 2 gains a bias and an activation.
model = torch.nn.Sequential(torch.nn.Linear(256, 128), torch.nn.ReLU()).eval()

with TemporaryDirectory() as folder:
    # `dump_dir` gets the IR after each stage, and the final code. We name a target with AVX2, so
    # that the code is the same on every machine.
    program = tw.compile(model, (torch.randn(96, 256),), target="x86-64-v3", dump_dir=folder)
    dumps = {each.stem.partition("-")[2]: each.read_text() for each in Path(folder).glob("*.mlir")}
    assembly = Path(folder, "Sequential.s").read_text()

# After the stage `import`, the matmul is a contraction, written as an einsum. The stage `linalg`
# turns each operator into a loop nest, and this one has a loop that reduces.
show("import", dumps["import"], "contract")
show("linalg", dumps["linalg"], '"reduction"')

# `tiling` makes the matmul an `mmt4d`, which multiplies tiles. The weight is already stored in
# panels of 16 columns, in the order in which the kernel reads it.
show("tiling", dumps["tiling"], "linalg.mmt4d")
show("the weight", dumps["tiling"], "panels of 16")

# `dispatch` puts the bias and the activation into the matmul's function. So the program has a
# single kernel, and the sums never make a trip to memory before they are finished.
(kernel,) = program.manifest.dispatches
print(f"\n{kernel.name}:\n  {kernel.schedule[0]}")
assert "6x16" in kernel.schedule[0]

# `kernels` writes that function's loops, with vectors of the target's width.
show("kernels", dumps["kernels"], "vector.fma")

# The tile of 6 rows by 16 columns lives in 12 registers of 8 floats. A step of the inner loop loads
# 16 weights, broadcasts one number of each row, and multiplies and adds 12 times.
# `tilewright objdump FILE` prints the same assembly from a saved program.
show("assembly", assembly, "vbroadcastss (", count=11)
multiply_adds = [line for line in assembly.splitlines() if "vfmadd231ps" in line]
accumulators = {line.rpartition(",")[2] for line in multiply_adds}
assert len(accumulators) == 6 * 16 // 8
