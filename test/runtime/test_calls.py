"""Arguments and results of a loaded program."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright_runtime as rt
from tilewright_runtime.backends import limits
from tilewright_runtime.dtypes import DTYPES


@pytest.fixture
def program(product_file):
    return rt.load(product_file)


def assert_product(result, a, b):
    expected = np.asarray(a, np.float64) @ np.asarray(b, np.float64).T
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_results_are_of_the_arguments_kind(program, operands):
    a, b = operands
    for given, kind in [((a, b), torch.Tensor), ((a.numpy(), b.numpy()), np.ndarray)]:
        result = program(*given)
        assert type(result) is kind
        assert_product(result, a, b)
        result[0, 0] = 1  # and they are the caller's to change


def test_any_memory_layout_is_accepted(program, operands):
    a, b = operands
    shifted = torch.empty(a.numel() + 1)[1:].view(a.shape).copy_(a)
    read_only = rt.aligned_empty(a.shape, np.float32)
    read_only[...], read_only.flags.writeable = a, False
    strided = [a.T.contiguous().T, a.repeat_interleave(2, 0)[::2], a[:1].expand(7, 96), shifted]
    others = [read_only, a.numpy().astype(">f4"), a.numpy()[::-1], np.asfortranarray(a[:3])]
    for each in [*strided, *(tensor.numpy() for tensor in strided), *others]:
        assert_product(program(each, b), each, b)
    assert_product(program(a.clone().requires_grad_(), torch.nn.Parameter(b)).detach(), a, b)


@pytest.mark.parametrize("kind", ["torch", "numpy", "read-only"])
def test_aligned_arguments_are_not_copied(program, operands, kind):
    a = operands[0] if kind == "torch" else operands[0].numpy()
    if kind == "read-only":
        a.flags.writeable = False
    with rt.trace() as trace:
        program(a, operands[1])
    notes = [x.note for x in trace.events if x.command == "TRANSFER_HOST_TO_DEVICE_ALWAYS"]
    assert notes == ["read in place, not copied"] * 2


def test_results_outlive_later_calls_and_their_program(product_file, operands):
    a, b = operands
    program = rt.load(product_file)
    kept = [program(a, b), program(a.numpy(), b.numpy())]
    for _ in range(20):
        program(a * 2, b)
    del program
    gc.collect()
    for result in kept:
        assert_product(result, a, b)


def test_threads_may_share_a_program(program, operands):
    a, b = operands
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: program(a[:rows], b), [*range(0, 300, 7)] * 5))
    for result in results:
        assert_product(result, a[: len(result)], b)


@pytest.mark.slow
def test_every_type_passes_through(assorted):
    names = [dtype.numpy.name for dtype in DTYPES.values()]
    args = [torch.tensor([[0, 1, 100]]).to(getattr(torch, name)) for name in names]
    args.append(torch.tensor(2.5))
    program = assorted["every_type"]
    torch.testing.assert_close(program(*args), [x.expand(2, 3) for x in args])
    types = [ml_dtypes.bfloat16 if name == "bfloat16" else name for name in names]
    arrays = [np.array([[0, 1, 100]]).astype(each) for each in types]
    for result, array in zip(program(*arrays, np.float32(2.5)), arrays, strict=False):
        np.testing.assert_array_equal(result, array.repeat(2, 0), strict=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, b: (a,), r"expected 2 arguments, got 1; the signature is \(a: f32\[d0,96\]"),
        (lambda a, b: (a, b, b), "expected 2 arguments, got 3"),
        (lambda a, b: (a, b.float()), r"argument 1 \(b\) has the wrong dtype: expected f16"),
        (lambda a, b: (a.numpy().astype(complex), b), "convert it from complex128 to float32"),
        (lambda a, b: (a[0], b), r"argument 0 \(a\) has rank 1, not 2"),
        (lambda a, b: (a[:, :95], b), r"dimension 1: expected f32\[d0,96\], got f32\[300,95\]"),
        (lambda a, b: (a.tolist(), b), "must be a numpy array or a torch tensor, got list"),
        (lambda a, b: (a.to_sparse(), b), "dense tensors on the CPU"),
        (lambda a, b: (a.to("meta"), b), "dense tensors on the CPU"),
    ],
)
def test_wrong_arguments_are_named_and_do_no_harm(program, operands, spoil, message):
    program(*operands)
    with pytest.raises(rt.ArgumentError, match=message):
        program(*spoil(*operands))
    assert_product(program(*operands), *operands)


def test_an_unexpected_keyword_is_named(program, operands):
    with pytest.raises(rt.ArgumentError, match=r"keyword arguments \[\], got \['c'\]"):
        program(*operands, c=operands[1])


@pytest.mark.slow
def test_an_argument_goes_by_position_or_by_keyword_however_it_was_compiled(assorted):
    program, (x, scale, shift) = assorted["keywords"], torch.randn(3, 3)
    expected = x * scale + shift + 1
    torch.testing.assert_close(program(x, scale, shift, last=1), expected)
    torch.testing.assert_close(program(last=1, shift=shift, x=x, scale=scale), expected)
    with pytest.raises(rt.ArgumentError, match="scale is given by position and by keyword"):
        program(x, scale, scale=scale, shift=shift, last=1)
    with pytest.raises(rt.ArgumentError, match="expected the keyword arguments"):
        program(x, scale, shift, 1)


@pytest.mark.slow
def test_a_returned_argument_keeps_its_memory(assorted):
    program = assorted["identity"]
    results = [program(np.arange(1 << 21, dtype=np.float32)[::2] * n) for n in range(4)]
    gc.collect()
    assert [result[5] for result in results] == [0, 10, 20, 30]


def test_a_call_past_the_limit_is_refused(program, operands):
    rows = torch.ones(1, 96).expand(2**25, 96)
    with pytest.raises(rt.ArgumentError, match="3,221,225,472 elements, and the limit is"):
        program(rows, operands[1])


@pytest.mark.slow
def test_a_tensor_inside_the_program_counts_too(assorted):
    program = assorted["large_inside"]
    with pytest.raises(rt.ArgumentError, match="2,500,000,000 elements"):
        program(torch.ones(50_000))


def test_a_call_too_large_for_memory_is_refused(program, operands, monkeypatch):
    assert limits.available_bytes() > 0
    monkeypatch.setattr(limits, "available_bytes", lambda: 1e9)
    with pytest.raises(rt.RunError, match=r"needs at least 7.0 GB of memory, and 1.0 GB"):
        program(torch.ones(1, 96).expand(10**7, 96), operands[1])
    assert_product(program(*operands), *operands)


def test_the_tightest_control_group_bounds_the_memory(tmp_path, monkeypatch):
    groups = {
        "top": {"memory.max": "max\n"},
        "service": {"memory.max": "9000\n", "memory.stat": "anon 1000\nanon_thp 5\n"},
        "version1": {"memory.limit_in_bytes": "7000\n", "memory.stat": "rss 9\ntotal_rss 2000\n"},
    }
    folders = []
    monkeypatch.setattr(limits, "control_groups", lambda _: folders)
    for name, files in groups.items():
        (folder := tmp_path / name).mkdir()
        for file, text in files.items():
            (folder / file).write_text(text)
    for name, room in (("service", 8000), ("top", 8000), ("version1", 5000)):
        folders.append(tmp_path / name)
        assert limits.available_bytes() == room
