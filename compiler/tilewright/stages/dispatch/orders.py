"""The groups around scans, top-k and Fourier transforms, which each take whole lines."""

from collections.abc import Collection

from tilewright.analysis.dispatches import Kind
from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extensions import Scan, TopK
from tilewright.mlir.extents import shape_of
from tilewright.patterns.fourier import Fourier
from tilewright.stages.dispatch.epilogue import choose_epilogue, results_of
from tilewright.stages.dispatch.fusable import is_view
from tilewright.stages.dispatch.fusions import Growth, Limits
from tilewright.stages.dispatch.outline import Group, describe_shape
from tilewright.stages.dispatch.prologue import choose_prologue
from tilewright.targets import Cpu, Gpu

# Top-k sorts its buffer whenever it is full. These sizes make that rare, and keep the sort short.
_BUFFER_OVER_K, _LEAST_SPARE_KEYS = 3, 32


def scan_group(scan: Scan, taken: Collection[ir.Operation]) -> Group:
    prologue = choose_prologue(scan.source, [scan.op], taken, even_if_free=True)
    before = prologue.members if prologue else []
    epilogue = choose_epilogue(scan.result, taken)
    name = f"{attributes.get(scan.op, tags.OPERATOR_NAME)}_{describe_shape(scan.result)}"
    members = [*before, scan.op, *epilogue]
    return Group(Kind.SCAN, name, members, results_of(scan.result, epilogue), scan.op.location)


def fourier_group(op: Fourier, taken: Collection[ir.Operation], cpu: Cpu | Gpu) -> Group:
    """Groups a transform with the elementwise work before it, such as a window or twiddles."""
    source = ops.producer(op.source)
    limits = Limits(cpu, reductions=0, other_results=False, unrolled=frozenset({0}))
    before = Growth([source], taken, limits).members if source and is_view(source) else []
    name = f"fourier_{describe_shape(op.source)}"
    return Group(Kind.FOURIER, name, [op.op, *before], [op.op.result], op.op.location)


def top_k_group(top: TopK) -> Group:
    """Groups a top-k alone. Its working buffers of keys and indices are extra, unread results."""
    length, kept = shape_of(top.keys)[1], shape_of(top.indices)[1]
    wanted = kept.static and max(_BUFFER_OVER_K * kept.static, kept.static + _LEAST_SPARE_KEYS)
    with ops.before(top.op):
        rows, capacity = tensors.shape(top.keys)
        capacity = Index(min(wanted, length.static or wanted)) if wanted else capacity
        spare = [
            tensors.empty([rows, Index(2), capacity], tensors.element_type(each))
            for each in (top.keys, top.indices)
        ]
    name = f"{'sort' if kept == length else 'topk'}_{describe_shape(top.keys)}"
    return Group(Kind.TOP_K, name, [top.op], [top.indices, *spare], top.op.location)
