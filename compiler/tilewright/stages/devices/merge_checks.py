"""Reduces the flags of neighbouring checks to one code, which is the number of the first to fail.

    cf.assert %first[] != 1, "an index is out of range"
    cf.assert %second[] != 1, "integer division by zero"

becomes

    %code = %first[] == 1 ? 1 : %second[] == 1 ? 2 : 0
    cf.assert %code != 1, "an index is out of range"
    cf.assert %code != 2, "integer division by zero"

The message then does not depend on the order in which IREE leaves the assertions. The host
computes the code, unless it would wait for a GPU at each flag, or kernels that write a state need
the code too.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensor, tensors
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright.mlir.structured import Operand, generic, is_tensor
from tilewright.patterns.checks import flag_of
from tilewright.stages.devices.assign_devices import resolve_all
from tilewright.targets import Targets
from tilewright_runtime.format.manifest import GPU


def merge_checks(unit: Unit, options: Options) -> None:
    if Targets.are_recorded(unit.op):
        return
    has_state = any(each.state for each in unit.signatures.values())
    first_failure = _in_a_kernel if has_state or GPU in resolve_all(options) else _on_the_host
    for block in dict.fromkeys(each.block for each in ops.walk(unit.op, "cf.assert")):
        for _, run in groupby(ops.operations(block), lambda op: any(map(is_tensor, op.results))):
            if len(flags := {op: flag for op in run if (flag := flag_of(op))}) > 1:
                with ops.before(next(iter(flags))):
                    code = first_failure(list(flags.values()))
                    for number, assertion in enumerate(flags, 1):
                        assertion.operands[0] = code.differs(number).value
    ops.erase_unused(unit.op)


def _on_the_host(flags: Sequence[ir.Value]) -> Scalar:
    code = Scalar.constant(0, integer(32)).value
    for number, flag in reversed(list(enumerate(flags, 1))):
        code = _choose(number, tensor.extract(flag, []), code)
    return Scalar(code)


def _in_a_kernel(flags: Sequence[ir.Value]) -> Scalar:
    codes, blank = tensors.zeros([], integer(32)), Operand(tensors.empty([], integer(32)), ())
    for number, flag in reversed(list(enumerate(flags, 1))):
        codes = generic([Operand(flag, ()), Operand(codes, ())], blank, partial(_choose, number))
    return Scalar(tensor.extract(codes, []))


def _choose(number: int, flag: ir.Value, later: ir.Value, *_old: ir.Value) -> ir.Value:
    return where(Scalar(flag).equals(1), number, Scalar(later)).value
