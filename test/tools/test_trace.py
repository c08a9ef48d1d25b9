"""`run --trace` and `tw.trace`."""

import json
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright_runtime
from gpu_models import Stack
from support import DYNAMIC, ROOT
from tilewright_runtime.backends.iree.profiling import drivers, sessions
from tilewright_runtime.backends.iree.profiling.naming import name_launches
from tilewright_runtime.system.cpu import host_architecture
from tilewright_runtime.system.threads import usable_threads
from tilewright_runtime.tracing import log

pytestmark = pytest.mark.slow


class TwoLayers(nn.Module):
    """Its two layers share a kernel."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.second(self.first(x)).softmax(-1), x + 1


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def layers(request):
    target = "host" if request.param == "cpu" else request.getfixturevalue("vulkan")
    return request.param, tw.compile(
        TwoLayers(), (torch.ones(5, 64),), None, ({0: DYNAMIC},), target
    )


def of(trace, command, call=None):
    return [x for x in trace.events if x.command == command and call in (None, x.call)]


def test_two_calls_move_the_weights_once(layers, tilewright):
    device, program = layers
    program.save("layers.vmfb")
    line = "run layers.vmfb --input 100x64xf32 --repeat 2 --trace --trace-json trace.json"
    printed = tilewright(line).out.partition("\ncommand ")[2]
    lines = [each.split() for each in printed.splitlines()[1:]]
    counts, launches = Counter(each[0] for each in lines), len(program.manifest.dispatches)
    once = [each for each in lines if each[0] == "TRANSFER_HOST_TO_DEVICE_ONCE"]
    assert [each[1:4] for each in once] == [[device, "weights", f"{2 * 65 * 64 * 4:,}"]]
    assert ["TRANSFER_HOST_TO_DEVICE_ALWAYS", device, "x", "25,600"] in [x[:4] for x in lines]
    assert counts["TRANSFER_HOST_TO_DEVICE_ALWAYS"] == counts["END"] == 2
    assert (counts["LAUNCH"], counts["TRANSFER_DEVICE_TO_HOST"]) == (2 * launches, 4)
    assert counts["ON_DEVICE"] and counts["DEALLOC"] >= 4
    assert counts["BARRIER"] or (device == "cpu" and usable_threads() == 1)
    assert {each[-1] for each in lines if each[0] == "DEALLOC"} == (
        {"freed", "persisted"} if device == "cpu" else {"freed"}
    )
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = [each for each in events if each.get("cat") == "LAUNCH"]
    assert len(spans) == 2 * launches and all(x["ph"] == "X" and x["dur"] > 0 for x in spans)


def test_launches_lie_inside_their_call_and_name_their_own_dispatch(layers):
    _, program = layers
    x = torch.randn(9, 64)
    with tw.trace() as trace:
        traced = program(x)
    torch.testing.assert_close(traced, program(x), rtol=0, atol=0)
    (end,), launches = of(trace, "END"), of(trace, "LAUNCH")
    assert all(end.start <= each.start < each.end <= end.end for each in launches)
    assert sorted(x.dispatch for x in launches) == list(range(len(program.manifest.dispatches)))
    products = [each for each in launches if "mmt4d" in each.name]
    assert [each.note for each in products] == ["first", "second"]
    assert {each.bytes for each in products} == {(65 + 2 * 9) * 64 * 4}
    plan = program.manifest.memory
    reordered = replace(program.manifest, memory=replace(plan, launches=plan.launches[::-1]))
    renamed = name_launches(products, reordered, program.amounts([x]))
    assert [each.note for each in renamed] == ["second", "first"]


@pytest.fixture(scope="module")
def small():
    def loop(x):
        return torch._higher_order_ops.map(lambda row: row.exp(), x)

    entries = {
        "loop": tw.Entry(loop, (torch.ones(9, 3),), None, ({0: DYNAMIC},)),
        "neg": tw.Entry(torch.neg, (torch.ones(100, 100),)),
    }
    return tw.compile(entries)


def test_it_records_what_ran_and_not_the_plan(small):
    """The plan has one dispatch for the loop, whose rounds depend on the length."""
    program = small["loop"]
    with tw.trace() as trace:
        program(torch.randn(4, 3))
        program(torch.randn(10, 3))
    assert len(of(trace, "LAUNCH", 2)) - len(of(trace, "LAUNCH", 1)) == 10 - 4


def test_it_tells_an_argument_that_is_copied_from_one_that_is_not(small):
    program = small["neg"]
    aligned = tilewright_runtime.aligned_empty((100, 100), np.float32)
    with tw.trace() as trace:
        program(aligned)
        program(aligned.T)
    notes = [each.note for each in of(trace, "TRANSFER_HOST_TO_DEVICE_ALWAYS")]
    assert notes == ["read in place, not copied", ""]
    assert [each.name for each in of(trace, "ALLOC", 2)] == ["arg0", "results"]
    assert len(of(trace, "LAUNCH", 1)) == 1 and not trace.notes


def test_tensors_that_stay_on_the_device_are_not_moved(layers):
    device, program = layers
    if device == "cpu":
        pytest.skip("the CPU has no tensors of its own")
    x = program.to_device(torch.ones(3, 64))
    with tw.trace() as trace:
        program.on_device(x)
    assert not [each for each in trace.events if each.command.startswith("TRANSFER")]
    assert [x.name for x in of(trace, "ON_DEVICE")] == ["x", "weights", "result0", "result1"]
    assert ("results", "persisted") in [(x.name, x.note) for x in of(trace, "DEALLOC")]


def test_a_split_program_shows_its_state_its_transfers_and_a_failure(vulkan):
    tokens = torch.arange(3)
    program = tw.compile(Stack(), (tokens,), target=vulkan, place={"embed": "host"})
    with tw.trace() as trace:
        program(tokens)
        with pytest.raises(tw.RunError):
            program(tokens + 50)
    assert {x.device for x in of(trace, "TRANSFER_HOST_TO_DEVICE_ONCE")} == {"cpu", "gpu"}
    assert {x.device for x in of(trace, "LAUNCH", 1)} == {"cpu", "gpu"}
    assert ("state", 4 * 32 * 4) in [(x.name, x.bytes) for x in of(trace, "ON_DEVICE", 1)]
    moved = [(x.name, x.bytes) for x in of(trace, "TRANSFER_HOST_TO_DEVICE_ALWAYS", 1)]
    assert ("intermediate", 3 * 32 * 4) in moved
    assert "out of range" in of(trace, "END")[1].note
    assert "do not record the memory that transfers" in str(trace)


def test_a_driver_that_records_nothing_is_named(layers):
    device, program = layers
    if device == "cpu":
        pytest.skip("the CPU's drivers all record")
    with mock.patch.object(drivers, "VULKAN", "another"), tw.trace() as trace:
        program(torch.ones(3, 64))
    assert [each.name for each in of(trace, "LAUNCH")] == ["main"]
    assert "driver records no commands" in str(trace)


def test_nothing_is_recorded_outside_the_block_or_for_other_threads(layers):
    _, program = layers
    x = torch.ones(3, 64)
    with tw.trace() as trace:
        program(x)
        with mock.patch.object(sessions, "profiled") as profiled:
            (other := threading.Thread(target=program, args=[x])).start()
            other.join()
    with mock.patch.object(log.EventLog, "__init__") as logged:
        program(x)
    assert len(of(trace, "END")) == 1 and not profiled.called and not logged.called


def test_an_old_file_is_traced_and_timed_but_has_no_counts(tilewright):
    file = f"{ROOT}/test/fixtures/format2-{host_architecture()}.vmfb"
    inputs = "--input 1xi64 --input 1x2xf32"
    assert "LAUNCH" in tilewright(f"run {file} {inputs} --trace").out
    assert "compile it again" in tilewright(f"bench {file} {inputs} --seconds 0.01").out
    assert "compile it again" in tilewright(f"inspect {file}").out
    assert "compile it again" in tilewright(f"profile {file} {inputs}", 2).err
