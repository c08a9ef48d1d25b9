"""The programs of `cases.py` give eager PyTorch's answer, or are refused where they may be."""

import pytest
import torch
from cases import CASES
from torch.utils._pytree import tree_leaves

import tilewright as tw

WITH_STATE = [
    "mutate_buffer_cache",
    "cache_in_plain_attribute",
    "stream_context_rebound",
    "buffer_two_names",
]


def storages(values):
    tensors = [each for each in tree_leaves(values) if torch.is_tensor(each) and each.numel()]
    addresses = [each.data_ptr() for each in tensors]
    return [addresses.index(each) for each in addresses]


def entry(name):
    model, example, dynamic_shapes, _ = CASES[name]()
    return tw.Entry(model, example, None, dynamic_shapes)


# Every entry point carries the whole of its program's state, so those that have none stay apart.
@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_STATE])
def test_case(name, together):
    check(name, together(entry).program)


@pytest.mark.parametrize("name", WITH_STATE)
def test_case_with_state(name, together):
    check(name, together(entry).program)


def check(name, program):
    _, example, _, further = CASES[name]()
    eager, eager_example, _, eager_further = CASES[name]()
    calls = list(zip([example, *further], [eager_example, *eager_further], strict=True))
    if name.startswith("rejects_") or name == "dyn_broadcast_unit":
        for args in further:
            with pytest.raises(tw.ArgumentError if "index" not in name else tw.RunError):
                program(*args)
        calls = calls[:1]
    for args, eager_args in calls:
        with torch.no_grad():
            ours, theirs = (program(*args), args), (eager(*eager_args), eager_args)
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        assert storages(ours) == storages(theirs)
