"""One file for several CPUs."""

import json
import pickle
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from qemu import module_flags, on_arm, on_haswell
from support import DYNAMIC, assert_like_module, exhaustive
from tilewright.analysis.disassembly import elf
from tilewright.analysis.disassembly.instructions import decode
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.variants import obstacle
from tilewright_tools.main import main

V3, V4 = "x86-64-v3", "x86-64-v4"
ALL = f"{V3},neoverse-n1,{V4},znver4"
slow = pytest.mark.slow


class Net(torch.nn.Module):
    """With a kernel of each kind, and one of IREE's."""

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(16, 48, 3, padding=1)
        self.linear = torch.nn.Linear(48, 4000)

    def forward(self, x):
        y = self.convolution(x).flatten(2).transpose(1, 2)
        y = F.scaled_dot_product_attention(y, y, y).cumsum(1).double().fmod(1000).float()
        return self.linear(F.layer_norm(y[:, :3], [48]))


@pytest.fixture
def built(made_once):
    net, x = Net(), torch.randn(1, 16, 14, 14)
    folder = made_once(
        "several", lambda to: tw.compile(net, (x,), target=ALL).save(to / "net.vmfb")
    )
    return net, x, folder / "net.vmfb"


def runnable(path):
    variants = Artifact(path).manifest.variants
    if not (names := [x.target.cpu for x in variants if not obstacle(x.target)]):
        pytest.skip("this CPU runs none of the targets")
    return names


def check_each_target(path, function, *args, tolerance=1e-5):
    for name in runnable(path):
        program = tw.load(path, target=name)
        assert program.target == name
        assert_like_module(program, function, *args, tolerance=tolerance)


@slow
class TestOneFile:
    def test_each_target_gives_the_answer_and_the_best_is_chosen(self, built):
        net, x, path = built
        check_each_target(path, net, x)
        assert tw.load(path).target == runnable(path)[0]
        ranked = [each.target.cpu for each in tw.load(path).manifest.variants]
        assert ranked == ["znver4", V4, V3, "neoverse-n1"]

    def test_each_target_has_its_own_code_and_the_weights_are_stored_once(self, built):
        net, _, path = built
        for name, has_zmm in ((V3, False), (V4, True)):
            (library,) = Artifact(path, target=name).libraries.values()
            code = [x.text for each in elf.functions(library) for x in decode(each, "x86_64")]
            assert any("zmm" in text for text in code) == has_zmm
        narrow, wide = (Artifact(path, target=x).manifest for x in (V3, V4))
        assert narrow.dispatches[-1].schedule != wide.dispatches[-1].schedule
        assert "iree" in {each.generator for each in wide.dispatches}
        stored = sum(size for name, _, size, _ in wide.members if name.endswith(".bin"))
        assert stored < 1.2 * sum(each.nbytes for each in net.parameters())

    def test_a_forced_target_runs_its_own_kernels_and_survives_a_copy(self, built):
        _, x, path = built
        if V4 not in runnable(path):
            pytest.skip("this CPU has no AVX-512")
        narrow, wide = (tw.load(path, target=name) for name in (V3, V4))
        assert not torch.equal(narrow(x), wide(x))  # the width of a vector orders the sums
        assert torch.equal(pickle.loads(pickle.dumps(narrow))(x), narrow(x))

    def test_a_target_that_is_missing_or_cannot_run_is_refused(self, built):
        with pytest.raises(tw.LoadError, match=f"no kernels for haswell, only for znver4, {V4}"):
            tw.load(built[2], target="haswell")
        foreign = V3 if platform.machine() == "aarch64" else "neoverse-n1"
        with pytest.raises(tw.LoadError, match=f"built for {foreign}, but it is"):
            tw.load(built[2], target=foreign)
        with (
            mock.patch("tilewright_runtime.format.variants.has_feature", lambda _: False),
            pytest.raises(tw.LoadError) as raised,
        ):
            tw.load(built[2])
        raised.match(f"built for ({V3}|neoverse-n1), but this CPU lacks")

    def test_inspect_and_objdump_show_the_choice(self, built, capsys):
        path, best = str(built[2]), runnable(built[2])[0]
        assert main(["inspect", path]) == 0
        assert f"kernels for {best}: chosen" in capsys.readouterr().out
        assert main(["inspect", path, "--json", "--target", V3]) == 0
        assert json.loads(capsys.readouterr().out)["target"]["cpu"] == V3
        assert main(["objdump", path, "--target", "neoverse-n1"]) == 0
        assert "fmla" in capsys.readouterr().out

    def test_irees_own_tool_chooses_the_same(self, built, tmp_path):
        _, x, path = built
        runnable(path)
        flags, (output,) = module_flags(program := tw.load(path), tmp_path, [x])
        subprocess.run([Path(sys.executable).with_name("iree-run-module"), *flags], check=True)
        assert torch.equal(torch.from_numpy(np.load(output)), program(x))

    def test_it_runs_on_arm(self, built, tmp_path):
        net, x, path = built
        (result,) = on_arm(tw.Program(Artifact(path)), "neoverse-n1", tmp_path, x)
        torch.testing.assert_close(result, net(x).detach(), rtol=0, atol=1e-4)

    def test_a_cpu_with_avx2_alone_runs_it_and_refuses_a_file_for_avx512(self, built, tmp_path):
        net, x, path = built
        np.save(tmp_path / "x.npy", x.numpy())
        tw.compile(torch.relu, (x,), target=V4).save(tmp_path / "wide.vmfb")
        script = f"""
import numpy as np, tilewright_runtime as rt
program = rt.load("{path}")
np.save("{tmp_path}/y.npy", program(np.load("{tmp_path}/x.npy")))
print(program.target)
rt.load("{tmp_path}/wide.vmfb")
"""
        done = on_haswell(sys.executable, "-c", script)
        assert done.stdout.split() == [V3], done.stderr
        assert (
            f"LoadError: the program was built for {V4}, but this CPU lacks avx512" in done.stderr
        )
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), net(x).detach(), atol=1e-4)


