"""A call from Python, as a built-in function: from a tuple of tensors to a list of them.

It takes plain, dense numpy arrays and torch tensors that fit the signature. For anything else it
returns None, and the runtime converts the arguments or says what is wrong with them. It also
declines a call that PyTorch may be differentiating or tracing, and one that a signal handler makes
during another call. It needs only CPython's stable ABI, the start of numpy's array struct, and
DLPack's exchange API.
"""

from tilewright.codegen.common.context import Tensor
from tilewright.codegen.library import arena, calls, pool
from tilewright.codegen.library.session import Running
from tilewright.mlir.procedures import (
    Variable,
    Word,
    WordLike,
    as_int,
    call_at,
    count,
    external,
    procedure,
    return_,
    when,
    word,
    zeros,
)
from tilewright.mlir.records import WORD, Array, Field, Pointer, Record
from tilewright_runtime.backends.native.abi import DTYPE_CODES, PYTHON, TORCH, Status

_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_DLPACK_CPU, _BIG_ENDIAN = 1, ord(">")


class _NumpyArray(Record):
    """numpy's `PyArrayObject`, after the header of a Python object."""

    data = Field()
    rank = Field(size=4)
    shape = Field()
    _strides_and_base = Array(2)
    descriptor = Field()
    flags = Field(size=4)


class _Descriptor(Record):
    """numpy's `PyArray_Descr`, after the header of a Python object."""

    scalar_type = Field()
    _kind_and_letter = Array(2, size=1)
    byte_order = Field(size=1)


class _DlTensor(Record):
    data = Field()
    device = Field(size=4)
    _ordinal = Field(size=4)
    rank = Field(size=4)
    dtype = Field(size=4)
    shape = Field()
    strides = Field()
    byte_offset = Field()


class _Binding(Record):
    """The constants of one entry point's built-in function, which the runtime fills in."""

    context = Field()
    input_count = Field()
    result_count = Field()
    none = Field()
    entry = Field()


def export_all() -> None:
    """Exports the functions that the runtime's native back end calls."""
    shared = calls.create, calls.destroy, calls.prepare, calls.set_threads, pool.set_cpus
    own = call, python_table, torch_table, is_inside_call, after_fork
    for each in (*shared, *own, message, state_table, trace, steps):
        each.export(f"tw_{each.name}")


@procedure
def python_table() -> None:
    return_(zeros("python", len(PYTHON) * WORD))


@procedure
def torch_table() -> None:
    return_(zeros("torch", len(TORCH) * WORD))


@procedure
def is_inside_call(context: Running) -> None:
    """Tells whether this thread holds the context's mutex, whose holder is in `hook_data`."""
    return_(context.hook_data.equals(external("PyGILState_GetThisThreadState")))


@procedure
def message(context: Running) -> None:
    return_(context.message)


@procedure
def state_table(context: Running) -> None:
    return_(context.globals)


@procedure
def trace(context: Running, is_traced: Word) -> None:
    """Turns recording on or off, clears the steps, and returns how many there were."""
    recorded, context.is_traced, context.step_count = context.step_count, is_traced, 0
    return_(recorded)


@procedure
def steps(context: Running) -> None:
    return_(context.steps)


@procedure
def after_fork(context: Running) -> None:
    external("pthread_mutex_init", context.mutex, 0)
    with when(is_inside_call(context).equals(0)):
        context.hook_data = 0


def _python(name: str) -> Word:
    return Pointer(python_table())[PYTHON.index(name)].get()


def _torch(name: str) -> Word:
    return Pointer(torch_table())[TORCH.index(name)].get()


def _type_of(thing: Word) -> Word:
    return Pointer(thing + _python("type_offset")).get()


def _body_of(thing: Word) -> Word:
    return thing + _python("type_offset") + WORD


def _apply(function: Word, argument: WordLike) -> Word:
    return external("PyObject_CallFunctionObjArgs", function, argument, 0)


@procedure
def call(bound: Word, arguments: Word) -> None:
    binding = _Binding(external("PyLong_AsVoidPtr", bound))
    context, given = Running(binding.context), external("PyTuple_Size", arguments)
    inputs, results = Tensor.on_stack(binding.input_count), Tensor.on_stack(binding.result_count)
    fits = Variable(given.equals(binding.input_count))
    outcome, wants_torch = Variable(binding.none), Variable(0)
    for at in count(binding.result_count):
        results[at].data = 0
    for at in count(given * fits.get()):
        argument = external("PyTuple_GetItem", arguments, at)
        with when(_read_array(argument, inputs[at]).equals(0)):
            fits.set(fits.get() & _read_torch(argument, inputs[at]))
            wants_torch.set(1)
    with when(fits.get() & wants_torch.get()), when(_may_torch_record()):
        fits.set(0)
    with when(fits.get()):
        # No thread waits for the mutex while it holds the interpreter's lock.
        thread = external("PyEval_SaveThread")
        # A signal handler would wait for the mutex that its own thread holds.
        with when(context.hook_data.equals(thread)):
            external("PyEval_RestoreThread", thread)
            external("Py_IncRef", binding.none)
            return_(binding.none)
        external("pthread_mutex_lock", context.mutex)
        context.hook, context.hook_data, context.cycles = _check_in, thread, 0
        status = calls.run(context, binding.entry, inputs, results)
        context.hook = 0
        external("PyEval_RestoreThread", thread)
        with when(status.differs(Status.BAD_ARGUMENT)):
            outcome.set(_finish(context, results, binding.result_count, wants_torch.get()))
        context.hook_data = 0
        external("pthread_mutex_unlock", context.mutex)
    with when(outcome.get().equals(binding.none)):
        external("Py_IncRef", binding.none)
    return_(outcome.get())


