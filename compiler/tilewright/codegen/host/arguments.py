"""Emits the checks of a call's arguments, and of the buffers that a caller in C brings.

The rules about sizes are the runtime's own, run here with a `Checker` that emits code.
"""

import math

from tilewright.codegen.common.context import Context, Tensor
from tilewright.codegen.host import formulas
from tilewright.codegen.host.formulas import Known, real, whole
from tilewright.mlir.procedures import Word, WordLike, call_at, return_, when
from tilewright.mlir.records import Pointer
from tilewright.mlir.scalars import Scalar
from tilewright_runtime.backends.limits import check_count, check_counts
from tilewright_runtime.backends.native.abi import DTYPE_CODES, Status
from tilewright_runtime.format.checks import COUNT, NUMBER, Checker
from tilewright_runtime.format.costs import dimension_name
from tilewright_runtime.format.signature import Signature, TensorSpec

# `Context.fail` takes a format and so many values.
_MESSAGE_VALUES = 2


def require(context: Context, holds: Scalar, status: Status, text: str, *values: WordLike) -> None:
    """Emits code that fails the call unless a condition holds. The values fill in each `NUMBER`."""
    with when(~holds):
        pattern = text.replace("%", "%%").replace(COUNT, NUMBER).replace(NUMBER, "%ld", len(values))
        return_(call_at(context.fail, context, status, pattern, *[*values, 0, 0][:_MESSAGE_VALUES]))


def check_arguments(
    context: Context, signature: Signature, inputs: Tensor, outputs: Tensor
) -> tuple[list[list[Word]], Known]:
    """Emits the checks, and returns each argument's shape and the sizes that formulas can name.

    An output that has data is a buffer that the caller has brought, and is checked too.
    """

    def check(holds: Scalar, text: str, *values: WordLike) -> None:
        require(context, holds, Status.BAD_ARGUMENT, text, *values)

    def check_reals(holds: Scalar, text: str, *values: Scalar) -> None:
        check(holds, text, *map(whole, values))

    checker = Checker(formulas.INTERPRETER, check_reals, _MESSAGE_VALUES)
    shapes, nameless = [], {}
    for position, spec in enumerate(signature.inputs):
        tensor, where = inputs[position], signature.describe_argument(position)
        code, rank = DTYPE_CODES[spec.dtype.name], len(spec.shape)
        check(tensor.dtype.equals(code), f"{where} has the wrong dtype: expected {spec}")
        check(tensor.rank.equals(rank), f"{where} has rank {NUMBER}: expected {spec}", tensor.rank)
        shapes.append([Pointer(tensor.shape)[axis].get() for axis in range(rank)])
        for axis, (wanted, size) in enumerate(zip(spec.shape, shapes[-1], strict=True)):
            fits = size.equals(wanted) if isinstance(wanted, int) else size >= 0
            check(fits, f"dimension {axis} of {where} is {NUMBER}: expected {spec}", size)
            if wanted is None:
                nameless[dimension_name(spec, axis)] = real(size)
        elements = math.prod(map(real, shapes[-1]), start=real(1))
        check_count(checker, elements)
        check(tensor.data.differs(0) | elements.equals(0), f"{where} has no data")

    known = signature.check_sizes(checker, [list(map(real, shape)) for shape in shapes])
    check_counts(checker, signature, known)
    for position, spec in enumerate(signature.outputs):
        with when((buffer := outputs[position]).data):
            text = f"the buffer for output {position} does not fit {spec}"
            code, rank = DTYPE_CODES[spec.dtype.name], len(spec.shape)
            check(buffer.dtype.equals(code), f"{text}: it has another dtype")
            check(buffer.rank.equals(rank), f"{text}: it has rank {NUMBER}", buffer.rank)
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
            f"dimension {axis} is {NUMBER}, and the result's is {NUMBER}"
        )
        require(context, size.equals(wanted), Status.BAD_ARGUMENT, text, size, wanted)