def rounded(x):
    return x.bfloat16().float()


@slow
@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
def test_a_cpu_without_the_dot_product_reads_pairs_of_bf16(tmp_path):
    weight, filters = torch.randn(70, 600), torch.randn(40, 34, 3, 3)

    def layers(a, b, x, prepare=lambda x: x):
        a, b, x = map(prepare, (a, b, x))
        convolved = F.conv2d(x.movedim(3, 1), prepare(filters), padding=1)
        return a @ prepare(weight).T, a @ b, a[:, :46] @ b[:20, :46].T, convolved

    args = torch.randn(37, 600), torch.randn(600, 50), torch.randn(1, 9, 11, 34)
    tw.compile(layers, args, target=f"{V3},znver4", precision="bf16").save(
        path := tmp_path / "a.vmfb"
    )
    check_each_target(path, lambda *args: layers(*args, rounded), *args)


@slow
@pytest.mark.parametrize(("weights", "tolerance"), [("int8", 0.02), *exhaustive((None, 1e-5))])
def test_a_fused_norm_and_constant_rows_with_any_number_of_columns(tmp_path, weights, tolerance):
    weight, rows = torch.randn(40, 2400), torch.randn(29, 50)

    def layers(x, y):
        return F.layer_norm(x, [2400]) @ weight.T, rows @ y

    shapes, path = ({0: DYNAMIC}, {1: DYNAMIC}), tmp_path / "a.vmfb"
    args = torch.ones(3, 2400), torch.ones(50, 9)
    tw.compile(layers, args, None, shapes, f"{V3},{V4}", weights=weights).save(path)
    for size in (1, 130):
        args = torch.randn(size, 2400), torch.randn(50, size)
        check_each_target(path, layers, *args, tolerance=tolerance)


@slow
def test_equal_code_and_no_code(tmp_path):
    x, path = torch.randn(64), tmp_path / "a.vmfb"
    for function, libraries in ((torch.relu, 1), (lambda x: x.view(8, 8), 0)):
        tw.compile(function, (x,), target="haswell,broadwell,skylake").save(path)
        assert [len(x.libraries) for x in Artifact.for_each_target(path)] == [libraries] * 3
        check_each_target(path, function, x)


@slow
def test_the_cpu_side_of_a_split_program(tmp_path, vulkan):
    net, x = torch.nn.Sequential(torch.nn.Linear(9, 40), torch.nn.Linear(40, 7)), torch.randn(5, 9)
    tw.compile(net, (x,), target=vulkan, place={"0": f"{V3},{V4}"}).save(tmp_path / "a.vmfb")
    check_each_target(tmp_path / "a.vmfb", net, x)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (f"{V3},cuda:sm_80", "cuda:sm_80 is a GPU"),
        (f"{V3},znver", "did you mean"),
        (f"{V3},", "''"),
    ],
)
def test_a_wrong_list(target, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.compile(torch.relu, (torch.ones(2),), target=target)


def test_a_list_with_one_cpu_is_that_cpu():
    manifest = tw.compile(torch.relu, (torch.ones(2),), target=f"{V3}, {V3}").manifest
    assert (manifest.target.cpu, manifest.variants) == (V3, [])
