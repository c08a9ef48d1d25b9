"""The loops around AMX's tiles. Where this machine lacks AMX, its instructions are emulated."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from emulation import emulated
from qemu import module_flags
from support import DYNAMIC, assert_like_module, dispatches, exhaustive, require_target
from tilewright.targets.table import AMX
from tilewright_runtime.system import cpu

pytestmark = pytest.mark.slow


def exact(*shape):
    """Numbers that bf16 holds."""
    return torch.randn(shape).bfloat16().float()


def assert_on_the_unit(program):
    """Returns the schedule of the first contraction."""
    schedule = next(x.schedule[-1] for x in dispatches(program) if x.name.endswith("bf16bf16"))
    assert "matrix-unit tile" in schedule
    return schedule


def on_the_unit(function, x, shapes=None):
    with emulated(AMX):
        program = tw.compile(function, (x,), None, shapes, precision="bf16")
    assert_on_the_unit(program)
    return program


CONVOLUTIONS = {
    "plain": ((1, 32, 40, 33), (48, 32, 3, 3), {"padding": 1}),
    "many-features": ((1, 64, 9, 15), (600, 64, 3, 3), {}),
    "dilated": ((3, 32, 30, 40), (20, 32, 2, 3), {"padding": (3, 1), "dilation": (1, 2)}),
    "grouped": ((2, 64, 90), (40, 32, 5), {"groups": 2}),
    "strided": ((2, 38, 15, 16), (70, 38, 3, 3), {"stride": 2}),
    "deep": ((1, 500, 6, 7), (40, 500, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize(
    "name", ["dilated", "grouped", "strided", "deep", *exhaustive("plain", "many-features")]
)
def test_a_convolution(name, together):
    def entry(name):
        image, filters, settings = CONVOLUTIONS[name]
        weight, x = exact(*filters), exact(*image).movedim(1, -1).contiguous()

        def layer(x):
            convolve = F.conv2d if x.dim() == 4 else F.conv1d
            return convolve(x.movedim(-1, 1), weight, **settings).movedim(1, -1)

        return tw.Entry(layer, (x,), None, ({0: DYNAMIC},) if len(x) > 1 else None)

    with emulated(AMX):
        case = together(entry, precision="bf16")
    access, (x,) = "indirect" if name in ("strided", "deep") else "padded image", case.entry.args
    assert f"lhs {access}" in assert_on_the_unit(case.program)
    for count in (len(x), 1, 0) if len(x) > 1 else (1,):
        assert_like_module(case.program, case.entry.model, x[:count])


def test_a_k_of_several_blocks_under_two_contractions():
    gate, up = exact(2, 72, 4202)

    def layer(x):
        return (x @ gate.T).relu() * (x @ up.T)

    program = on_the_unit(layer, exact(3, 4202), ({0: DYNAMIC},))
    for rows in (1, 16, 17, 140):
        assert_like_module(program, layer, exact(rows, 4202))


def test_only_a_program_that_uses_the_unit_asks_for_it():
    layer, x = torch.nn.Linear(64, 16), torch.ones(32, 64)
    for precision, asks in (("exact", False), ("int8", True)):
        program = tw.compile(layer, (x,), target="sapphirerapids", precision=precision)
        assert (cpu.TILES in program.manifest.target.features) == asks


def test_a_host_that_has_not_asked_for_the_unit_can_run_the_kernel(tmp_path):
    require_target("sapphirerapids")
    if not cpu.has_tiles():
        pytest.skip("this machine has no AMX")
    weight, x = exact(64, 64), exact(40, 64)
    flags, (result,) = module_flags(on_the_unit(lambda x: x @ weight, x), tmp_path, [x])
    subprocess.run([Path(sys.executable).with_name("iree-run-module"), *flags], check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(result)), x @ weight)
