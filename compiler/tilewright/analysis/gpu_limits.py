"""Refuses work beyond a GPU's limits, where the GPU would silently give a wrong answer.

A static size is checked at compile time, and a dynamic one by the host in each call.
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
