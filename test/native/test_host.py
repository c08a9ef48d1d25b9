"""The host's side of a program, as native code."""

import ctypes
import gc
import itertools
import resource
import signal
import sys
from collections import Counter

import numpy as np
import pytest
import torch

import tilewright as tw
from support import DYNAMIC, generators
from tilewright.codegen.host import formulas
from tilewright.core.options import Options
from tilewright.core.unit import new_context
from tilewright.mlir import ir
from tilewright.mlir.procedures import Procedure, return_, word
from tilewright.toolchain.native_code import BASELINES, build_library
from tilewright_runtime.format import sizes
from tilewright_runtime.system.cpu import host_architecture
from tilewright_runtime.system.threads import usable_threads
from tilewright_tools.main import main

pytestmark = pytest.mark.slow

FORMULAS = [
    *("a // b - (a - 9) // b", "(a - 20) % b", "a ** 2 + 2 ** b", "math.floor(a ** 0.5 * b ** -1)"),
    *("a != b and not a < 3 or b >= 7", "max(a, b, 4) * min(a, b)", "a if a % 2 == 0 else -b"),
    *("math.ceil(a / b) + math.trunc(-a / b) + abs(b - a)", "round(a / 2) + round(a * b, -1)"),
    "math.floor(torch._sym_sqrt(torch.sym_float(a)) * 1.7)",
]


def test_formulas_have_the_values_that_they_have_in_python(tmp_path):
    def define():
        for number, formula in enumerate(FORMULAS):

            def body(a, b, formula=formula):
                known = {"a": formulas.real(a), "b": formulas.real(b)}
                return_(formulas.whole(formulas.evaluate(formula, known)))

            Procedure(f"f{number}", body, word, word).export(f"formula{number}")

    with new_context(), ir.Location.unknown():
        code = build_library(define, host_architecture(), BASELINES[host_architecture()], Options())
    (tmp_path / "formulas.so").write_bytes(code)
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(tmp_path / "formulas.so")
    for (number, formula), a, b in itertools.product(enumerate(FORMULAS), range(26), range(1, 9)):
        native = library[f"formula{number}"](ctypes.c_int64(a), ctypes.c_int64(b))
        assert native == sizes.evaluate(formula, {"a": a, "b": b}), (formula, a, b)


def grow_caches(x, *caches):
    caches = [torch.cat([torch.tensor([]), each], 1) for each in caches]
    return [torch.cat([each, x], 1) for each in caches]


SQUARE_FUNCTIONS = {"neg": torch.neg, "gram": lambda x: x @ x.T, "cumsum": lambda x: x.cumsum(0)}
# malloc would map and unmap so many f32 for each call.
MANY = 9 << 20


@pytest.fixture
def assorted(made_once):
    """A function that loads one entry point of a program which several tests share."""

    def fill(folder):
        rows, ones = torch.export.Dim("rows", min=2, max=6), torch.ones
        related = {0: 2 * rows + 1}, {0: rows, 1: torch.export.Dim.AUTO}
        caches = ones(4, 1, 8), *(ones(4, 5, 8) for _ in range(3))
        entries = {name: tw.Entry(each, (ones(8, 8),)) for name, each in SQUARE_FUNCTIONS.items()}
        entries |= {
            "sizes": tw.Entry(
                lambda x, y: (x[1::2], y.view(y.shape[0], -1, 4)),
                (ones(7), ones(3, 8)),
                None,
                related,
            ),
            "large": tw.Entry(lambda x: (x + 1, x[:4] * 2), (torch.empty(MANY),)),
            "caches": tw.Entry(grow_caches, caches, None, (None, *[{1: DYNAMIC}] * 3)),
        }
        tw.compile(entries).save(folder / "assorted.vmfb")

    path = made_once("native-host", fill) / "assorted.vmfb"
    return lambda entry: tw.load(path)[entry]


def test_it_takes_exactly_the_sizes_that_the_signature_does(assorted):
    program = assorted("sizes")
    call, verdicts = program._runner.direct_call("sizes"), Counter()
    for length, count, columns in itertools.product(range(16), range(8), range(13)):
        arguments = np.ones(length, np.float32), np.ones((count, columns), np.float32)
        try:
            fits = program.signature.check(arguments) is not None
        except tw.ArgumentError:
            fits = False
        assert (call(arguments) is not None) == fits, (length, count, columns)
        verdicts[fits] += 1
    assert verdicts[True] >= 10


