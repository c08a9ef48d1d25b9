"""What the tests of compiled programs share.

To compile all the cases of a test as the entry points of one program, see together.py.
"""

import ctypes
import mmap
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

import tilewright as tw
from tilewright import pipeline
from tilewright.stages.devices import assign_devices
from tilewright.targets import CPUS
from tilewright.toolchain.resolve_targets import resolve_target

ROOT = Path(__file__).parent.parent
DYNAMIC = torch.export.Dim.DYNAMIC


def require_target(name):
    """Skips the test unless this machine runs the target's instructions."""
    if name == "host":
        return
    host, wanted = resolve_target("host").target.cpu, CPUS[name]
    if host.architecture != wanted.architecture or host.vectors.lanes < wanted.vectors.lanes:
        pytest.skip(f"this CPU has no {wanted.vectors.name}")


def reference_bodies():
    """Returns a context in which no kernel is generated, and IREE compiles the dispatches."""
    stages = [
        pipeline.Stage(x.number, "kernels") if x.name == "kernels" else x for x in pipeline.STAGES
    ]
    return mock.patch.object(pipeline, "STAGES", stages)


@contextmanager
def gpu_with(target, **changes):
    """Gives the target other limits inside. With few cores, small problems get large tiles."""
    own = resolve_target(target)
    changed = replace(own, target=replace(own.target, **changes))
    with mock.patch.object(assign_devices, "resolve_target", lambda _: changed):
        yield


def run_without_torch(*words, nor=()):
    """Runs a verb in a new process, which must import neither the compiler nor those in `nor`."""
    script = f"""
import sys
from tilewright_tools.main import main
status = main(sys.argv[1:])
assert not {{"torch", "transformers", "tilewright", "iree.compiler", *{nor!r}}} & set(sys.modules)
sys.exit(status)
"""
    command = [sys.executable, "-X", "utf8", "-c", script, *words]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done


def kinds(program):
    """Returns each dispatch's name, without the model, the number and the sizes."""
    return [
        re.search(r"dispatch_\d+_([a-z][a-z_4]*?)(_[\dD]|_[fib]f?\d|$)", x.name)[1]
        for x in dispatches(program)
    ]


def manifest(program):
    return program.manifest


def dispatches(program):
    return manifest(program).dispatches


def stored_weights(program):
    return manifest(program).weights


def generators(program):
    return [dispatch.generator for dispatch in dispatches(program)]


def fenced(tensor):
    """Returns a copy that ends at a page that traps, and so is rarely aligned beyond an element."""
    if not tensor.nbytes:
        return tensor
    end = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    memory[:end] = b"\xff" * end
    start = end - tensor.nbytes
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
    fence = ctypes.c_void_p(copy.data_ptr() + tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


def in_float64(tree):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def assert_like_eager(program, function, *args, **kwargs):
    """Checks types and nesting against eager's, and values against float64's, to rounding."""
    with torch.no_grad():
        results, nesting = tree_flatten(program(*args, **kwargs))
        eager, eager_nesting = tree_flatten(function(*args, **kwargs))
        exact, _ = tree_flatten(function(*in_float64(args), **in_float64(kwargs)))
    assert nesting == eager_nesting
    for result, like, expected in zip(results, eager, exact, strict=True):
        assert (result.dtype, result.shape) == (like.dtype, like.shape)
        if not like.is_floating_point():
            assert torch.equal(result, expected)
        elif like.numel():
            precision = max(
                torch.finfo(like.dtype).eps, 1e-5 * (like.dtype != torch.float64), 1e-13
            )
            scale = expected.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(
                result.double(), expected.double(), rtol=0, atol=precision * scale, equal_nan=True
            )


def assert_like_module(program, module, *args, tolerance=1e-5):
    """Compares with a model that has f32 weights, within a share of the largest result."""
    with torch.no_grad():
        results, expected = program(*map(fenced, args)), module(*args)
    for result, wanted in zip(tree_flatten(results)[0], tree_flatten(expected)[0], strict=True):
        scale = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(result, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


def compile_and_check(function, *args, **options):
    program = tw.compile(function, args, **options)
    assert_like_eager(program, function, *map(fenced, args))
    return program


def exhaustive(*cases):
    """Marks these cases of a parametrized test, so that only `--exhaustive` runs them.

    A tuple holds the values of several parameters.
    """
    spread = (each if isinstance(each, tuple) else (each,) for each in cases)
    return [pytest.param(*each, marks=pytest.mark.exhaustive) for each in spread]
