"""A small kit over the MLIR Python bindings, which only this module imports."""

from iree.compiler import ir, passmanager
from iree.compiler.dialects import (
    arith,
    flow,
    func,
    hal,
    linalg,
    memref,
    scf,
    tensor,
    util,
    vector,
)

__all__ = [
    "arith",
    "flow",
    "func",
    "hal",
    "ir",
    "linalg",
    "memref",
    "passmanager",
    "scf",
    "tensor",
    "util",
    "vector",
]
