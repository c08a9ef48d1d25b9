"""Lesson 5: write a schedule by hand, and find it in the assembly.

python lessons/5_custom_schedule.py
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import tilewright as tw

layer = torch.nn.Linear(256, 128).requires_grad_(False)
x = torch.randn(96, 256)


def accumulators(dumps: Path) -> int:
    """Counts the registers to which the kernel's multiply-adds write."""
    assembly = (dumps / "Linear.s").read_text()
    return len(set(re.findall(r"vfmadd231ps .*,(%ymm\d+)", assembly)))


with TemporaryDirectory() as folder:
    default, custom = Path(folder, "default"), Path(folder, "custom")
    tw.compile(layer, (x,), target="x86-64-v3", dump_dir=default)

    # The stage `tiling` records each decision about a matmul in an attribute. `mr` by `nr` is the
    # tile in registers, and `mc`, `nc` and `kc` are the sizes of the blocks for the caches.
    (tiled,) = default.glob("*-tiling.mlir")
    text = tiled.read_text()
    (schedule,) = re.findall(r"tilewright\.schedule = \[\{(.*?)\}\]", text)
    print("The default:", schedule.replace(" : i64", ""))

    # With AVX2, the default tile is 6 rows by 16 columns, which fills 12 of the 16 registers.
    assert "mr = 6" in schedule and "nr = 16" in schedule
    assert accumulators(default) == 12

    # We change one decision, to a tile of 4 rows, and resume the compilation from the edited IR.
    # In a shell, `tilewright compile` does that with --compile-to tiling and --compile-from tiling.
    tiled.write_text(text.replace(schedule, schedule.replace("mr = 6", "mr = 4")))
    program = tw.compile(tiled, target="x86-64-v3", dump_dir=custom)

    # The kernel has our tile, in 8 registers.
    (kernel,) = program.manifest.dispatches
    print("Ours:", kernel.schedule[0])
    assert "4x16" in kernel.schedule[0]
    assert accumulators(custom) == 8

# A schedule decides how fast a kernel runs, and never what it computes.
torch.testing.assert_close(program(x), layer(x), rtol=0, atol=1e-4)

# The smaller tile loads more for each multiply-add, so it is unlikely to win here.
# `tilewright tune` tries such changes for you, and keeps those that do: see docs/tuning.md.
