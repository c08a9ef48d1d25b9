"""Code for Arm gives the right answers under qemu-user, on the instructions that each CPU has."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from assembly import SPILL, count, inner_loops
from emulation import emulated
from qemu import on_arm
from support import DYNAMIC, exhaustive
from tilewright.targets import CPUS
from tilewright.targets.microkernels import BFMMLA, FMLAL, SDOT, SMMLA
from tilewright.targets.table import AVX2_VNNI
from tilewright.toolchain.cpu_devices import describe
from tilewright.toolchain.resolve_targets import resolve_target

N1, V2 = "neoverse-n1", "neoverse-v2"
slow = pytest.mark.slow
F32, F16, BF16 = (
    (N1, torch.float32, "fmla"),
    (V2, torch.float16, "fmlal2?"),
    (V2, torch.bfloat16, "bfmmla"),
)
TYPES = "cpu", "dtype", "instruction"


def assert_close(results, expected, tolerance):
    for result, wanted in zip(results, expected, strict=True):
        scale = wanted.abs().max().item()
        torch.testing.assert_close(result.double(), wanted.double(), rtol=0, atol=tolerance * scale)


def tolerance_of(dtype):
    """The result is rounded to its type once."""
    return max(torch.finfo(dtype).eps, 1e-5)


def assert_multiplies_with(instruction, folder, kernels):
    tiles = [loop for loop in inner_loops(folder / "program.vmfb") if count("^prfm", loop)]
    loops = [loop for loop in tiles if count(rf"^{instruction} ", loop) >= 16]
    assert len(loops) >= kernels
    assert [loop for loop in loops if count(SPILL, loop)] == []


@pytest.mark.slow
@pytest.mark.parametrize(TYPES, [F16, *exhaustive(F32, BF16)])
def test_products(tmp_path, cpu, dtype, instruction):
    weight, bias = torch.randn(75, 1110).to(dtype), torch.randn(75).to(dtype)

    def products(a, rows, columns, one):
        results = F.linear(a, weight, bias), a @ rows.T, a @ columns, one @ rows.T, one @ weight.T
        return [each.float() for each in results]

    args = [torch.randn(x).to(dtype) for x in [(77, 1110), (53, 1110), (1110, 45), (1, 1110)]]
    results = on_arm(tw.compile(products, args, target=cpu), cpu, tmp_path, *args)
    weight, bias = weight.double(), bias.double()
    assert_close(results, products(*(each.double() for each in args)), tolerance_of(dtype))
    assert_multiplies_with(instruction, tmp_path, 3)


@slow
@pytest.mark.parametrize(TYPES, [BF16, *exhaustive(F16)])
def test_any_number_of_rows(tmp_path, cpu, dtype, instruction):
    weight, other = torch.randn(37, 70).to(dtype), torch.randn(70, 20).to(dtype)
    program = tw.compile(
        lambda a, b: ((a @ weight.T).float(), (a @ b).float()),
        (torch.ones(3, 70, dtype=dtype), other),
        dynamic_shapes=({0: DYNAMIC}, None),
        target=cpu,
    )
    for rows in (1, 5, 23, 150):
        a = torch.randn(rows, 70).to(dtype)
        expected = a.double() @ weight.double().T, a.double() @ other.double()
        assert_close(on_arm(program, cpu, tmp_path, a, other), expected, tolerance_of(dtype))
    assert_multiplies_with(instruction, tmp_path, 1)


@pytest.mark.slow
@pytest.mark.parametrize(TYPES, [F16, *exhaustive(F32, BF16)])
def test_convolutions(tmp_path, cpu, dtype, instruction):
    filters = [torch.randn(x).to(dtype) for x in [(42, 32, 3, 3), (48, 32, 3, 3), (32, 1, 3, 3)]]

    def layers(x):
        strided, plain, depthwise = (each.to(x.dtype) for each in filters)
        x = x.movedim(3, 1)
        results = F.conv2d(x, strided, None, 2, 1), F.conv2d(x, plain, padding=1)
        return [y.float().movedim(1, 3) for y in (*results, F.conv2d(x, depthwise, groups=32))]

    x = torch.randn(2, 17, 19, 32).to(dtype)
    results = on_arm(tw.compile(layers, (x,), target=cpu), cpu, tmp_path, x)
    assert_close(results, layers(x.double()), tolerance_of(dtype))
    assert_multiplies_with(instruction, tmp_path, 1)


@pytest.mark.parametrize(
    ("cpu", "weights", "tolerance"),
    [
        (N1, "int8", 0.02),
        pytest.param(V2, "int4", 0.15, marks=slow),
        pytest.param("cortex-a72", "int8", 0.02, marks=slow),
    ],
)
def test_a_quantized_layer(tmp_path, cpu, weights, tolerance):
    layer, shapes = torch.nn.Linear(320, 200), ({0: DYNAMIC},)
    program = tw.compile(layer, (torch.ones(3, 320),), None, shapes, cpu, weights=weights)
    for rows in (1, 45):
        x = torch.randn(rows, 320)
        assert_close(on_arm(program, cpu, tmp_path, x), [layer(x).detach()], tolerance)
    has_dots = any(count("^sdot ", loop) for loop in inner_loops(tmp_path / "program.vmfb"))
    assert has_dots == (cpu != "cortex-a72")


@slow
@pytest.mark.parametrize(("cpu", "instruction"), [(V2, "smmla"), *exhaustive((N1, "sdot"))])
def test_int8_gives_the_integers_of_this_machine(tmp_path, cpu, instruction):
    weight, filters = torch.randn(37, 70), torch.randn(24, 16, 3, 3)

    def layers(rows, image):
        return rows @ weight.T, F.conv2d(image, filters, padding=1)

    args = [torch.randint(-127, 128, x).float() for x in [(23, 70), (1, 16, 9, 11)]]
    args[0][:, :2] = torch.tensor([-127, 127])  # so that no value lies halfway between two bytes
    results = on_arm(tw.compile(layers, args, target=cpu, precision="int8"), cpu, tmp_path, *args)
    with emulated(AVX2_VNNI):  # a CPU that can saturate gets other integers
        assert_close(results, tw.compile(layers, args, precision="int8")(*args), 1e-6)
    assert_multiplies_with(instruction, tmp_path, 2)


@pytest.mark.parametrize("name", [x for x, cpu in CPUS.items() if cpu.architecture == "aarch64"])
def test_the_table_gives_a_cpu_the_instructions_that_llvm_does(name):
    unit, features = CPUS[name].vectors, describe(resolve_target(name).device).features
    known = {"fp16fml": FMLAL, "bf16": BFMMLA, "i8mm": SMMLA, "dotprod": SDOT}
    assert {
        x for x, intrinsic in known.items() if intrinsic in unit.instructions
    } == known.keys() & features
