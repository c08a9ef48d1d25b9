"""Models that are split over the CPU and Vulkan."""

import copy

import pytest
import torch

import tilewright as tw
from gpu_models import Stack
from support import DYNAMIC, assert_like_module, exhaustive, manifest

TOKENS = torch.tensor([3, 49, 0, 7, 7])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "place", "threads", "devices"),
    [
        ("vulkan", {"embed": "host"}, None, "cpu gpu gpu"),
        *exhaustive(
            ("host", ["layers.*=vulkan", "layers.0=host", "h?ad=vulkan"], 1, "cpu cpu gpu")
        ),
    ],
)
def test_a_split_model_is_like_eager(target, place, threads, devices, vulkan):
    model = Stack()
    program = tw.compile(
        copy.deepcopy(model), (TOKENS,), None, ({0: DYNAMIC},), target, place=place, threads=threads
    )
    described = manifest(program)
    assert described.target and described.gpu
    homes = {(x.device, "packed" in x.name, x.name.split(".")[0]) for x in described.weights}
    embed, layer, head = devices.split()
    assert {(embed, False, "embed"), (layer, True, "layers"), (head, True, "embed")} <= homes
    for tokens in (TOKENS, TOKENS[:0], TOKENS[:1], TOKENS):
        assert_like_module(program, model, tokens)
        with pytest.raises(tw.RunError, match="out of"):
            program(torch.tensor([50]))
    on_device = program.on_device(program.to_device(TOKENS))
    torch.testing.assert_close(on_device.torch(), model(TOKENS).detach())


class Passing(torch.nn.Module):
    """Between its layers, it does nothing that the compiler keeps but a reshape."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).T.T[None]
        return self.second(hidden)[0], x + 1


@pytest.mark.slow
def test_a_tensor_makes_no_round_trip(vulkan):
    model, x = Passing(), torch.randn(5, 8)
    place = {"first": "host", "second": "host"}
    program = tw.compile(model, (x,), None, ({0: DYNAMIC},), vulkan, place=place)
    assert_like_module(program, model, x)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.first(x)

    def other(self, x):
        return self.second(x)


@pytest.mark.slow
def test_entries_on_two_devices_each_have_their_tied_weight(vulkan):
    model, x = Tied(), torch.randn(5, 8)
    entries = {name: tw.Entry(getattr(model, name), (x,)) for name in ("forward", "other")}
    program = tw.compile(entries, target=vulkan, place={"first": "host"})
    for name in entries:
        assert_like_module(program[name], getattr(model, name), x)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"embedding": "vulkan:ada"}, "'embedding' matches no submodule.*did you mean 'embed'"),
        (["layers"], "expected PATTERN=TARGET"),
        ({"head": "vulcan"}, "unknown target 'vulcan'; did you mean 'vulkan'"),
        ({"head": "cuda:sm_86", "embed": "hip:gfx942"}, "one CPU and one GPU at most"),
    ],
)
def test_a_wrong_rule_is_refused(place, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.compile(Stack(), (TOKENS,), place=place)


def test_a_function_has_nothing_to_place():
    with pytest.raises(tw.UsageError, match="runs no submodules"):
        tw.compile(torch.neg, (TOKENS,), place={"*": "vulkan:ada"})
