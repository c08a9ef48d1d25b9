import pytest
import torch

import tilewright as tw
from support import DYNAMIC


@pytest.fixture(scope="session")
def product_file(tmp_path_factory):
    """`a @ b.T` for a: f32[rows,96] and b: f16[80,96]."""
    path = tmp_path_factory.mktemp("programs") / "product.vmfb"
    examples = torch.empty(4, 96), torch.empty(80, 96, dtype=torch.float16)
    tw.compile(lambda a, b: a @ b.float().T, examples, None, ({0: DYNAMIC}, None)).save(path)
    return path


@pytest.fixture
def operands():
    return torch.randn(300, 96), torch.randn(80, 96).half()
