"""Several entry points in one program, against the same calls of the eager model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tilewright as tw
from quantized_models import error_of
from support import DYNAMIC, exhaustive

pytestmark = pytest.mark.slow

ROWS = ({0: DYNAMIC},)


class Memory(nn.Module):
    """`encode` binds `summary` anew and never reads it. Only `encode` writes `notes`."""

    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(32, 32), nn.Linear(32, 5)
        self.register_buffer("notes", torch.zeros(2, 6, 32))
        self.register_buffer("steps", torch.ones(()))
        self.summary = torch.zeros(32)
        self.requires_grad_(False)

    def encode(self, x, at):
        hidden = self.shared(x).relu()
        self.summary = hidden.mean(0)
        for layer in range(2):
            self.notes[layer].index_copy_(0, at, hidden[:1] + layer)
        return hidden

    def decode(self, x):
        self.steps += 1
        return self.head(self.shared(x) + self.summary + self.notes[1].sum(0)) * self.steps

    def entries(self):
        x, at = torch.ones(3, 32), torch.tensor([0])
        return {
            "encode": tw.Entry(self.encode, (x,), {"at": at}, {"x": ROWS[0], "at": None}),
            "decode": tw.Entry(self.decode, (x,), dynamic_shapes=ROWS),
        }


def calls():
    x, at = torch.randn(7, 32), torch.tensor([4])
    return [("decode", (x[:1],)), ("encode", (x, at)), ("decode", (x[:2],)), ("decode", (x,))]


def assert_like_eager(program, model):
    model = copy.deepcopy(model)
    for name, args in calls():
        torch.testing.assert_close(program[name](*args), getattr(model, name)(*args))


@pytest.fixture(scope="module")
def compiled():
    model = Memory()
    return tw.compile(model.entries()), model


def test_entries_share_their_state_until_a_reset(compiled):
    program, model = compiled
    for each in (program, program["encode"]):
        each.reset()
        assert_like_eager(program, model)
    names = {spec.name for spec in program["decode"].signature.state}
    assert names == {"notes[0]", "notes[1]", "steps", "summary"}
    assert len(program["encode"].manifest.state_in_place) == 2


def test_an_entry_copies_no_state_that_it_only_reads(compiled):
    with tw.trace() as trace:
        compiled[0]["decode"](torch.ones(2, 32))
    copies = [each.bytes for each in trace.events if each.command.name == "COPY"]
    assert copies in ([], [4])
    assert "Memory.decode" in str(trace)


def test_a_file_and_a_pickle_keep_all_entries(compiled, tmp_path):
    program, model = compiled
    program.reset()
    program.save(tmp_path / "memory.vmfb")
    assert_like_eager(tw.load(tmp_path / "memory.vmfb"), model)
    program["encode"](x := torch.randn(2, 32), at=torch.tensor([1]))
    decode = pickle.loads(pickle.dumps(program["decode"]))
    torch.testing.assert_close(decode(x), program["decode"](x))
    assert decode.entries == ("encode", "decode")


def test_a_call_must_name_its_entry_and_fit_it(compiled):
    program, x = compiled[0], torch.ones(2, 32)
    with pytest.raises(tw.UsageError, match=r"call one, as in program\['encode'\]"):
        program(x)
    with pytest.raises(tw.UsageError, match="no entry point 'main'; it has encode, decode"):
        program["main"]
    with pytest.raises(tw.ArgumentError, match=r"expected the keyword arguments \['at'\]"):
        program["encode"](x)


def test_the_only_entry_and_main_need_no_name():
    x = torch.randn(3)
    entries = {"same": tw.Entry(torch.clone, (x,))}
    assert torch.equal(tw.compile(entries)(x), x)
    program = tw.compile(entries | {"main": tw.Entry(lambda x: x[1:], (x,))})
    assert torch.equal(program(x), x[1:]) and torch.equal(program["same"](x), x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "int8"},
        {"weights": "int4"},
        *exhaustive({"precision": "bf16"}),
    ],
)
@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
def test_a_weight_is_stored_once_whatever_each_entry_does_with_it(options):
    """Alone, the first would merge its two layers, and the second would fold its factor."""
    left, right = (nn.Linear(256, 256, bias=False).requires_grad_(False) for _ in range(2))
    many, one = torch.randn(300, 256), torch.randn(1, 256)
    entries = {
        "both": tw.Entry(lambda x: torch.cat([left(x), right(x)], 1), (many,)),
        "left": tw.Entry(lambda x: left(x) * 3, (one,)),
    }
    program = tw.compile(entries, **options)
    assert sum(each.bytes > 256 * 256 / 4 for each in program.manifest.weights) == 2
    for name, entry in entries.items():
        error = error_of(program[name](*entry.args), entry.model(*entry.args))
        assert error < (0.15 if options else 1e-5)


@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
def test_a_calibration_example_calls_the_entries_in_turn():
    model, options = Memory(), {"precision": "int8", "exclude": ["head"]}
    program = tw.compile(model.entries(), calibration=[calls() for _ in range(8)], **options)
    assert [x.module for x in program.manifest.layers if x.error] == ["shared", "shared"]
    assert sum(each.type.endswith("xi8>") for each in program.manifest.weights) == 1
    for name, args in calls():
        assert error_of(program[name](*args), getattr(model, name)(*args)) < 0.05
    with pytest.raises(tw.UsageError, match="example 0: expected the entry points to call"):
        tw.compile(model.entries(), calibration=[(torch.ones(3, 32),)], **options)


@pytest.mark.parametrize("place", [None, *exhaustive({"head": "host"})])
def test_entries_on_a_gpu(gpu, place):
    model = Memory()
    assert_like_eager(tw.compile(model.entries(), target=gpu, place=place), model)


def test_what_one_entry_leaves_for_another_must_be_a_tensor():
    class Lazy(nn.Module):
        memory = None

        def encode(self, x):
            self.memory = x * 2
            return x

        def decode(self, x):
            return x if self.memory is None else x + self.memory

    model, x = Lazy(), torch.ones(3)
    with pytest.raises(tw.CompileError, match="memory', and another entry point might differ"):
        tw.compile({name: tw.Entry(getattr(model, name), (x,)) for name in ("encode", "decode")})
    assert model.memory is None


def test_a_view_of_another_entrys_state_is_refused():
    whole, x = torch.zeros(4), torch.ones(4)
    part = whole[:2]
    entries = {"write": tw.Entry(lambda x: whole.add_(x), (x,)), "read": tw.Entry(lambda: part + 1)}
    with pytest.raises(tw.CompileError, match="'whole', which shares memory with 'part'"):
        tw.compile(entries)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, "needs an entry point"),
        ({"my entry": tw.Entry(abs)}, "cannot name an entry point"),
        ({"initial_state": tw.Entry(abs)}, "is reserved"),
        ({"encode": abs}, r"expected Entry\(model, args\) for 'encode'"),
    ],
)
def test_wrong_entries_are_refused(entries, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.compile(entries)
