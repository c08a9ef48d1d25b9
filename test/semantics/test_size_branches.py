"""A branch on a size of 1 is never taken wrongly, wherever the model comes from."""

import runpy
import sysconfig

import pytest
import torch
import transformers
from torch.export import Dim

import tilewright as tw
from support import DYNAMIC
from tilewright import pipeline
from tilewright.core.options import Options
from tilewright.frontend.sources import import_model
from tilewright_runtime.format import sizes

CENTRED = "return x - x.mean(0) if x.shape[0] > 1 else x"
EARLY = "rows, _ = x.shape\n        if rows == 1: return x\n        return x - x.mean(0)"
HELPED = "return x * scale(x.size(0))"
PLAIN = "return x.mean(0) if x.dim() > 1 else x"
SOURCE = """import torch
def scale(rows):
    return 2 if rows > 1 else 1
class Net(torch.nn.Module):
    def forward(self, x):
        {}
"""


def accepts(model, *examples, **sizes_of_call):
    """Tells whether the program would take these sizes. It is only imported, which is quick."""
    with pipeline.compilation(Options()):
        (signature,) = import_model(model, *(examples or ((), {}, None))).signatures.values()
    lows = [sizes_of_call[name] >= low for name, (low, _) in signature.ranges.items()]
    return all(lows) and all(sizes.evaluate(each, sizes_of_call) for each in signature.guards)


@pytest.mark.parametrize(
    "body",
    [
        CENTRED,
        "return x * 2 if x.shape[0] - 1 else x",
        "return x * 2 if x.shape[0] > 1.5 else x",
        "return x * 2 if x.shape[0] / 2 > 0.5 else x",
    ],
)
def test_a_branch_in_an_installed_package_refuses_one_row(body):
    scope, file = {}, f"{sysconfig.get_path('purelib')}/package/net.py"
    exec(compile(SOURCE.format(body), file, "exec"), scope)
    examples = (torch.ones(4, 3),), {}, ({0: DYNAMIC},)
    assert not accepts(scope["Net"](), *examples, d0=1)
    assert accepts(scope["Net"](), *examples, d0=2)


def saved(folder, body, rows):
    (source := folder / "net.py").write_text(SOURCE.format(body))
    model = runpy.run_path(source)["Net"]()
    exported = torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=({0: rows},))
    torch.export.save(exported, folder / "net.pt2")
    return folder / "net.pt2"


@pytest.mark.slow
def test_a_branch_in_a_saved_program_refuses_one_row(tmp_path):
    program, x = tw.compile(saved(tmp_path, CENTRED, Dim("rows"))), torch.randn(2, 3)
    torch.testing.assert_close(program(x), x - x.mean(0))
    with pytest.raises(tw.ArgumentError, match="is 1, but must be"):
        program(x[:1])


@pytest.mark.parametrize(
    ("body", "rows", "has_source", "takes_one_row"),
    [
        (EARLY, Dim("rows", min=1), True, False),
        (HELPED, Dim("rows"), True, False),
        (CENTRED, Dim("rows", min=1), False, False),
        (CENTRED, DYNAMIC, True, False),
        (PLAIN, DYNAMIC, False, False),
        (PLAIN, DYNAMIC, True, True),
        (PLAIN, Dim("rows"), False, False),
        (PLAIN, Dim("rows"), True, True),
        (PLAIN, Dim("rows", min=1), False, True),
    ],
)
def test_a_saved_program_takes_one_row_only_if_nothing_speaks_against_it(
    tmp_path, body, rows, has_source, takes_one_row
):
    exported = torch.export.load(saved(tmp_path, body, rows))
    if not has_source:
        (tmp_path / "net.py").unlink()
    assert accepts(exported, d0=1) == takes_one_row


@pytest.mark.slow
def test_a_maximum_with_one_is_not_taken_for_granted():
    function = lambda x: x.sum(0) / max(x.shape[0] - 1, 1)  # noqa: E731
    program = tw.compile(function, (torch.ones(4, 3),), None, ({0: DYNAMIC},))
    for x in map(torch.randn, [(1, 3), (3, 3)]):
        torch.testing.assert_close(program(x), function(x))


@pytest.mark.slow
def test_a_transformer_takes_one_token_and_any_keywords_of_its_tokenizer():
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    model, names = transformers.DistilBertModel(config).eval(), ["input_ids", "token_type_ids"]

    def encoded(*shape):
        tokens = {name: torch.randint(9, shape) for name in names}
        return transformers.BatchEncoding(tokens | {"attention_mask": torch.ones(shape).long()})

    shapes = {name: {0: DYNAMIC, 1: DYNAMIC} for name in encoded(3, 5)}
    program = tw.compile(model, (), encoded(3, 5), shapes)
    for each in (encoded(1, 1), encoded(2, 7)):
        torch.testing.assert_close(program(**each)[0], model(**each)[0])
