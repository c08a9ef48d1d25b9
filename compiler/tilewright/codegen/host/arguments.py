"""Emits the checks of a call's arguments: those of `Signature.check`, and the limit on sizes."""

import math

from tilewright.codegen.common.context import Context, Tensor
from tilewright.codegen.host import formulas
from tilewright.codegen.host.formulas import Known, real, whole
from tilewright.mlir.procedures import Word, WordLike, call_at, return_, when
from tilewright.mlir.records import Pointer
from tilewright.mlir.scalars import Scalar
from tilewright_runtime.backends.limits import MAX_ELEMENTS
from tilewright_runtime.backends.native.abi import DTYPE_CODES, Status
from tilewright_runtime.format import sizes
from tilewright_runtime.format.costs import dimension_name
from tilewright_runtime.format.signature import Signature, TensorSpec

_NUMBER = "\0"


def require(context: Context, holds: Scalar, status: Status, text: str, *values: WordLike) -> None:
    """Ends the call unless it holds. The values, two at most, take the places of `_NUMBER`."""
    with when(~holds):
        pattern = text.replace("%", "%%").replace(_NUMBER, "%ld", len(values))
        return_(call_at(context.fail, context, status, pattern, *[*values, 0, 0][:2]))


def check_arguments(
    context: Context, signature: Signature, inputs: Tensor, outputs: Tensor
) -> tuple[list[list[Word]], Known]:
    """Each argument's shape, and the sizes that formulas can name.

    An output that has data is a buffer that the caller has brought, and is checked too.
    """

    def check(holds: Scalar, text: str, *values: WordLike) -> None:
        require(context, holds, Status.BAD_ARGUMENT, text, *values)

    def check_count(elements: Scalar) -> None:
        text = f"with these sizes a tensor has {_NUMBER} elements, and the limit is {MAX_ELEMENTS}"
        check(elements <= MAX_ELEMENTS, f"{text}; split the call", whole(elements))

    shapes, uses, nameless = [], [], {}
    for position, spec in enumerate(signature.inputs):
        tensor, where = inputs[position], f"argument {position} ({spec.name})"
        code, rank = DTYPE_CODES[spec.dtype.name], len(spec.shape)
        check(tensor.dtype.equals(code), f"{where} has the wrong dtype: expected {spec}")
        check(tensor.rank.equals(rank), f"{where} has rank {_NUMBER}: expected {spec}", tensor.rank)
        shapes.append([Pointer(tensor.shape)[axis].get() for axis in range(rank)])
        for axis, (wanted, size) in enumerate(zip(spec.shape, shapes[-1], strict=True)):
            place = f"dimension {axis} of {where}"
            is_fixed = isinstance(wanted, int)
            fits = size.equals(wanted) if isinstance(wanted, int) else size >= 0
            check(fits, f"{place} is {_NUMBER}: expected {spec}", size)
            if isinstance(wanted, str):
                uses.append((wanted, size, place))
            elif not is_fixed:
                nameless[dimension_name(spec, axis)] = real(size)
        elements = math.prod(map(real, shapes[-1]), start=real(1))
        check_count(elements)
        check(tensor.data.differs(0) | elements.equals(0), f"{where} has no data")

    known, origins = dict[str, Scalar](), dict[str, str]()
    for formula, size, place in sorted(uses, key=lambda use: not use[0].isidentifier()):
        known |= formulas.solve(formula, size, known)
        origin = origins.setdefault(formula, place)
        if (value := formulas.evaluate(formula, known)) is not None:
            rule = f"equal {origin}" if origin != place else f"be {formula}"
            text = f"{place} is {_NUMBER}, but must {rule}, which is {_NUMBER}"
            check(value.equals(real(size)), text, size, whole(value))
    for name, value in known.items():
        low, high = signature.ranges.get(name, (0, None))
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        text = f"{origins.get(name, name)} is {_NUMBER}, but must be {bounds}"
        check((value >= low) & (value <= (math.inf if high is None else high)), text, whole(value))
    for guard in signature.guards:
        names = sorted(sizes.names_in(guard) & known.keys())[:2]
        facts = " and ".join(f"{x} ({origins.get(x, 'derived')}) is {_NUMBER}" for x in names)
        value = formulas.evaluate(guard, known)
        holds = abs(real(0) if value is None else value) > 0
        check(holds, f"the program needs {guard}, but {facts}", *(whole(known[x]) for x in names))
    results = ("*".join(f"({x})" for x in (1, *spec.shape)) for spec in signature.outputs)
    for formula in dict.fromkeys([*signature.element_counts, *results]):
        if (value := formulas.evaluate(formula, known)) is not None:
            check_count(value)
    for position, spec in enumerate(signature.outputs):
        with when((buffer := outputs[position]).data):
            text = f"the buffer for output {position} does not fit {spec}"
            check(
                buffer.dtype.equals(DTYPE_CODES[spec.dtype.name]), f"{text}: it has another dtype"
            )
            check(
                buffer.rank.equals(len(spec.shape)), f"{text}: it has rank {_NUMBER}", buffer.rank
            )
            for axis, wanted in enumerate(spec.shape):
                if (value := formulas.evaluate(f"({wanted})", known)) is not None:
                    check_buffer_size(context, outputs, position, spec, axis, whole(value))
    return shapes, known | nameless


def check_buffer_size(
    context: Context, outputs: Tensor, position: int, spec: TensorSpec, axis: int, wanted: Word
) -> None:
    """Checks one dimension of an output, if the caller has brought a buffer for it."""
    with when((buffer := outputs[position]).data):
        size = Pointer(buffer.shape)[axis].get()
        text = (
            f"the buffer for output {position} does not fit {spec}: "
            f"dimension {axis} is {_NUMBER}, and the result's is {_NUMBER}"
        )
        require(context, size.equals(wanted), Status.BAD_ARGUMENT, text, size, wanted)
