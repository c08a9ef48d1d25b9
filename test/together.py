"""Compiles the cases of a parametrized test as the entry points of one program.

A compile has a fixed cost, which the cases then share. Each is still a pytest case of its own:

    @pytest.mark.parametrize("target", ["host", "x86-64-v3"])
    @pytest.mark.parametrize("name", FUNCTIONS)
    def test_function(name, target, together):
        def entry(name):
            return tw.Entry(FUNCTIONS[name], (torch.randn(5, 7),))

        program = together(entry, target=target).check()
        assert kinds(program) == ["elementwise"]

The parameters of `entry` name those of the test that vary inside a program, and `entry` must not
close over them. The test's other parameters tell its programs apart, so here each target has one.

Different tests of one file share a program, for the host and with the default options, if they
carry their entries in a mark. The function in the mark takes parameters of the test by name too:

    @compiled(lambda: example(torch.matmul, (5, 7), (7, 9)))
    def test_product(case):
        assert kinds(case.check()) == ["mmt4d"]

A program holds only the cases that are selected, so `-k` compiles a case alone. One worker builds
it for all. Cases must not share a weight, which would be compiled differently, or any state.
"""

import hashlib
import inspect
import traceback
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tilewright as tw
from support import assert_like_eager, assert_like_module, fenced
from tilewright_runtime.format.artifact import Artifact

# A search with hundreds of seeds gets several programs, which workers can build side by side.
_MOST_ENTRIES = 64

compiled = pytest.mark.compiled.with_args


def example(model, *args, dynamic=None):
    """Returns a `tw.Entry`. An argument that is a tuple is the shape of a random f32 tensor."""
    args = tuple(torch.randn(each) if isinstance(each, tuple) else each for each in args)
    return tw.Entry(model, args, None, dynamic)


@dataclass(frozen=True)
class Case:
    """One entry point of a compiled program, with the `tw.Entry` that it was compiled from."""

    program: tw.Program
    entry: tw.Entry

    def check(self):
        """Compares with eager PyTorch in float64 on the examples, and returns the program."""
        args, kwargs = tree_map_only(torch.Tensor, fenced, (self.entry.args, self.entry.kwargs))
        assert_like_eager(self.program, self.entry.model, *args, **kwargs or {})
        return self.program

    def check_module(self, tolerance=1e-5):
        """Does as `check` for a model with f32 weights of its own, which cannot run in float64."""
        assert_like_module(self.program, self.entry.model, *self.entry.args, tolerance=tolerance)
        return self.program


class Together:
    """The value of the fixture `together`."""

    def __init__(self, item, made_once, loaded):
        self._item, self._made_once, self._loaded, self._calls = item, made_once, loaded, 0

    def __call__(self, entry, **options):
        """Returns the running test's `Case`. The options are those of `tw.compile`."""
        test, varying = self._item.nodeid.partition("[")[0], inspect.signature(entry).parameters

        def fixed(item):
            return {
                name: value if isinstance(value, str | int | float) else id(value)
                for name, value in _parameters(item).items()
                if name not in varying
            }

        cases = (x for x in self._item.session.items if x.nodeid.partition("[")[0] == test)
        return self._case({x: entry for x in cases if fixed(x) == fixed(self._item)}, options)

    def marked(self):
        """Returns the `Case` of a test that is marked `compiled`."""
        items = (each for each in self._item.session.items if each.path == self._item.path)
        marks = {each: each.get_closest_marker("compiled") for each in items}
        return self._case({item: mark.args[0] for item, mark in marks.items() if mark}, {})

    def _case(self, entries, options):
        """Builds or finds the program. `entries` maps each of its tests to an entry's function."""
        first = list(entries).index(self._item) // _MOST_ENTRIES * _MOST_ENTRIES
        items = list(entries)[first : first + _MOST_ENTRIES]
        self._calls += 1
        key = hashlib.sha256(f"{items[0].nodeid} {self._calls}".encode()).hexdigest()[:16]

        def make(item):
            torch.manual_seed(0)  # every worker must draw the same weights
            names = inspect.signature(entries[item]).parameters
            return entries[item](*(_parameters(item)[name] for name in names))

        def fill(folder):
            _compile({f"case{at}": each for at, each in enumerate(items)}, make, folder, options)

        folder, name = self._made_once(f"together-{key}", fill), f"case{items.index(self._item)}"
        if (fault := folder / f"{name}.fault").exists():
            pytest.fail(fault.read_text(), pytrace=False)
        path = alone if (alone := folder / f"{name}.vmfb").exists() else folder / "all.vmfb"
        if path not in self._loaded:
            self._loaded[path] = tw.Program(Artifact(path))
        return Case(self._loaded[path][name], make(self._item))


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _compile(items, make, folder, options):
    """Writes all.vmfb. If that fails, compiles each case alone, so that only the faulty fail."""

    def fault_of(names, stem):
        try:
            entries = {name: make(items[name]) for name in names}
            tw.compile(entries, **options).save(folder / f"{stem}.vmfb")
        except Exception:
            return traceback.format_exc()
        return None

    if (shared := fault_of(items, "all")) is None:
        return
    faults = {name: fault for name in items if (fault := fault_of([name], name))}
    if not faults:
        faults = dict.fromkeys(items, f"Each case compiles alone, but not all together:\n{shared}")
    for name, fault in faults.items():
        (folder / f"{name}.fault").write_text(fault)
