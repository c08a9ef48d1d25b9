"""Makes one number of neighbouring checks' flags, so that the host waits for a GPU only once.

    cf.assert %first[] == 0, "an index is out of range"
    cf.assert %second[] == 0, "integer division by zero"

becomes

    %code = linalg.generic ins(%first, %second) { %first ? 1 : %second ? 2 : 0 }
    cf.assert %code[] != 1, "an index is out of range"
    cf.assert %code[] != 2, "integer division by zero"

On the CPU the host reads each flag for free, and a kernel for the code would cost more.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensor, tensors
from tilewright.mlir.checks import flag_of
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright.mlir.structured import Operand, generic, is_tensor
from tilewright.stages.devices.assign_devices import resolve_all
from tilewright.targets import Targets
from tilewright_runtime.manifest import GPU


def merge_checks(unit: Unit, options: Options) -> None:
    if Targets.are_recorded(unit.op) or GPU not in resolve_all(options):
        return
    for block in dict.fromkeys(each.block for each in ops.walk(unit.op, "cf.assert")):
        for _, run in groupby(ops.operations(block), lambda op: any(map(is_tensor, op.results))):
            if len(assertions := list(filter(flag_of, run))) > 1:
                _merge(assertions)
    ops.erase_unused(unit.op)


def _merge(assertions: Sequence[ir.Operation]) -> None:
    def choose(number: int, flag: ir.Value, later: ir.Value, _old: ir.Value) -> ir.Value:
        return where(Scalar(flag).differs(0), number, Scalar(later)).value

    numbered = list(enumerate(assertions, 1))
    with ops.before(assertions[0]):
        codes, blank = tensors.zeros([], integer(32)), Operand(tensors.empty([], integer(32)), ())
        for number, each in reversed(numbered):
            inputs = [Operand(flag_of(each), ()), Operand(codes, ())]
            codes = generic(inputs, blank, partial(choose, number))
        code = Scalar(tensor.extract(codes, []))
        for number, each in numbered:
            each.operands[0] = code.differs(number).value
