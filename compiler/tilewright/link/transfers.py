"""Turns each transfer into two copies, through a buffer that both devices can reach.

    %y = flow.tensor.transfer %x to #hal.device.affinity<@accelerator>

becomes

    %source = hal.tensor.export %x
    hal.device.queue.copy<%cpu> source(%source) target(%staging)
    hal.device.queue.copy<%accelerator> source(%staging) target(%target)
    %y = hal.tensor.import %target

The host waits for each. IREE itself would have one driver work on the memory and the semaphores of
the other, which fails with its thread pool, and frees buffers that are still in use.
"""

from functools import reduce

from tilewright.devices.homes import SYMBOLS, TRANSFER, affinity, device_of, other
from tilewright.mlir import arith, emit, hal, ir, ops, tensors, util
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright_runtime.manifest import GPU
from tilewright_runtime.memory_kinds import ON_GPU, ON_HOST, STAGING


def lower_transfers(module: ir.Operation) -> None:
    for op in ops.walk(module, TRANSFER):
        tensor, *sizes = op.operands
        receiver, buffer_type = device_of(op.attributes["target"]), ir.Type.parse("!hal.buffer")
        sender, dynamic = other(receiver), iter(map(Index, sizes))
        with ops.before(op):
            shape = [next(dynamic) if x is None else x for x in tensors.static_shape(tensor)]
            width = Index(tensors.byte_width(tensors.element_type(tensor)))
            length = reduce(Index.__mul__, shape, width)
            source = hal.tensor_export(
                buffer_type, tensor, tensor.type, sizes, affinity=affinity(sender)
            )
            staging = _allocate(GPU, STAGING, length)
            target = _allocate(receiver, ON_GPU if receiver == GPU else ON_HOST, length)
            _copy(sender, source, staging, length)
            _copy(receiver, staging, target, length)
            arrived = hal.tensor_import(
                tensor.type, target, tensor.type, sizes, affinity=affinity(receiver)
            )
            ops.replace(op, [arrived])


def _allocate(device: str, kind: tuple[int, int], length: Index) -> ir.Value:
    kinds = (arith.constant(integer(32), bits) for bits in kind)
    allocator = hal.device_allocator(_device(device))
    return hal.allocator_allocate(allocator, _any_queue(), *kinds, length.max(1).value)


def _copy(name: str, source: ir.Value, target: ir.Value, length: Index) -> None:
    device, start, i32 = _device(name), Index(0).value, integer(32)
    no_flags = {bits: ir.IntegerAttr.get(integer(bits), 0) for bits in (32, 64)}
    for _ in emit.when(Index(0) < length):
        done = hal.fence_create(device, no_flags[64])
        fences = util.null(done.type), done
        places = source, start, target, start, length.value
        hal.device_queue_copy(device, _any_queue(), *fences, *places, no_flags[64])
        status = hal.fence_await(arith.constant(i32, -1), no_flags[64], [done])
        util.status_check_ok(status, message="a transfer between devices failed")


def _device(name: str) -> ir.Value:
    return util.global_load(ir.Type.parse("!hal.device"), SYMBOLS[name], is_immutable=True)


def _any_queue() -> ir.Value:
    return arith.constant(integer(64), -1)