@pytest.fixture(scope="module")
def chain():
    layer = torch.nn.Linear(256, 256)
    model = torch.nn.Sequential(*[layer, torch.nn.Tanh()] * 24)
    return model, tw.compile(model, (torch.ones(3, 256),), None, ({0: DYNAMIC},))


def test_only_a_dispatch_that_repays_it_wakes_the_pool(chain):
    _, program = chain
    with tw.trace() as trace:
        program(torch.ones(0, 256)[:0])
        program(torch.ones(64, 256))
    barriers = Counter(each.call for each in trace.events if each.command == "BARRIER")
    assert barriers[2] == 24 * (usable_threads() > 1) and not barriers[1]


def test_a_call_leaves_nothing_behind_but_its_results(chain):
    _, program = chain
    x = torch.ones(5, 256)
    for argument in (x, x.numpy(), x.T.contiguous().T):
        program(argument)
        before = [sys.getrefcount(each) for each in (argument, np.dtype(np.float32))]
        for _ in range(50):
            program(argument)
        assert [sys.getrefcount(each) for each in (argument, np.dtype(np.float32))] == before


def test_the_memory_of_a_dropped_result_serves_again_and_that_of_a_kept_one_never(assorted):
    program, x, kept = assorted("large"), np.zeros(MANY, "f4"), []
    for at in range(5):
        x[:2] = at
        kept.append(program(x)[at % 2][:2])
    x[:2] = 0
    faults = []
    for _ in range(8):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        x, _ = program(x)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert min(faults) < 10
    del program
    gc.collect()
    assert (x == 8).all() and [each[1] for each in kept] == [1, 2, 3, 6, 5]


def test_a_signal_stops_a_call_between_two_dispatches(chain):
    model, program = chain
    x = torch.ones(40_000, 256)
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with tw.trace() as trace, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            for _ in range(100):
                program(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
    assert sum(each.command == "LAUNCH" for each in trace.events) % 24
    x = torch.randn(9, 256)
    torch.testing.assert_close(program(x), model(x).detach())


def test_a_call_leaves_the_threads_arithmetic_as_it_was(chain):
    chain[1](torch.ones(2, 256))
    assert sys.float_info.min / len("four") > 0


def test_the_host_code_is_dumped_and_disassembled(tmp_path, capsys):
    program = tw.compile(torch.neg, (torch.ones(2),), dump_dir=tmp_path)
    assert "llvm.func @tw.entry.main" in (tmp_path / "neg.host.mlir").read_text()
    assert "launch.neg_dispatch_1" in (tmp_path / "neg.host.s").read_text()
    program.save(tmp_path / "neg.vmfb")
    assert main(["objdump", str(tmp_path / "neg.vmfb"), "--host"]) == 0
    assert "<entry.main>:" in capsys.readouterr().out


def commands(program, *arguments):
    with tw.trace() as trace:
        results = program(*arguments)
    return results, trace.events


@pytest.mark.parametrize("name", SQUARE_FUNCTIONS)
def test_only_an_argument_that_irees_kernels_read_must_start_a_cache_line(name, assorted):
    program, function, x = assorted(name), SQUARE_FUNCTIONS[name], torch.randn(65)[1:].view(8, 8)
    result, events = commands(program, x)
    torch.testing.assert_close(result, function(x))
    (note,) = (each.note for each in events if each.command == "TRANSFER_HOST_TO_DEVICE_ALWAYS")
    assert ("not copied" in note) == (generators(program)[0] == "tilewright")


def test_a_growing_cache_is_written_once_and_returned_where_it_lies(assorted):
    arguments = torch.randn(4, 1, 8), *torch.randn(3, 4, 5, 8)
    results, events = commands(assorted("caches"), *arguments)
    torch.testing.assert_close(results, grow_caches(*arguments))
    work = Counter(each.command for each in events)
    assert (work["LAUNCH"], work["COPY"]) == (3, 0)
