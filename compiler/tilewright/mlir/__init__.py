"""A small kit over the MLIR Python bindings, which only this module imports."""

from iree.compiler import ir, passmanager
from iree.compiler.dialects import (
    arith,
    cf,
    flow,
    func,
    gpu,
    hal,
    linalg,
    math,
    memref,
    scf,
    tensor,
    util,
    vector,
)

__all__ = [
    "arith",
    "cf",
    "flow",
    "func",
    "gpu",
    "hal",
    "ir",
    "linalg",
    "math",
    "memref",
    "passmanager",
    "scf",
    "tensor",
    "util",
    "vector",
]
