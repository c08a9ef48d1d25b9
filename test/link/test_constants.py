"""The constant buffers of a program, which its host code finds in the file by their names."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from qemu import module_flags
from tilewright.mlir import attributes, ir, ops
from tilewright.stages.link import link
from tilewright.stages.link.driver import name_constants
from tilewright.stages.link.members import find_constants


# Left alone, IREE stores a buffer under 4 KiB inside its flatbuffer.
@pytest.mark.parametrize("count", [128, 2048])
def test_buffers_of_one_length_are_told_apart(tmp_path, monkeypatch, count):
    one_weight_each = f"--iree-stream-resource-max-allocation-size={4 * count}"
    monkeypatch.setattr(link, "_FLAGS", (*link._FLAGS, one_weight_each))
    scale, shift, x = torch.randn(3, count)
    program = tw.compile(lambda x: (x * scale).relu() - shift, (x,))
    program.save(path := tmp_path / "a.vmfb")
    torch.testing.assert_close(program(x), (x * scale).relu() - shift)

    contents, weights = path.read_bytes(), [each.numpy().tobytes() for each in (scale, shift)]
    found = [contents[start : start + length] for start, length in program.manifest.constants]
    assert sorted(found) == sorted(weights)
    assert [contents.count(each) for each in weights] == [1, 1]
    assert not any(start % 64 for start, _ in program.manifest.constants)
    with zipfile.ZipFile(path) as archive:
        assert [archive.read(f"constants{number}.bin") for number in range(2)] == found

    flags, (output,) = module_flags(program, tmp_path, [x])
    subprocess.run([Path(sys.executable).with_name("iree-run-module"), *flags], check=True)
    assert torch.equal(torch.from_numpy(np.load(output)), program(x))


def test_equal_buffers_share_a_member(tmp_path):
    values, path = (1, 2, 1), tmp_path / "a.vmfb"
    functions = (
        f"""util.func public @f{at}() -> !util.buffer {{
          %0 = util.buffer.constant : !util.buffer = dense<{value}> : tensor<8xi8>
          util.return %0 : !util.buffer
        }}"""
        for at, value in enumerate(values)
    )
    with ir.Context():
        module = ir.Module.parse("\n".join(functions))
        name_constants(module.operation)
        tool = Path(sys.executable).with_name("iree-compile")
        command = [tool, "-", "--compile-from=hal", "-o", path]
        subprocess.run(command, input=str(module).encode(), check=True)
        constants = ops.walk(module.operation, "util.buffer.constant")
        assert [attributes.get(op, "name")[-1] for op in constants] == ["0", "1", "0"]
        found = find_constants(constants, path)
    assert found[0] == found[2]
    assert [path.read_bytes()[at:][:length] for at, length in found] == [
        bytes([each]) * 8 for each in values
    ]
