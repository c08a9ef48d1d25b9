"""The groups around scans and top-k, whose elements depend on those before them in a line."""

from collections.abc import Collection

from tilewright.analysis.dispatches import Kind
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extensions import OPERATOR_NAME, Scan, TopK
from tilewright.mlir.extents import shape_of
from tilewright.stages.dispatch.epilogue import choose_epilogue, results_of
from tilewright.stages.dispatch.outline import Group, describe_shape
from tilewright.stages.dispatch.prologue import choose_prologue

# Top-k sorts its buffer whenever that is full. These bounds make that rare, and the sort short.
_BUFFER_OVER_K, _LEAST_SPARE_KEYS = 3, 32


def scan_group(scan: Scan, taken: Collection[ir.Operation]) -> Group:
    prologue = choose_prologue(scan.source, [scan.op], taken, even_if_free=True)
    before = prologue.members if prologue else []
    epilogue = choose_epilogue(scan.result, taken)
    name = f"{attributes.get(scan.op, OPERATOR_NAME)}_{describe_shape(scan.result)}"
    members = [*before, scan.op, *epilogue]
    return Group(Kind.SCAN, name, members, results_of(scan.result, epilogue), scan.op.location)


def top_k_group(top: TopK) -> Group:
    """The kernel's buffers for keys and places are results that nothing reads."""
    length, kept = shape_of(top.keys)[1], shape_of(top.places)[1]
    wanted = kept.static and max(_BUFFER_OVER_K * kept.static, kept.static + _LEAST_SPARE_KEYS)
    with ops.before(top.op):
        rows, capacity = tensors.shape(top.keys)
        capacity = Index(min(wanted, length.static or wanted)) if wanted else capacity
        spare = [
            tensors.empty([rows, Index(2), capacity], tensors.element_type(each))
            for each in (top.keys, top.places)
        ]
    name = f"{'sort' if kept == length else 'topk'}_{describe_shape(top.keys)}"
    return Group(Kind.TOP_K, name, [top.op], [top.places, *spare], top.op.location)
