"""The rearranged weights of a large model wait in files."""

import pytest
import torch
from torch import nn

import tilewright as tw
from support import assert_like_module
from tilewright.core import spill


@pytest.mark.slow
def test_a_program_is_the_same_with_its_weights_in_files(tmp_path, monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(150, 150) for _ in range(5))), torch.randn(3, 150)
    tw.compile(model, (x,)).save(tmp_path / "memory.vmfb")
    files, make = [], spill.TemporaryFile
    monkeypatch.setattr(spill, "TemporaryFile", lambda **how: files.append(1) or make(**how))
    monkeypatch.setattr(spill, "_IN_MEMORY_BYTES", 100_000)
    monkeypatch.setattr(spill, "_FILE_BYTES", 200_000)
    program = tw.compile(model, (x,))
    program.save(tmp_path / "files.vmfb")
    assert len(files) > 1
    assert (tmp_path / "files.vmfb").read_bytes() == (tmp_path / "memory.vmfb").read_bytes()
    assert_like_module(program, model, x)
