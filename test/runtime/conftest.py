import pytest
import torch

import tilewright as tw
from support import DYNAMIC
from tilewright_runtime.dtypes import DTYPES


@pytest.fixture(scope="session")
def product_file(made_once):
    """`a @ b.T` for a: f32[rows,96] and b: f16[80,96]."""

    def fill(folder):
        examples = torch.empty(4, 96), torch.empty(80, 96, dtype=torch.float16)
        program = tw.compile(lambda a, b: a @ b.float().T, examples, None, ({0: DYNAMIC}, None))
        program.save(folder / "product.vmfb")

    return made_once("runtime-product", fill) / "product.vmfb"


@pytest.fixture
def operands():
    return torch.randn(300, 96), torch.randn(80, 96).half()


def _with_keywords(x, scale, shift, unused=None, last=0):
    return x * scale + shift + last


def _scale_in_place(target, factor):
    target.mul_(factor)
    return target, (factor * 2).bfloat16(), factor.argmax()


@pytest.fixture
def assorted(made_once):
    """A newly loaded program whose entry points are the small functions that single tests need."""

    def fill(folder):
        x, y, z = (torch.ones(3) for _ in range(3))
        free = {"dynamic_shapes": ({0: DYNAMIC},)}
        typed = [torch.ones(1, 3).to(getattr(torch, each.numpy.name)) for each in DTYPES.values()]
        entries = {
            "every_type": tw.Entry(lambda *xs: [x.expand(2, 3) for x in xs], (*typed, x.sum())),
            "keywords": tw.Entry(_with_keywords, (x,), {"last": 1, "shift": y, "scale": z}),
            "identity": tw.Entry(lambda x: x, (torch.empty(1 << 20),)),
            "large_inside": tw.Entry(lambda x: (x[:, None] * x).softmax(0).sum(), (x,), **free),
            "outer": tw.Entry(lambda x: x[:, None] * x, (x,), **free),
            "scale_in_place": tw.Entry(_scale_in_place, (x, y)),
            "add_in_place": tw.Entry(lambda a, b: (a.add_(1), b.add_(2)), (x, y)),
        }
        tw.compile(entries).save(folder / "assorted.vmfb")

    return tw.load(made_once("runtime-assorted", fill) / "assorted.vmfb")
