"""Submits the launches that host code has queued: one by one, or as a CUDA graph.

A launch costs the host a few microseconds, which is longer than a small kernel runs. So a sequence
of dispatches that comes a second time becomes a graph. From then on, only the nodes whose grid or
parameters have changed are patched, and one call of the driver launches all.
"""

import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int64
from typing import NamedTuple

import numpy as np

from tilewright_runtime.backends.cuda.abi import QUEUE_ROWS, Row
from tilewright_runtime.backends.cuda.memory import CudaMemory
from tilewright_runtime.format.manifest import CudaKernel
from tilewright_runtime.gpus.cuda_driver import cu, obtain
from tilewright_runtime.gpus.processes import has_lost_gpus

# Fewer launches than this cost less than comparing, patching and launching a graph.
_LEAST_NODES = 3
# Of the sequences that a program has seen, it remembers the latest so many.
_MAX_SEQUENCES = 64
_MAX_DYNAMIC_SHARED_BYTES = 8
"""A member of CUfunction_attribute."""
_ROW_HEAD = struct.Struct(f"={Row.PARAMETERS:d}q")
_NODE_PARAMETERS = struct.Struct("=Q7I4xQ8x")
"""CUDA_KERNEL_NODE_PARAMS: a function, a grid, a block, shared memory, and the parameters."""


class _Graph(NamedTuple):
    graph: int
    executable: int
    nodes: list[int]
    rows: np.ndarray
    """The launches that its nodes now describe."""

    def destroy(self) -> None:
        cu.cuGraphExecDestroy(self.executable)
        cu.cuGraphDestroy(self.graph)


class Launcher:
    """Owns a program's kernels, its queue and its graphs. Its caller has the device's turn."""

    def __init__(self, memory: CudaMemory, kernels: Sequence[CudaKernel], file: int) -> None:
        """Loads the kernels from the program's file, which is mapped at the address `file`."""
        self._memory = memory
        self._workgroups = [(*each.workgroup_size, each.workgroup_bytes) for each in kernels]
        self._sequences: dict[bytes, _Graph | None] = {}
        modules: dict[int, int] = {}
        weakref.finalize(self, _unload, memory, modules, self._sequences).atexit = False
        for offset in {each.module for each in kernels}:
            modules[offset] = obtain(cu.cuModuleLoadData, file + offset)
        self._functions = [_load_function(modules[each.module], each) for each in kernels]
        width = max((each.parameters for each in kernels), default=0)
        self.queue = np.zeros((QUEUE_ROWS, Row.PARAMETERS + width), np.int64)
        self._row_bytes = self.queue.strides[0]
        # The driver takes a pointer to each parameter, and reads as many bytes as that one has.
        offsets = np.arange(self.queue.size).reshape(self.queue.shape) * self.queue.itemsize
        self._pointers = self.queue.ctypes.data + offsets[:, Row.PARAMETERS :]
        first, stride = self._pointers.ctypes.data, self._pointers.strides[0]
        self._pointer_rows = [first + at * stride for at in range(QUEUE_ROWS)]

    def submit(self, count: int) -> None:
        """Launches the first `count` rows of the queue."""
        graph = self._find_graph(count) if count >= _LEAST_NODES else None
        if graph is None:
            for at in range(count):
                *launch, parameters = self._describe(at)
                cu.cuLaunchKernel(*launch, self._memory.stream, parameters, None)
            return
        rows = self.queue[:count]
        if rows.tobytes() != graph.rows.tobytes():
            for at in np.flatnonzero((rows != graph.rows).any(1)).tolist():
                graph.rows[at] = -1  # in case the call is interrupted here
                cu.cuGraphExecKernelNodeSetParams(graph.executable, graph.nodes[at], self._node(at))
                graph.rows[at] = rows[at]
        cu.cuGraphLaunch(graph.executable, self._memory.stream)

    def submit_timed(self, count: int) -> list[float]:
        """Runs the rows to their end, and returns the seconds that each took on the device.

        In a graph, no kernel waits for the host, and the events measure the device alone.
        """
        events = [obtain(cu.cuEventCreate, 0) for _ in range(count + 1)]
        graph = self._build(count, events)
        try:
            cu.cuGraphLaunch(graph.executable, self._memory.stream)
            self._memory.wait()
            return list(map(_seconds_between, events, events[1:]))
        finally:
            graph.destroy()
            for each in events:
                cu.cuEventDestroy_v2(each)

    def _find_graph(self, count: int) -> _Graph | None:
        key, known = self.queue[:count, : Row.GRID].tobytes(), self._sequences
        graph = (known.pop(key) or self._build(count)) if key in known else None
        known[key] = graph
        if len(known) > _MAX_SEQUENCES and (oldest := known.pop(next(iter(known)))):
            oldest.destroy()
        return graph

    def _build(self, count: int, events: Sequence[int] = ()) -> _Graph:
        """Makes a chain of the rows. The events, if any, go before, between and after them."""
        graph, nodes = obtain(cu.cuGraphCreate, 0), list[int]()

        def append(add_node: Callable[..., None], subject: int | bytes) -> None:
            previous = byref(c_int64(nodes[-1])) if nodes else None
            nodes.append(obtain(add_node, graph, previous, min(len(nodes), 1), subject))

        for at in range(count + 1):
            if events:
                append(cu.cuGraphAddEventRecordNode, events[at])
            if at < count:
                append(cu.cuGraphAddKernelNode, self._node(at))
        executable = obtain(cu.cuGraphInstantiateWithFlags, graph, 0)
        return _Graph(graph, executable, nodes, self.queue[:count].copy())

    def _node(self, at: int) -> bytes:
        return _NODE_PARAMETERS.pack(*self._describe(at))

    def _describe(self, at: int) -> tuple[int, ...]:
        number, _, x, y, z = _ROW_HEAD.unpack_from(self.queue.data, at * self._row_bytes)
        return self._functions[number], x, y, z, *self._workgroups[number], self._pointer_rows[at]


def _load_function(module: int, kernel: CudaKernel) -> int:
    function = obtain(cu.cuModuleGetFunction, module, kernel.name.encode())
    cu.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, kernel.workgroup_bytes)
    return function


def _seconds_between(start: int, end: int) -> float:
    cu.cuEventElapsedTime(byref(milliseconds := c_float()), start, end)
    return milliseconds.value / 1e3


def _unload(
    memory: CudaMemory, modules: dict[int, int], sequences: dict[bytes, _Graph | None]
) -> None:
    if not has_lost_gpus():
        with memory:
            memory.wait()
            for graph in filter(None, sequences.values()):
                graph.destroy()
            for module in modules.values():
                cu.cuModuleUnload(module)
