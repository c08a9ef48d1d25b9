"""The functions of an exported library. `export/templates/header.h` documents them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.codegen.common.context import MESSAGE_BYTES, Tensor
from tilewright.codegen.library import arena, calls, cpus, pool, seeds, weight_file
from tilewright.codegen.library.cpu_features import read_features
from tilewright.codegen.library.session import Running, fail
from tilewright.mlir.procedures import (
    Procedure,
    Variable,
    Word,
    WordLike,
    as_int,
    constant,
    count,
    external,
    procedure,
    return_,
    when,
    word,
    zeros,
)
from tilewright.mlir.records import WORD, Array, Field, Pointer, Record
from tilewright.mlir.scalars import where
from tilewright.toolchain.native_code import AT_LOAD
from tilewright_runtime.backends.native.abi import Entry, Status
from tilewright_runtime.backends.native.images import flatten
from tilewright_runtime.format.manifest import TargetInfo
from tilewright_runtime.format.signature import Signature

MAX_RANK = 12
FUNCTIONS = ("create", "reset", "seed", "destroy", "last_error", "target")
"""The library's functions, besides one for each entry point."""

# The alignment of an embedded image. Arm's `adrp` addresses constants relative to 4 KiB pages.
_PAGE = 4096
_NO_PROGRAM = "the program is null"


@dataclass(frozen=True)
class Code:
    """The host code and the kernels for one CPU, as ELF files."""

    target: TargetInfo
    host: bytes
    kernels: bytes | None


@dataclass(frozen=True)
class Weights:
    file: str
    length: int
    checksum: int
    offsets: Sequence[int]
    """The offset of each constant in the file."""


class _CTensor(Record):
    """The header's `tw_tensor`."""

    data = Field()
    dtype = Field(size=4)
    rank = Field(size=4)
    shape = Array(MAX_RANK)


