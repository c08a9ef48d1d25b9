"""The operations by which a kernel meets its GPU: bindings, memory, barriers and instructions."""

import math
from typing import NamedTuple

import numpy as np

from simulator import instructions
from simulator.interpreter import Interpreter, dtype_of
from simulator.memory import GlobalMemory, SharedMemory, bank_cycles, require
from tilewright.mlir import attributes, ir, ops
from tilewright.targets.gpus import THREADS

# A driver aligns shared memory to no more than this.
_SHARED_START = 16


class Buffer(NamedTuple):
    is_shared: bool
    start: int
    size: float


class Workgroup(Interpreter):
    def __init__(self, function, gpu, conflicts):
        super().__init__(THREADS)
        self._function, self._conflicts, self._allocated = function, conflicts, {}
        self._shared_bytes = _SHARED_START
        for op in ops.walk(function, "memref.alloc"):
            size = op.result.type.shape[0] * _bytes_of(op.result.type.element_type)
            self._allocated[op] = Buffer(True, self._shared_bytes, size)
            self._shared_bytes += -(-size // _SHARED_START) * _SHARED_START
        require(self._shared_bytes <= gpu.workgroup_bytes, "the kernel needs too much memory")

    def launch(self, counts, constants, buffers):
        self.memory, self._constants = GlobalMemory(buffers), constants
        for self._place in np.ndindex(*counts):
            self.shared = SharedMemory(self._shared_bytes)
            self.run(ops.body(self._function))

    def count_conflicts(self, kind, threads, addresses, size):
        cycles = bank_cycles(threads, addresses, size)
        self._conflicts[kind] = max(self._conflicts.get(kind, 1), cycles)

    def hal_interface_workgroup_id(self, op):
        axis = attributes.get(op, "dimension")
        return lambda: self.everywhere(self._place[axis], np.int64)

    def hal_interface_constant_load(self, op):
        number = attributes.get(op, "ordinal")
        return lambda: self.everywhere(self._constants[number], np.int32)

    def hal_interface_binding_subspan(self, op):
        binding = attributes.get(op, "binding")
        return lambda *_: Buffer(False, self.memory.start(binding), math.inf)

    def gpu_thread_id(self, _op):
        return lambda: self.threads

    def gpu_barrier(self, _op):
        def run():
            require(self.active.all(), "only some threads reach a barrier")
            self.shared.barrier()

        return run

    def gpu_shuffle(self, op):
        is_xor = "xor" in str(op.attributes["mode"])

        def run(value, offset, width):
            source = self.threads ^ offset if is_xor else self.threads // width * width + offset
            require(self.active[source] == self.active, "a shuffle reads an idle lane")
            return [value[source], self.active]

        return run

    def memref_alloc(self, op):
        return lambda: self._allocated[op]

    def memref_extract_aligned_pointer_as_index(self, _op):
        return lambda buffer: self.everywhere(buffer.start, np.int64)

    def memref_load(self, op):
        of = op.result.type
        return lambda x, index: self._load(x.is_shared, self._address(x, index, of), of)

    def memref_store(self, op):
        of = op.operands[0].type
        return lambda value, x, index: self._store(x.is_shared, self._address(x, index, of), value)

    def llvm_inttoptr(self, _op):
        return lambda x: x.astype(np.int64)

    llvm_ptrtoint = llvm_inttoptr

    def llvm_getelementptr(self, op):
        size = _bytes_of(op.attributes["elem_type"].value)
        (fixed,) = op.attributes["rawConstantIndices"]
        return lambda pointer, index=fixed: pointer + index * size

    def llvm_load(self, op):
        def run(addresses):
            self._count("load", addresses, op.result.type)
            return self._load(True, addresses, op.result.type)

        return run

    def llvm_store(self, op):
        def run(value, addresses):
            self._count("store", addresses, op.operands[0].type)
            self._store(True, addresses, value)

        return run

    def llvm_inline_asm(self, op):
        text, count = attributes.get(op, "asm_string"), attributes.get(op, "constraints").count("=")

        def run(*inputs):
            results = instructions.run_ptx(self, text, inputs, count)
            return results[0] if count == 1 else tuple(results)

        return run

    def llvm_extractvalue(self, op):
        (at,) = attributes.get(op, "position")
        return lambda struct: struct[at]

    def llvm_call_intrinsic(self, op):
        name = attributes.get(op, "intrin")
        return lambda *operands: instructions.run_intrinsic(self, name, operands)

    def _count(self, action, addresses, of):
        kind = f"{action} {of}"
        self.count_conflicts(kind, self.threads[self.active], addresses[self.active], _bytes_of(of))

    def _address(self, buffer, index, of):
        offsets = index * _bytes_of(of)
        is_inside = (offsets >= 0) & (offsets < buffer.size)
        require(is_inside[self.active], "an index lies outside its buffer")
        return buffer.start + offsets

    def _load(self, is_shared, addresses, of):
        threads, size = self.threads[self.active], _bytes_of(of)
        contents = np.zeros((THREADS, size), np.uint8)
        if is_shared:
            contents[threads] = self.shared.read(threads, addresses[threads], size)
        else:
            contents[threads] = self.memory.read(addresses[threads], size)
        values = contents.view(dtype_of(of))
        return values if isinstance(of, ir.VectorType) else values[:, 0]

    def _store(self, is_shared, addresses, values):
        threads = self.threads[self.active]
        contents = np.ascontiguousarray(values[threads]).reshape(len(threads), -1).view(np.uint8)
        if is_shared:
            self.shared.write(threads, addresses[threads], contents)
        else:
            self.memory.write(addresses[threads], contents)


def _bytes_of(of):
    return math.prod(getattr(of, "shape", ())) * dtype_of(of).itemsize
