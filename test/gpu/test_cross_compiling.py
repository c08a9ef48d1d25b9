"""The programs that run on Vulkan also compile for CUDA and HIP, with no spills in our kernels."""

import random
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import tilewright as tw
import tiny
from einsums import Einsum, draw_case
from gpu_models import Gated, convolutional, encoder_layer
from quantized_models import dequantized
from support import DYNAMIC, exhaustive
from tilewright.analysis.disassembly import gpu_code
from tilewright.targets import GPUS
from tilewright_runtime.format.artifact import Artifact

pytestmark = pytest.mark.slow


class Everything(nn.Module):
    """The headline job, gated products with the most sums, a layer of MiniLM and convolutions."""

    def __init__(self):
        super().__init__()
        self.encoder = encoder_layer()
        self.gated, self.network = Gated(64, 1024), convolutional()

    def forward(self, x, weights, tokens, image):
        encoded = self.encoder(tokens, tokens > 0).pooler_output
        return x @ weights.float().T, self.gated(x[..., :64]), encoded, self.network(image)


def assert_no_spills(program, folder):
    program.save(folder / "program.vmfb")
    artifact = Artifact(folder / "program.vmfb")
    ours = {
        each.name
        for each in artifact.manifest.dispatches
        if (each.generator, each.device) == ("tilewright", "gpu")
    }
    listing, gpu = gpu_code.listing(artifact), artifact.manifest.gpu
    if gpu.api == "hip":
        found = re.findall(r"\.name: +(\w+)\n +\.private_segment_fixed_size: +(\d+)", listing)
    else:
        if not shutil.which("ptxas"):
            pytest.skip("the program compiles, but ptxas is not installed to check it")
        (folder / "program.ptx").write_text(listing)
        command = ["ptxas", "-v", f"-arch={gpu.architecture}", "program.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = re.findall(r"Function properties for (\w+)\n +(\d+) bytes stack frame", done.stderr)
    assert {name: int(spilled) for name, spilled in found if name in ours} == dict.fromkeys(ours, 0)


@pytest.mark.parametrize("target", ["hip:gfx942", *exhaustive("cuda:sm_90")])
def test_products_an_encoder_and_convolutions(target, tmp_path):
    weights, tokens = torch.empty(8640, 3200).half(), torch.ones(1, 70, dtype=torch.int64)
    args = torch.empty(4, 128, 3200), weights, tokens, torch.empty(2, 3, 32, 32)
    shapes = {0: DYNAMIC, 1: DYNAMIC}, None, None, None
    assert_no_spills(tw.compile(Everything().eval(), args, None, shapes, target), tmp_path)


@pytest.mark.parametrize(("target", "first"), [("cuda:sm_80", 0), ("hip:gfx942", 3)])
def test_random_einsums(target, first, tmp_path):
    einsums = [Einsum(draw_case(random.Random(first + at), 10**8)) for at in range(3)]
    program = tw.compile(
        lambda *args: [each.in_float32(*own) for each, own in zip(einsums, args, strict=True)],
        [each.examples for each in einsums],
        dynamic_shapes=[each.dynamic_shapes for each in einsums],
        target=target,
    )
    assert_no_spills(program, tmp_path)


@pytest.mark.parametrize(
    ("target", "weights"), [("cuda:sm_86", "int4"), *exhaustive(("hip:gfx1100", "int8"))]
)
def test_a_split_llama(target, weights, tmp_path):
    tiny.model("llama", hidden_size=64, head_dim=64).save_pretrained(tmp_path)
    options = {"target": target, "weights": weights, "place": {"lm_head": "host"}}
    assert_no_spills(tw.compile(f"hf:{tmp_path}", context=256, **options), tmp_path)


@pytest.mark.parametrize(
    "target",
    [
        "cuda:sm_90a",
        "hip:gfx942",
        *exhaustive("cuda:sm_75", "cuda:sm_80", "hip:gfx1100", "hip:gfx1201"),
    ],
)
def test_the_largest_blocks_of_each_matrix_unit(target, tmp_path):
    def function(a, heads):
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return (a @ a.T).relu(), attended

    args = torch.empty(4096, 512).half(), torch.empty(1, 8, 1024, 128).half()
    assert_no_spills(tw.compile(function, args, target=target), tmp_path)


# The other tests compile for the remaining units. Further chips share a unit with one of these.
CHIPS = ["cuda:sm_75", "cuda:sm_90a", "hip:gfx90a", "hip:gfx1150", "hip:gfx1201"]
OTHER_CHIPS = [name for name, gpu in GPUS.items() if gpu.matrix_units and name not in CHIPS]


@pytest.mark.parametrize("target", [*CHIPS, *exhaustive(*OTHER_CHIPS)])
def test_llvm_has_the_matrix_unit_of_every_target(target, tmp_path):
    weights = torch.randint(-127, 128, (32, 32), dtype=torch.int8)
    args = torch.empty(16, 16).half(), torch.empty(16, 32, dtype=torch.int8)
    function = lambda a, b: (a @ a, dequantized(b) @ dequantized(weights).T)  # noqa: E731
    program = tw.compile(function, args, target=target)
    program.save(tmp_path / "program.vmfb")
    listing = gpu_code.listing(Artifact(tmp_path / "program.vmfb"))
    name = GPUS[target].matrix_units[0].partition(".")[0]
    assert all(re.search(rf"{name}\S*{each}\b", listing) for each in ("f16", "(s|i|iu)8"))