@procedure
def _check_in(context: Running, size: Word) -> None:
    """Runs Python's signal handlers between dispatches, and asks before a large allocation."""
    external("PyEval_RestoreThread", context.hook_data)
    with when(as_int(external("PyErr_CheckSignals")).equals(0) & (size > 0)):
        external("Py_DecRef", external("PyObject_CallFunction", _python("admit"), "L", size))
    has_raised = external("PyErr_Occurred").differs(0)
    external("PyEval_SaveThread")
    return_(has_raised)


@procedure
def _code_of(table: Pointer, key: Word) -> None:
    for code in count(len(DTYPE_CODES) + 1, 1):
        with when(table[code].get().equals(key)):
            return_(code)


@procedure
def _read_array(argument: Word, tensor: Tensor) -> None:
    with when(_type_of(argument).equals(_python("ndarray"))):
        array = _NumpyArray(_body_of(argument))
        descriptor = _Descriptor(_body_of(array.descriptor))
        tensor.data, tensor.rank, tensor.shape = array.data, array.rank, array.shape
        tensor.dtype = _code_of(_python("scalar_types"), descriptor.scalar_type)
        return_(
            (array.flags & _C_CONTIGUOUS).differs(0) & descriptor.byte_order.differs(_BIG_ENDIAN)
        )


@procedure
def _is_true(answer: Word) -> None:
    """Consumes the result of a call into Python. An exception is dropped, and counts as true."""
    with when(answer.equals(0)):
        external("PyErr_Clear")
        return_(1)
    holds = as_int(external("PyObject_IsTrue", answer))
    external("Py_DecRef", answer)
    return_(holds.differs(0))


@procedure
def _may_torch_record() -> None:
    """Tells whether a tracer, a dispatch mode or forward-mode differentiation is active."""
    for name in ("is_tracing", "dispatch_mode_count"):
        with when(_is_true(external("PyObject_CallNoArgs", _torch(name)))):
            return_(1)
    level = external("PyDict_GetItem", _torch("forward_ad_globals"), _torch("dual_level_name"))
    return_(external("PyLong_AsLong", level) >= 0)


@procedure
def _read_torch(argument: Word, tensor: Tensor) -> None:
    """Fills in a torch tensor's descriptor, or returns 0 if Python must handle the tensor.

    The tuple of arguments keeps the tensor's memory and its shape alive.
    """
    kind = _type_of(argument)
    is_plain = kind.equals(_python("tensor")) | kind.equals(_python("parameter"))
    with when(~is_plain | _torch("describe").equals(0)):
        return_(0)
    # DLPack would pass over a negation that PyTorch has put off.
    with when(_is_true(_apply(_python("is_neg"), argument))):
        return_(0)
    with (
        when(_is_true(external("PyObject_GetAttr", argument, _torch("requires_grad_name")))),
        when(_is_true(external("PyObject_CallNoArgs", _torch("is_grad_enabled")))),
    ):
        return_(0)
    own, stride = _DlTensor.on_stack(), Variable(1)
    with when(as_int(call_at(_torch("describe"), argument, own))):
        external("PyErr_Clear")
        return_(0)
    tensor.data, tensor.rank, tensor.shape = own.data + own.byte_offset, own.rank, own.shape
    tensor.dtype = _code_of(_python("dlpack_types"), own.dtype)
    for inner in count(own.rank * word(own.strides.differs(0))):
        size, step = (Pointer(x)[own.rank - 1 - inner].get() for x in (own.shape, own.strides))
        with when(size.differs(1) & step.differs(stride.get())):
            return_(0)
        stride.set(stride.get() * size)
    # A tensor that only wraps another has elements, but no memory.
    return_(own.device.equals(_DLPACK_CPU) & (own.data.differs(0) | stride.get().equals(0)))


@procedure
def _finish(context: Running, results: Tensor, length: Word, wants_torch: Word) -> None:
    """Returns the list of results, or 0 with an exception set."""
    with when(context.status):
        with when(context.status.differs(Status.INTERRUPTED)):
            external("PyErr_Format", _python("run_error"), "the call failed: %s", context.message)
        return_(0)
    listed = external("PyList_New", length)
    for at in count(length):
        with when(external("PyErr_Occurred").equals(0)):
            external("PyList_SetItem", listed, at, _make_result(context, results[at], wants_torch))
    arena.discard_old_results(context)
    with when(external("PyErr_Occurred")):
        external("Py_DecRef", listed)
        return_(0)
    return_(listed)


@procedure
def _make_result(context: Running, tensor: Tensor, wants_torch: Word) -> None:
    with when((owner := _lend(context, tensor.data)).equals(0)):
        return_(external("PyErr_NoMemory"))
    external("Py_IncRef", descriptor := Pointer(_python("descriptors"))[tensor.dtype].get())
    layout = descriptor, tensor.rank, tensor.shape, 0, tensor.data, _C_CONTIGUOUS | _WRITEABLE
    with when((array := call_at(_python("new_array"), _python("ndarray"), *layout, 0)).equals(0)):
        external("Py_DecRef", owner)
        return_(0)
    call_at(_python("set_base"), array, owner)
    with when(wants_torch.equals(0)):
        return_(array)
    converted = _apply(Pointer(_python("to_torch"))[tensor.dtype].get(), array)
    external("Py_DecRef", array)
    return_(converted)


@procedure
def _lend(context: Running, address: Word) -> None:
    """Returns a capsule that keeps the block at this address from being reused or freed."""
    for block in arena.blocks_of(context):
        with when(block.holds(address)):
            with when(capsule := external("PyCapsule_New", block, 0, _give_back)):
                block.holders.add(1)
            return_(capsule)


@procedure
def _give_back(capsule: Word) -> None:
    arena.let_go(arena.Block(external("PyCapsule_GetPointer", capsule, 0)))
