"""Branches and loops. Each records its body once, in a region of an `scf` operation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from torch import Tensor

from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import Number, Size, expression_of, static
from tilewright.frontend.recording.traced import CURRENT, Parts, Traced
from tilewright.mlir import cf, ir, scf, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer

Carried: TypeAlias = Sequence[Any]
"""The tensors and integers that a region takes or yields."""
Step: TypeAlias = Callable[[Carried, list[Tensor]], tuple[Carried, Sequence[Tensor]]]
"""Maps the state and a row of each input to the next state and a row of each output."""


def report_checks() -> None:
    """Emits a host assertion for each pending check, and clears the list."""
    recording = CURRENT.get()
    checks, recording.checks = recording.checks, []
    for failed, message in checks:
        cf.AssertOp(primitives.read_scalar(failed).differs(1).value, message)


def branch(
    predicate: Tensor | Number, then: Callable[[], Carried], otherwise: Callable[[], Carried]
) -> list[Any]:
    """Records an `scf.if`, and returns its results. The arms' results may differ in size."""
    condition, blocks, results = _truth(predicate), [], []
    for arm in (then, otherwise):
        with _region([]) as block:
            blocks.append(block)
            results.append([x.snapshot() if isinstance(x, Traced) else x for x in arm()])
    shapes = [
        [m if _is_same_size(m, n) else None for m, n in zip(_shape(a), _shape(b), strict=True)]
        for a, b in zip(*results, strict=True)
    ]
    for block, yielded in zip(blocks, results, strict=True):
        with ir.InsertionPoint(block):
            scf.YieldOp(values := _values(yielded, shapes))
    op = _create("scf.if", [each.type for each in values], [condition], blocks)
    return _traced(op.results, results[0], shapes)


def repeat_while(
    goes_on: Callable[[Carried], Tensor | Number],
    advance: Callable[[Carried], Carried],
    initial: Carried,
) -> list[Any]:
    """Records an `scf.while`, and returns the final state. Its tensors must keep their shapes."""
    values = _values([0, *initial])  # the first value counts the iterations
    types = [each.type for each in values]
    with _region(types, is_loop=True) as test:
        condition = _truth(goes_on(_traced(test.arguments[1:], initial)))
        report_checks()
        scf.ConditionOp(condition, list(test.arguments))
    with _region(types, is_loop=True) as body:
        state = _next_state(advance(_traced(body.arguments[1:], initial)), initial)
        report_checks()
        scf.YieldOp([(Scalar(body.arguments[0]) + 1).value, *state])
    return _traced(_create("scf.while", types, values, [test, body]).results[1:], initial)


def scan(
    step: Step, initial: Carried, inputs: Sequence[Tensor], reverse: bool = False
) -> tuple[list[Any], list[Tensor]]:
    """Records an `scf.for` over the inputs' rows. Returns the final state and stacked outputs."""
    symbols, length, values = CURRENT.get().symbols, inputs[0].shape[0], _values(initial)
    primitives.require_equal([x.shape[0] for x in inputs], [length] * len(inputs))
    count = symbols.index(length)
    with _region([ir.IndexType.get(), *(x.type for x in values)], is_loop=True) as body:
        row = count - 1 - Index(body.arguments[0]) if reverse else Index(body.arguments[0])
        state, rows = step(
            _traced(body.arguments[1:], initial), [primitives.row_of(x, row) for x in inputs]
        )
        yielded = _next_state(state, initial)
        if any(symbols.is_local(size) for each in rows for size in each.shape):
            raise NotImplementedError("the size of a result may differ from one round to the next")
    outputs = [primitives.empty([length, *each.shape], each.dtype) for each in rows]
    blanks = _values(outputs)
    with ir.InsertionPoint(body):
        stacks = _traced([body.add_argument(x.type, ir.Location.current) for x in blanks], outputs)
        stacks = [primitives.with_row(x, row, y) for x, y in zip(stacks, rows, strict=True)]
        scf.YieldOp([*yielded, *_values(stacks)])
    carried, bounds = [*values, *blanks], [Index(0).value, count.value, Index(1).value]
    op = _create("scf.for", [each.type for each in carried], [*bounds, *carried], [body])
    results = _traced(op.results, [*initial, *outputs])
    return results[: len(initial)], results[len(initial) :]


@contextmanager
def _region(types: Sequence[ir.Type], is_loop: bool = False) -> Iterator[ir.Block]:
    """Records into a new block for `_create`. A loop's first argument must count its iterations."""
    recording = CURRENT.get()
    block = ir.Operation.create("scf.execute_region", regions=1).regions[0].blocks.append(*types)
    outer = recording.checks, recording.rounds
    recording.checks = []
    recording.rounds = (*recording.rounds, *list(block.arguments)[:is_loop])
    try:
        with ir.InsertionPoint(block), recording.symbols.scope():
            yield block
            report_checks()
    finally:
        recording.checks, recording.rounds = outer


def _create(
    name: str, types: Sequence[ir.Type], operands: Sequence[ir.Value], blocks: Sequence[ir.Block]
) -> ir.Operation:
    """Creates an operation around recorded blocks, since only they determine its result types."""
    op = ir.Operation.create(name, types, operands, regions=len(blocks))
    for block, region in zip(blocks, op.regions, strict=True):
        holder = block.owner
        block.append_to(region)
        holder.erase()
    return op


def _truth(predicate: Tensor | Number) -> ir.Value:
    if isinstance(predicate, Tensor):
        return primitives.read_scalar((predicate != 0).int()).differs(0).value
    return CURRENT.get().symbols.scalar(predicate).value


def _next_state(state: Carried, initial: Carried) -> list[ir.Value]:
    for new, old in zip(state, initial, strict=True):
        primitives.require_equal(_shape(new), _shape(old))
    return _values(state, list(map(_shape, initial)))


def _shape(x: Any) -> Sequence[Size]:
    return x.shape if isinstance(x, Tensor) else ()


def _is_same_size(a: Size, b: Size) -> bool:
    return expression_of(a) == expression_of(b)


def _values(items: Carried, shapes: Sequence[Sequence[Size | None]] = ()) -> list[ir.Value]:
    """Flattens tensors and integers to SSA values. Tensors are cast to `shapes`, if given."""
    values = []
    for item, shape in zip(items, shapes or map(_shape, items), strict=True):
        if isinstance(item, Tensor):
            sizes = [None if size is None else static(size) for size in shape]
            parts = item.value if item.is_complex() else [item.value]
            values += [tensors.cast(each, sizes) for each in parts]
        else:
            values.append(CURRENT.get().symbols.scalar(item).to(integer(64)).value)
    return values


def _traced(
    values: Sequence[ir.Value], models: Carried, shapes: Sequence[Sequence[Size | None]] = ()
) -> list[Any]:
    """Undoes `_values`, with the types of `models`. A size of None is read from the tensor."""
    remaining, symbols = iter(values), CURRENT.get().symbols

    def like(model: Any, shape: Sequence[Size | None]) -> Any:
        value = next(remaining)
        if not isinstance(model, Tensor):
            return symbols.unknown(Scalar(value))
        sizes = [
            symbols.unknown(Scalar.of_index(tensors.size(value, axis))) if size is None else size
            for axis, size in enumerate(shape)
        ]
        whole = Parts(value, next(remaining)) if model.is_complex() else value
        return Traced(whole, sizes, model.dtype)

    return list(map(like, models, shapes or map(_shape, models)))
