"""A small kit over the MLIR Python bindings, which only this module imports."""

# mypy: implicit-reexport
# ruff: noqa: F401
import sys
from types import ModuleType

from iree.compiler import ir, passmanager
from iree.compiler.dialects import (
    arith,
    cf,
    flow,
    func,
    gpu,
    hal,
    linalg,
    llvm,
    math,
    memref,
    scf,
    tensor,
    util,
    vector,
)

# These dialects have no Python module. Without an empty one, the bindings would search for it again
# whenever they wrap one of the dialect's types or values.
for _name in ("torch", "torch_c", "iree_linalg_ext"):
    sys.modules.setdefault(f"iree.compiler.dialects.{_name}", ModuleType(_name))
