"""Lays a program's buffers out as a GPU needs them, once IREE has formed its dispatches."""

from tilewright.analysis.affinities import recorded_device
from tilewright.analysis.gpu_limits import require
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tags, tensors
from tilewright.mlir.structured import is_tensor
from tilewright.stages.link.ownership import shield, storage
from tilewright.targets import Gpu, Targets
from tilewright_runtime.format.gpu_info import UNLIMITED, VULKAN
from tilewright_runtime.format.manifest import GPU

# The most that Vulkan lets a device ask of a binding's offset.
_ALIGNMENT = 256


def buffer_flags(gpu: Gpu) -> list[str]:
    return [
        # Vulkan's driver replays a reused command buffer's copies on the buffers of its first call.
        *(["--iree-hal-indirect-command-buffers=false"] if gpu.api == VULKAN else []),
        # Without this, kernels may read the weights from the mapped file, across the bus.
        "--iree-stream-resource-memory-model=discrete",
        f"--iree-stream-resource-min-offset-alignment={_ALIGNMENT}",
        f"--iree-stream-resource-max-allocation-size={gpu.buffer_bytes}",
        f"--iree-stream-resource-max-range={gpu.buffer_bytes}",
    ]


def fit_buffers(unit: Unit, _options: Options) -> None:
    if not (gpu := Targets.of(module := unit.op).gpu):
        return
    symbols, checked = ir.SymbolTable(module), set[object]()
    for op in ops.walk(module, "flow.dispatch"):
        if recorded_device(op) == GPU:
            if gpu.buffer_bytes != UNLIMITED:
                _check_sizes(op, gpu, checked)
            if tags.DESCRIPTION in ops.launched(op, symbols).attributes:
                _keep_whole(op)


def _keep_whole(dispatch: ir.Operation) -> None:
    """Keeps IREE from binding a slice at any offset, since our kernels load aligned quads."""
    for position, value in enumerate(dispatch.operands):
        if ops.producer(storage(value), "flow.tensor.slice"):
            shield(dispatch, position)
    for update in [x for result in dispatch.results for x in _updates_from(result)]:
        shield(update, list(update.operands).index(update.opview.update, 1))


def _updates_from(part: ir.Value) -> list[ir.Operation]:
    users = ops.users(part)
    found = [op for op in users if op.name == "flow.tensor.update" and op.opview.update == part]
    views = [op.result for op in users if len(op.results) == 1 and storage(op.result) != op.result]
    return [*found, *(op for each in views for op in _updates_from(each))]


def _check_sizes(dispatch: ir.Operation, gpu: Gpu, checked: set[object]) -> None:
    view = dispatch.opview
    dynamic = iter([*view.argument_dims, *view.result_dims])
    for value in filter(is_tensor, [*view.arguments, *dispatch.results]):
        sizes = [next(dynamic) for x in tensors.static_shape(value) if x is None]
        if (key := (value.type, *sizes, dispatch.block)) not in checked:
            checked.add(key)
            message = (
                f"a {value.type} is too large for {gpu.name}, whose buffers hold "
                f"{gpu.buffer_bytes >> 20} MiB; split the work, or place that part on the CPU"
            )
            with ops.before(dispatch):
                require(tensors.byte_length(value, sizes), gpu.buffer_bytes, message)
