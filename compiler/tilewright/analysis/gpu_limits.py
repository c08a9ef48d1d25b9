"""Refuses work that is beyond a GPU's limits, where it would give a wrong answer and no error.

What is static is refused now, and the rest is checked by the host in each call.
"""

from tilewright.mlir import attributes, cf, tags
from tilewright.mlir.emit import Index
from tilewright.mlir.locations import located
from tilewright_runtime import CompileError


def require(amount: Index, limit: int, message: str) -> None:
    holds = amount <= limit
    if holds is False:
        raise CompileError(located(message))
    if holds is not True:
        attributes.put(cf.AssertOp(holds, located(message)).operation, tags.LIMIT, True)
