"""The programs of `cases.py` give eager PyTorch's answer, or are refused where they may be."""

import pytest
import torch
from cases import CASES
from torch.utils._pytree import tree_leaves

import tilewright as tw


def storages(values):
    tensors = [each for each in tree_leaves(values) if torch.is_tensor(each) and each.numel()]
    addresses = [each.data_ptr() for each in tensors]
    return [addresses.index(each) for each in addresses]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    model, example, dynamic_shapes, further = CASES[name]()
    eager, eager_example, _, eager_further = CASES[name]()
    program = tw.compile(model, example, dynamic_shapes=dynamic_shapes)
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
