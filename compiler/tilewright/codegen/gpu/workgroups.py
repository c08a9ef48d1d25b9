"""A launch is a line of workgroups, whose threads share memory and combine their values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.gpu.quads import add, either
from tilewright.mlir import arith, emit, gpu, hal, ir, memref, tensors, vector
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.scalars import Scalar, integer
from tilewright.targets import Gpu
from tilewright.targets.gpus import THREADS

# Vulkan counts workgroups in 16 bits along each axis, so a longer line is folded.
_FOLD = 1 << 15
# Each thread reads the values of this many others in one round of combining.
_FAN_IN = 8

Combine = Callable[[ir.Value, ir.Value], ir.Value]
Carried = list[ir.Value]


def grid(workgroups: Index) -> list[Index]:
    """Folds a count into a launch grid. No work is (0, 0, 0), since CUDA refuses other zeros."""
    return [workgroups.min(_FOLD), workgroups.ceildiv(_FOLD), workgroups.min(1)]


def current_workgroup(workgroups: Index) -> Iterator[Index]:
    """Yields this workgroup's number, under a test that it is below the count."""
    is_exact = workgroups.static is not None and 0 < workgroups.static <= _FOLD
    # With the bound, LLVM drops the tests of edges that no workgroup reaches.
    bound = index_attribute((is_exact and workgroups.static) or _FOLD)
    x = Index(hal.interface_workgroup_id(0, upper_bound=bound))
    workgroup = x if is_exact else Index(hal.interface_workgroup_id(1)) * _FOLD + x
    for _ in emit.when(is_exact or workgroup < workgroups):
        yield workgroup


def unravel(index: Index, sizes: Sequence[IndexLike]) -> list[Index]:
    """Turns a linear index into row-major coordinates for the given sizes."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(index % size)
        index //= size
    return [index, *reversed(coordinates)][: len(sizes)]


def barrier() -> None:
    gpu.barrier()


class Workgroup:
    def __init__(self, bindings: Bindings, target: Gpu) -> None:
        self.bindings, self.api, self.subgroup_size = bindings, target.api, target.subgroup_size
        self.thread = Index(gpu.thread_id(gpu.Dimension.x, upper_bound=THREADS))
        self.is_software = target.is_software
        self._buffers: dict[ir.Type, ir.Value] = {}

    @property
    def subgroup(self) -> Index:
        return self.thread // self.subgroup_size

    @property
    def lane(self) -> Index:
        return self.thread % self.subgroup_size

    def shuffled(self, value: ir.Value, distance: int) -> ir.Value:
        """Fetches the value from the lane whose number is this lane's XOR `distance`."""
        if isinstance(value.type, ir.VectorType):
            lanes = [self.shuffled(each, distance) for each in vectors.lanes_of(value)]
            return vector.from_elements(value.type, lanes)
        return self._shuffle(value, distance, gpu.ShuffleMode.XOR)

    def uniform(self, index: Index) -> Index:
        """Tells the driver's compiler that all lanes share it, which then computes with it once."""
        first = self._shuffle(arith.index_castui(integer(32), index.value), 0, gpu.ShuffleMode.IDX)
        return Index(arith.index_castui(ir.IndexType.get(), first))

    def _shuffle(self, value: ir.Value, offset: int, mode: gpu.ShuffleMode) -> ir.Value:
        numbers = (arith.constant(integer(32), x) for x in (offset, self.subgroup_size))
        return gpu.shuffle(value, *numbers, mode)[0]

    def shared(self, element: ir.Type, length: int) -> ir.Value:
        """Returns the one shared buffer of this type, which grows to the largest length asked.

        Its users take turns: each ends with a barrier.
        """
        space = ir.Attribute.parse("#gpu.address_space<workgroup>")
        of = ir.MemRefType.get([length], element, memory_space=space)
        if element not in self._buffers:
            with self.bindings.top:
                self._buffers[element] = memref.alloc(of, [], [])
        elif self._buffers[element].type.shape[0] < length:
            self._buffers[element].set_type(of)
        return self._buffers[element]


