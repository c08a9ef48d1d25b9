"""Extracts a model's distinct kernels as tuning tasks, each with the operands to run it alone."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.analysis.costs.sizes import Sizes, sizes_by_entry
from tilewright.analysis.dispatches import dispatch_calls
from tilewright.analysis.module_devices import copy_device
from tilewright.codegen.kinds import kind_of, spaces_of
from tilewright.codegen.spaces.space import Setting, Space
from tilewright.core import weight_table
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import is_tensor
from tilewright.targets import Targets
from tilewright.toolchain.resolve_targets import host_l2_bytes
from tilewright.tuning.harness import Buffer, Harness
from tilewright.weights.constants import Constants
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import CPU, Manifest

# A kernel with a smaller share of the model's time is not tuned, since no gain would show.
_LEAST_SHARE = 0.002
# A harness should run this long, so that the time to wake the threads does not matter.
_HARNESS_SECONDS, _MOST_LAUNCHES = 0.002, 16
# In the model, weights and what another core wrote are not in a core's private caches. To mimic
# that, a harness cycles through this many bytes of copies of its operands.
_COLD_BYTES = 8 << 20


@dataclass(frozen=True)
class Task:
    space: Space[Any]
    setting: Setting
    harness: Harness
    dispatches: list[int]
    """The indices in the manifest of the dispatches that run this kernel."""
    seconds: float
    """The total time of those dispatches in one call of the model."""
    operations: int
    """The number of arithmetic operations in one dispatch."""


@dataclass(frozen=True)
class Extraction:
    unit: Unit
    """The model's IR after the stage `dispatch`."""
    manifest: Manifest
    """The manifest of the program that is built from `unit`."""
    amounts: Amounts
    seconds: Mapping[int, float]
    """The measured time of each dispatch, by its index in the manifest."""
    workers: int
    folder: Path

    def tasks(self) -> list[Task]:
        """Returns the tasks, slowest first. A kernel that runs at several sizes is tuned at the
        size that takes the most time."""
        (sizes,), by_name = sizes_by_entry(self.unit).values(), defaultdict[str, list[int]](list)
        for number, dispatch in enumerate(self.manifest.dispatches):
            by_name[dispatch.name].append(number)
        (target,), found = Targets.of(self.unit.op).cpus, defaultdict[str, list[_Call]](list)
        for call, function in dispatch_calls(self.unit):
            # Equal functions share the kernel that is named after the first.
            if not (numbers := by_name.pop(ops.symbol_name(function), None)):
                continue
            sizes.enter(function, call.operands)
            extents = kind_of(function).on_cpu(function, target.cpu, 0).workload
            workload = [self.amounts(str(sizes.of_extent(each))) or 0 for each in extents]
            setting = Setting(workload, self.workers, host_l2_bytes())
            for position, space in enumerate(
                spaces_of(function, target.cpu) if all(workload) else []
            ):
                if space.serves(setting):
                    seconds = sum(self.seconds.get(each, 0) for each in numbers)
                    found[space.workload].append(
                        _Call(call, function, space, position, setting, numbers, seconds)
                    )
        tasks = (self._task(calls, sizes) for calls in found.values())
        return sorted(filter(None, tasks), key=lambda each: -each.seconds)

    def _task(self, calls: Sequence["_Call"], sizes: Sizes) -> Task | None:
        chosen, seconds = max(calls, key=lambda x: x.seconds), sum(x.seconds for x in calls)
        if not seconds or seconds < _LEAST_SHARE * sum(self.seconds.values()):
            return None
        (folder := self.folder / ops.symbol_name(chosen.function)[-100:]).mkdir()
        operands = [self._operand(x, sizes, folder) for x in chosen.call.operands]
        results = [self._buffer(each, sizes) for each in chosen.call.results]
        if None in operands or None in results:
            return None
        own = sum(each.nbytes for each in operands if isinstance(each, Buffer)) or 1
        copies = min(math.ceil(min(_COLD_BYTES, self._bytes_read) / own) or 1, _MOST_LAUNCHES)
        warm = math.ceil(_HARNESS_SECONDS * len(chosen.numbers) / chosen.seconds)
        launches = min(max(copies, warm), _MOST_LAUNCHES)
        self._write_function(chosen.function, source := folder / "kernel.mlir")
        harness = Harness(
            source,
            chosen.position,
            [each for each in operands if each is not None],
            list(filter(None, results)),
            launches,
            copies,
        )
        work = self.manifest.dispatches[chosen.numbers[0]].work
        operations = (self.amounts(work.operations) if work else 0) or 0
        numbers = [number for each in calls for number in each.numbers]
        return Task(chosen.space, chosen.setting, harness, numbers, seconds, operations)

    @cached_property
    def _constants(self) -> Constants:
        return Constants(self.unit)

    @cached_property
    def _bytes_read(self) -> int:
        """An upper bound on the bytes that a call of the model reads. A small model finds all its
        operands in cache, and so should its harnesses."""
        works = (each.work for each in self.manifest.dispatches)
        return sum(self.amounts(each.bytes) or 0 for each in works)

    def _operand(self, value: ir.Value, sizes: Sizes, folder: Path) -> Buffer | int | None:
        """Describes an operand for the harness, or returns None if its size depends on the data."""
        if not is_tensor(value):
            is_size = isinstance(value.type, ir.IndexType)
            return self.amounts(str(sizes.of_index(value))) if is_size else 1
        if value not in self._constants:
            return self._buffer(value, sizes)
        values = self._constants.values(value)
        np.save(
            path := folder / f"{len(list(folder.iterdir()))}.npy", weight_table.as_bytes(values)
        )
        return Buffer(str(tensors.element_type(value)), values.size, path)

    def _buffer(self, tensor: ir.Value, sizes: Sizes) -> Buffer | None:
        count, element = self.amounts(str(sizes.elements(tensor))), tensors.element_type(tensor)
        return Buffer(str(element), count) if count and str(element) in DTYPES else None

    def _write_function(self, function: ir.Operation, path: Path) -> None:
        apart = Unit(ir.Module.create())
        Targets.of(self.unit.op).record(apart.op)
        copy_device(self.unit.op, apart.op, CPU)
        with ir.InsertionPoint(apart.module.body):
            function.clone()
        apart.write(path)


@dataclass(frozen=True)
class _Call:
    call: ir.Operation
    function: ir.Operation
    space: Space[Any]
    position: int
    setting: Setting
    numbers: list[int]
    seconds: float
