"""Writes systems code in the LLVM dialect, with statements that read like Python.

    @procedure
    def first_zero(words: Word, length: Word) -> None:
        for at in count(length):
            with when(Pointer(words)[at].get().equals(0)):
                return_(at)
        return_(-1)

Every argument and every result is a word of 64 bits, which may be an address. A procedure is
defined in the module when it is first called, and one that reaches its end returns 0.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tilewright.mlir import cf, ir, llvm
from tilewright.mlir.scalars import Scalar, integer

Word: TypeAlias = Scalar


class Addressed(Protocol):
    @property
    def address(self) -> Word: ...


WordLike: TypeAlias = Scalar | int | str | Addressed
"""Anything that converts to a word. A string becomes the address of its zero-terminated UTF-8."""


@dataclass
class _Module:
    body: ir.Block
    architecture: str
    symbols: dict[object, str] = field(default_factory=dict)


@dataclass
class _Function:
    entry: ir.Block
    point: ir.InsertionPoint
    is_open: bool = True
    """True while the current block lacks its terminator."""


_module = ContextVar[_Module]("module")
_function = ContextVar[_Function]("function")


@contextmanager
def defining(body: ir.Block, architecture: str) -> Iterator[None]:
    """Makes the procedures and constants that are used inside the block go to this module."""
    token = _module.set(_Module(body, architecture))
    try:
        yield
    finally:
        _module.reset(token)


def architecture() -> str:
    return _module.get().architecture


def word(value: WordLike) -> Word:
    match value:
        case Scalar():
            return value.to(integer(64))
        case int():
            return Scalar.constant(value, integer(64))
        case str():
            return constant(value.encode() + b"\0")
    return value.address


class Procedure:
    """A generated function.

    Each wrapper turns one word into a parameter of `body`, as a record does.
    """

    def __init__(self, name: str, body: Callable[..., None], *wrappers: Callable[[Word], Any]):
        self.name, self._body, self._wrappers = name, body, wrappers
        self.is_inlinable = True

    def __call__(self, *arguments: WordLike) -> Word:
        return _call(arguments, callee=self._symbol)

    @property
    def address(self) -> Word:
        return _address_of(self._symbol)

    def export(self, name: str) -> None:
        """Exports the procedure through an alias, since IREE makes every function internal."""
        symbol, linkage = self._symbol, ir.Attribute.parse("#llvm.linkage<external>")
        with ir.InsertionPoint(_module.get().body):
            alias = llvm.AliasOp(self._type, name, linkage)
        with ir.InsertionPoint(alias.regions[0].blocks.append()):
            llvm.ReturnOp(arg=llvm.mlir_addressof(pointer_type(), symbol))

    @property
    def _type(self) -> ir.Type:
        return ir.Type.parse(f"!llvm.func<i64 ({', '.join(['i64'] * len(self._wrappers))})>")

    @property
    def _symbol(self) -> str:
        module = _module.get()
        if self not in module.symbols:
            # With a dot, no name can be taken for one of the C library's.
            module.symbols[self] = f"tw.{self.name}"
            with ir.InsertionPoint(module.body):
                op = llvm.LLVMFuncOp(module.symbols[self], ir.TypeAttr.get(self._type))
            if not self.is_inlinable:
                op.attributes["no_inline"] = ir.UnitAttr.get()
            self._define(op.regions[0].blocks.append(*[integer(64)] * len(self._wrappers)))
        return module.symbols[self]

    def _define(self, entry: ir.Block) -> None:
        function = _Function(entry, ir.InsertionPoint(entry))
        token = _function.set(function)
        function.point.__enter__()
        try:
            words = map(Scalar, entry.arguments)
            self._body(*(wrap(each) for wrap, each in zip(self._wrappers, words, strict=True)))
            if function.is_open:
                return_()
        finally:
            function.point.__exit__(None, None, None)
            _function.reset(token)


def procedure(body: Callable[..., None]) -> Procedure:
    """Makes a procedure of a function. A parameter is wrapped in the type of its annotation."""
    kinds = [x.annotation for x in inspect.signature(body, eval_str=True).parameters.values()]
    return Procedure(body.__name__.lstrip("_"), body, *(word if x is Word else x for x in kinds))


def external(name: str, *arguments: WordLike) -> Word:
    """Calls a function of C whose parameters are integers or pointers. See also `as_int`."""
    module, kind = _module.get(), ir.TypeAttr.get(ir.Type.parse("!llvm.func<i64 (...)>"))
    if name not in module.symbols:
        module.symbols[name] = name
        with ir.InsertionPoint(module.body):
            # IREE would call it through its own table of imports.
            llvm.LLVMFuncOp(name, kind).attributes["hal.import.static"] = ir.UnitAttr.get()
    return _call(arguments, callee=name, var_callee_type=kind)


def as_int(result: Word) -> Word:
    """Sign-extends a C function's `int` result, whose upper half is undefined."""
    return result.to(integer(32)).to(integer(64))


def call_at(address: Word, *arguments: WordLike) -> Word:
    return _call(arguments, pointer(address))