@dataclass(frozen=True)
class Team:
    """A group of `size` threads, `stride` apart, with one result. Both are powers of two."""

    group: Workgroup
    size: int
    stride: int = 1

    @property
    def member(self) -> Index:
        return self.group.thread // self.stride % self.size

    @property
    def number(self) -> Index:
        """This team's number among the workgroup's teams."""
        thread = self.group.thread
        if self.size * self.stride == THREADS:
            return thread % self.stride
        return thread // (self.stride * self.size) * self.stride + thread % self.stride

    def share(
        self, count: Index, unroll: int, carried: Carried, body: Callable[[Index, Carried], Carried]
    ) -> Carried:
        """Deals the numbers below `count` out to the members, each of which loops over its own.

        A load from memory takes hundreds of cycles. So `unroll` rounds at a time are straight code,
        whose loads are all under way together. A body that carries values must not store.
        """
        size, member = self.size, self.member
        if unroll == 1 or self.group.is_software:
            return emit.accumulate(member, count, size, carried, body)

        def unrolled(first: Index, values: Carried) -> Carried:
            for number in range(unroll):
                values = body(first + member + number * size, values)
            return values

        whole = count - count % (unroll * size)
        carried = emit.accumulate(0, whole, unroll * size, carried, unrolled)
        if count.static is None:
            return emit.accumulate(whole + member, count, size, carried, body)
        for first in range(whole.static or 0, count.static, size):
            at = member + first
            if first + size <= count.static:
                carried = body(at, carried)
            elif carried:  # a branch would hold back the loads, so the last number is taken again
                pairs = zip(body(at.min(count - 1), carried), carried, strict=True)
                carried = [either(at < count, new, old) for new, old in pairs]
            else:
                for _ in emit.when(at < count):
                    body(at.min(count - 1), [])
        return carried

    def combined(self, value: ir.Value, combine: Combine) -> ir.Value:
        """Reduces over the team, to the same bits in all. Every thread of the group must call."""
        value, distance = self._within_subgroup(value, combine)
        while distance < (end := self.stride * self.size):
            count = min(_FAN_IN, end // distance)
            value = reduce(combine, self._gathered(value, distance, count))
            distance *= count
        return value

    def any(self, holds: ir.Value) -> ir.Value:
        """Tells whether the condition holds in any member. Shuffles take it as an i32."""
        return Scalar(self.combined(arith.extui(integer(32), holds), arith.ori)).differs(0).value

    def own_sum(self, values: Sequence[ir.Value]) -> ir.Value:
        """Returns the team's sum of `values[i]` to member `i`, in one round for all the values."""
        partial = [self._within_subgroup(each, add) for each in values]
        agreeing, teams = partial[0][1] // self.stride, THREADS // self.size
        parts = self.size // agreeing
        buffer = self.group.shared(values[0].type, len(values) * parts * teams)

        def slot(value: IndexLike, part: Index) -> list[ir.Value]:
            return [((Index(value) * parts + part) * teams + self.number).value]

        def add_part(part: Index, total: list[ir.Value]) -> list[ir.Value]:
            return [add(total[0], memref.load(buffer, slot(own, part)))]

        for _ in emit.when((self.member % agreeing).equals(0)):
            for at, (value, _) in enumerate(partial):
                memref.store(value, buffer, slot(at, self.member // agreeing))
        barrier()
        own = self.member.min(len(values) - 1)
        (total,) = emit.accumulate(0, parts, 1, [vectors.constant(0, values[0])], add_part)
        barrier()
        return total

    def _within_subgroup(self, value: ir.Value, combine: Combine) -> tuple[ir.Value, int]:
        """Combines values by shuffles, as far as those reach.

        Also returns the distance to the nearest member whose value is still to be combined.
        """
        distance, end = self.stride, min(self.stride * self.size, self.group.subgroup_size)
        while distance < end and tensors.element_type(value) in (ir.F32Type.get(), integer(32)):
            value, distance = combine(value, self.group.shuffled(value, distance)), 2 * distance
        return value, distance

    def _gathered(self, value: ir.Value, distance: int, count: int) -> list[ir.Value]:
        """Exchanges values among `count` threads, through shared memory and with i1 widened."""
        thread, is_truth = self.group.thread, tensors.element_type(value) == integer(1)
        stored = arith.extui(vectors.like(value, integer(32)), value) if is_truth else value
        buffer = self.group.shared(stored.type, THREADS)
        memref.store(stored, buffer, [thread.value])
        barrier()
        first = thread - thread // distance % count * distance
        found = [memref.load(buffer, [(first + at * distance).value]) for at in range(count)]
        barrier()
        return [arith.trunci(value.type, each) for each in found] if is_truth else found