class _Program(Record):
    context = Field()
    target = Field()
    weights_mapping = Field()
    results = Field()
    """An array with the addresses of the last call's outputs, which a reset must leave intact."""
    result_count = Field()
    seed = Array(seeds.Seed.SIZE // WORD)
    constants = Array()
    """The address of each constant. The array `results` follows."""


@dataclass(frozen=True)
class Interface:
    name: str
    entries: Mapping[str, tuple[int, Signature]]
    """Each entry point's signature, with the number by which the host code selects it."""
    codes: Sequence[Code]
    """The code for each CPU, with the best first."""
    weights: Weights

    def export_all(self) -> None:
        destroy = Procedure("c.destroy", self._destroy, _Program)
        create = Procedure("c.create", lambda *x: self._create(destroy, *x), Pointer, as_int)
        seed = Procedure("c.seed", self._seed, _Program, word)
        reset = Procedure("c.reset", self._reset, _Program)
        Procedure("c.load", self._load).export(AT_LOAD)
        functions = [create, reset, seed, destroy, _last_error, _target]
        for name, (number, signature) in self.entries.items():
            body = partial(_call, number, signature)
            functions.append(Procedure(f"c.entry.{name}", body, _Program, _CTensor, _CTensor))
        for name, function in zip([*FUNCTIONS, *self.entries], functions, strict=True):
            function.export(f"{self.name}_{name}")

    def _load(self) -> None:
        weight_file.locate(self.weights.file)
        if self._generator_at is not None:
            seeds.watch_forks()

    def _create(self, destroy: Procedure, result: Pointer, threads: Word) -> None:
        def refuse(status: WordLike, text: str, *values: WordLike) -> None:
            external("snprintf", _thread_message(), MESSAGE_BYTES, text, *values)
            destroy(made.get())
            return_(status)

        made, weights = Variable(0), self.weights
        with when(result.address.equals(0) | (threads < 0)):
            refuse(Status.BAD_ARGUMENT, "expected a place for the program, and 0 threads or more")
        result.set(0)
        host, kernels, target, lacking = self._choose_code()
        with when(host.equals(0)):
            text = "the library was built for %s, but this CPU lacks %s"
            refuse(Status.WRONG_CPU, text, self.codes[-1].target.cpu, lacking)
        outputs = max(len(signature.outputs) for _, signature in self.entries.values())
        made.set(external("calloc", _Program.SIZE + WORD * (len(weights.offsets) + outputs), 1))
        with when((program := _Program(made.get())).address):
            program.context, program.target = calls.create(host, kernels, program.constants), target
        with when(program.address.equals(0)):
            refuse(Status.OUT_OF_MEMORY, "no memory is left for the program")
        with when(program.context.equals(0)):
            refuse(Status.OUT_OF_MEMORY, "no memory is left for the program")
        context, program.results = Running(program.context), program.constants[len(weights.offsets)]
        pool.set_cpus(0)  # with no mask, workers inherit the affinity of their creator
        calls.set_threads(context, threads)
        with when(threads.equals(0)):
            calls.set_threads(context, cpus.usable_threads())
        if weights.length:
            path = weight_file.weights_path()
            with when((mapping := weight_file.map_file(path, weights.length)).equals(-1)):
                reason, is_shortage = weight_file.last_system_error()
                status = where(is_shortage, word(Status.OUT_OF_MEMORY), Status.BAD_WEIGHTS)
                refuse(status, "cannot read the weights %s: %s", path, reason)
            program.weights_mapping = mapping
            is_whole = Variable(0)
            with when(mapping):
                found = weight_file.checksum(context, mapping, weights.length)
                is_whole.set(found.equals(weights.checksum))
            with when(is_whole.get().equals(0)):
                refuse(Status.BAD_WEIGHTS, "the weights %s are damaged, or another library's", path)
            for at, offset in enumerate(weights.offsets):
                program.constants[at].set(mapping + offset)
        with when(status := calls.prepare(context, Entry.INITIALIZE)):
            refuse(status, "%s", context.message)
        context.keeps_result_addresses = 1
        self._start_stream(program)
        result.set(program)

    def _seed(self, program: _Program, value: Word) -> None:
        context, seed = _lock(program), seeds.Seed(program.seed.address)
        seed.value, seed.is_given = value, 1
        self._start_stream(program)
        return_(_unlock(context))

    def _reset(self, program: _Program) -> None:
        context = _lock(program)
        # The last outputs are held through the reset, so that it does not free their blocks.
        _add_holders(context, program.results, program.result_count, 1, 1)
        calls.start_over(context, Entry.RESET)
        _add_holders(context, program.results, program.result_count, 1, -1)
        self._start_stream(program)
        return_(_unlock(context))

    @property
    def _generator_at(self) -> int | None:
        """The position of the random generator in the state, which all entry points share."""
        return next(iter(self.entries.values()))[1].generator

    def _start_stream(self, program: _Program) -> None:
        """Starts the random numbers anew, if the model draws any."""
        if self._generator_at is not None:
            seeds.start_stream(program.seed, _generator(program, self._generator_at))

    def _choose_code(self) -> list[Word]:
        """Returns the host code, kernels and name of the best CPU that runs here, or else zeros.

        A fourth word names a feature that the last CPU to be tried needs, and this one lacks.
        """
        has, (host, kernels, target, lacking) = read_features(), [Variable(0) for _ in range(4)]
        for code in self.codes:
            with when(host.get().equals(0)):
                lacking.set(0)
                for feature in (each for each in code.target.features if each in has):
                    lacking.set(where(has[feature], lacking.get(), word(feature)))
                with when(lacking.get().equals(0)):
                    host.set(_embed(code.host))
                    kernels.set(_embed(code.kernels) if code.kernels else 0)
                    target.set(code.target.cpu)
        return [each.get() for each in (host, kernels, target, lacking)]

    def _destroy(self, program: _Program) -> None:
        with when(program.address):
            with when(program.context):
                calls.destroy(program.context)
            with when(program.weights_mapping):
                external("munmap", program.weights_mapping, self.weights.length)
            external("free", program)


def _call(
    entry: int, signature: Signature, program: _Program, given: _CTensor, wanted: _CTensor
) -> None:
    """Runs an entry point on the caller's inputs, `given`, and fills in its outputs, `wanted`.

    The host code's results are the outputs, and then the new values of the inputs that it changes.
    """
    counts = len(signature.inputs), len(signature.outputs)
    changed = signature.changed
    inputs, results = Tensor.on_stack(counts[0]), Tensor.on_stack(counts[1] + len(changed))
    context = _lock(program)
    for array, length in zip((given, wanted), counts, strict=True):
        with when(array.address.equals(0) & (word(length) > 0)):
            fail(context, Status.BAD_ARGUMENT, "the inputs or the outputs are null", 0, 0)
            return_(_unlock(context))
    _copy_descriptors(given, inputs, counts[0])
    _copy_descriptors(wanted, results, counts[1])
    buffers = Pointer.on_stack(max(1, counts[1]))
    # An output that still points to an earlier result has no buffer of the caller's.
    for at in count(counts[1]):
        for block in arena.blocks_of(context):
            with when(block.holds(results[at].data)):
                results[at].data = 0
        buffers[at].set(results[at].data)
    if signature.generator is not None:
        generator = _generator(program, signature.generator)
        seeds.follow_forks(seeds.Seed(program.seed.address), generator)
    # An input may be an earlier result too, which this call must then not overwrite.
    holds_any = _add_holders(context, inputs, counts[0], Tensor.SIZE // WORD, 1)
    calls.run(context, entry, inputs, results)
    with when(holds_any):
        _add_holders(context, inputs, counts[0], Tensor.SIZE // WORD, -1)
    for position, spec in enumerate(signature.delivered):
        size, own = spec.dtype.numpy.itemsize, results[position]
        with when(context.status.equals(0)):
            if position < counts[1]:
                _deliver(context, own, wanted[position], buffers[position].get(), size, position)
            else:
                argument = given[changed[position - counts[1]]]
                _deliver(context, own, argument, argument.data, size, position)
    program.result_count = counts[1]
    for position in range(counts[1]):
        Pointer(program.results)[position].set(wanted[position].data)
    return_(_unlock(context))


def _generator(program: _Program, position: int) -> Word:
    """Returns the address of the random generator's part of the state."""
    return Pointer(Running(program.context).globals)[position].get()


def _embed(library: bytes) -> Word:
    """Embeds an ELF file's code, and returns the address of its entry point or its start."""
    image, entry = flatten(library)
    return constant(image, ".text.images", _PAGE) + entry


def _thread_message() -> Word:
    return zeros("message", MESSAGE_BYTES, per_thread=True)


def _lock(program: _Program) -> Running:
    with when(program.address.equals(0)):
        external("snprintf", _thread_message(), MESSAGE_BYTES, _NO_PROGRAM)
        return_(Status.BAD_ARGUMENT)
    external("pthread_mutex_lock", (context := Running(program.context)).mutex)
    context.status = 0
    return context


def _unlock(context: Running) -> Word:
    status = context.status
    external("pthread_mutex_unlock", context.mutex)
    return status


@procedure
def _copy_descriptors(theirs: _CTensor, ours: Tensor, length: Word) -> None:
    for at in count(length):
        source, target = theirs[at], ours[at]
        target.data, target.dtype = source.data, source.dtype
        target.rank, target.shape = source.rank, source.shape


@procedure
def _add_holders(
    context: Running, addresses: Pointer, length: Word, step: Word, change: Word
) -> None:
    """Adds `change` to the reference count of each block that contains one of the addresses.

    The addresses lie `step` words apart. Returns whether any lay in a block.
    """
    found = Variable(0)
    for block in arena.blocks_of(context):
        for at in count(length):
            with when(block.holds(addresses[at * step].get())):
                block.holders.add(change)
                found.set(1)
    return_(found.get())


@procedure
def _deliver(
    context: Running, result: Tensor, output: _CTensor, buffer: Word, itemsize: Word, position: Word
) -> None:
    """Fills in an output, and copies it to the caller's buffer if there is one.

    The buffer's shape is checked here too, since an exported file's host code may not check it.
    """
    length = Variable(itemsize)
    for axis in count(result.rank):
        size = Pointer(result.shape)[axis].get()
        with when(buffer.differs(0) & size.differs(output.shape[axis].get())):
            text = "the buffer for output %ld has the wrong shape: the result has a size of %ld"
            return_(fail(context, Status.BAD_ARGUMENT, text, position, size))
        output.shape[axis].set(size)
        length.set(length.get() * size)
    output.dtype, output.rank = result.dtype, result.rank
    output.data = where(buffer.differs(0), buffer, result.data)
    with when(buffer):
        external("memmove", buffer, result.data, length.get())


@procedure
def _last_error(program: _Program) -> None:
    with when(program.address):
        return_(Running(program.context).message)
    return_(_thread_message())


@procedure
def _target(program: _Program) -> None:
    with when(program.address):
        return_(program.target)
    return_("")