def assembly(text: str, constraints: str, *arguments: WordLike) -> Word:
    """Emits inline assembly, which has a result if the first constraint starts with `=`."""
    result = integer(64) if constraints.startswith("=") else None
    operands = [word(each).value for each in arguments]
    op = llvm.InlineAsmOp(result, operands, text, constraints, has_side_effects=True)
    return Scalar(op.result) if result else word(0)


def constant(contents: bytes, section: str | None = None, alignment: int = 1) -> Word:
    """Returns the address of a constant with these bytes."""
    settings = {"constant": True, "value": ir.StringAttr.get(contents), "section": section}
    return _global(contents, len(contents), alignment, **settings)


def zeros(name: str, length: int, per_thread: bool = False) -> Word:
    """Returns the address of the global variable with this name, which starts as `length` zeros."""
    mode = {"tls_mode": llvm.ThreadLocalMode.GeneralDynamic} if per_thread else {}
    return _global(("zeros", name), length, 128, **mode)


def on_stack(element: ir.Type, length: WordLike = 1) -> ir.Value:
    """Allocates on the stack. With a fixed length that happens once, even inside a loop."""
    start = ir.InsertionPoint.at_block_begin(_function.get().entry)
    with start if isinstance(length, int) else ir.InsertionPoint.current:
        return llvm.alloca(pointer_type(), word(length).value, element, alignment=16)


def pointer_type() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def pointer(address: Word) -> ir.Value:
    return llvm.inttoptr(pointer_type(), address.value)


def new_block() -> ir.Block:
    return _function.get().entry.region.blocks.append()


def enter(block: ir.Block) -> None:
    """Makes the statements that follow go to this block."""
    function = _function.get()
    function.point.__exit__(None, None, None)
    function.point, function.is_open = ir.InsertionPoint(block), True
    function.point.__enter__()


def jump(block: ir.Block) -> None:
    """Branches to a block, unless an earlier statement has left the current one."""
    if (function := _function.get()).is_open:
        cf.BranchOp([], block)
        function.is_open = False


def branch_if(condition: Scalar, then: ir.Block, otherwise: ir.Block) -> None:
    """Emits a conditional branch. A condition that is wider than a bit holds unless it is 0."""
    holds = condition if condition.type.width == 1 else condition.differs(0)
    cf.CondBranchOp(holds.value, [], [], then, otherwise)
    _function.get().is_open = False


def return_(result: WordLike = 0) -> None:
    llvm.ReturnOp(arg=word(result).value)
    _function.get().is_open = False


@contextmanager
def when(condition: Scalar) -> Iterator[None]:
    branch_if(condition, then := new_block(), after := new_block())
    enter(then)
    yield
    jump(after)
    enter(after)


@contextmanager
def forever() -> Iterator[Callable[[Scalar], None]]:
    """Yields a statement that leaves the loop if its condition holds."""
    start, after = new_block(), list[ir.Block]()

    def leave_if(condition: Scalar) -> None:
        after[:] = after or [new_block()]
        branch_if(condition, after[0], rest := new_block())
        enter(rest)

    jump(start)
    enter(start)
    yield leave_if
    jump(start)
    if after:
        enter(after[0])


def count(end: WordLike, start: WordLike = 0, step: WordLike = 1) -> Iterator[Word]:
    """Emits a counted loop: the body of `for at in count(n)` runs once in Python, to emit it."""
    position, limit = Variable(start), word(end)
    with forever() as leave_if:
        leave_if((at := position.get()) >= limit)
        yield at
        position.set(at + word(step))


class Variable:
    """A mutable value on the stack, which is a word unless another type is given."""

    def __init__(self, first: WordLike | None = None, of: ir.Type | None = None) -> None:
        self._type = of or integer(64)
        self._slot = on_stack(self._type)
        if first is not None:
            self.set(first)

    def get(self) -> Scalar:
        return Scalar(llvm.load(self._type, self._slot))

    def set(self, value: WordLike) -> None:
        if not isinstance(value, Scalar) or value.type != self._type:
            value = word(value)
        llvm.store(value.value, self._slot)


def _call(arguments: tuple[WordLike, ...], *target: ir.Value, **settings: Any) -> Word:
    operands = [*target, *(word(each).value for each in arguments)]
    return Scalar(llvm.CallOp(integer(64), operands, [], [], **settings).result)


def _address_of(symbol: str) -> Word:
    return Scalar(llvm.ptrtoint(integer(64), llvm.mlir_addressof(pointer_type(), symbol)))


def _global(key: object, length: int, alignment: int, **settings: Any) -> Word:
    """Returns the address of the global bytes for a key, which are zeros unless given a `value`."""
    module, kind = _module.get(), ir.Type.parse(f"!llvm.array<{length} x i8>")
    if key not in module.symbols:
        module.symbols[key] = name = f"tw.{len(module.symbols)}"
        linkage = ir.Attribute.parse("#llvm.linkage<private>")
        with ir.InsertionPoint(module.body):
            op = llvm.GlobalOp(kind, name, linkage, alignment=alignment, **settings)
        if "value" not in settings:
            with ir.InsertionPoint(op.regions[0].blocks.append()):
                llvm.ReturnOp(arg=llvm.mlir_zero(kind))
    return _address_of(module.symbols[key])
