"""`as_strided` sees the memory that eager PyTorch would have."""

import pytest
import torch

import tilewright as tw
from support import DYNAMIC
from together import compiled

pytestmark = pytest.mark.slow


def written(x):
    y = x.T + 1
    y.as_strided((3,), (5,), 1).mul_(10)
    return y


def of_views(x):
    y, image = x * 2, x.view(1, 2, 3, -1).contiguous(memory_format=torch.channels_last) + 1
    return (
        y.T.as_strided((3, 3), (2, 1)),
        (x.T + 1).as_strided((4, 2), (1, 5), 3),
        y[1:, ::2].as_strided((2, 4), (4, 1)),
        y.split(2, 1)[1].as_strided((5,), (3,), 0),
        image.as_strided((6, 2), (3, 1)),
        written(x),
    )


@compiled(lambda: tw.Entry(of_views, (torch.ones(6, 4),)))
def test_views_and_permuted_intermediates(program):
    torch.testing.assert_close(program(x := torch.randn(6, 4)), of_views(x))


def windows(x):
    return x.T.exp().as_strided((x.shape[0] - 1, 8), (4, 1))


@compiled(lambda: tw.Entry(windows, (torch.ones(6, 4),), None, ({0: DYNAMIC},)))
def test_windows_over_a_dynamic_intermediate(program):
    torch.testing.assert_close(program(x := torch.randn(9, 4)), windows(x))


def test_an_argument_that_is_not_contiguous_is_refused():
    with pytest.raises(tw.CompileError, match="owns its memory is not contiguous"):
        tw.compile(lambda x: x.as_strided((2,), (1,)), (torch.randn(3, 4).T,))
