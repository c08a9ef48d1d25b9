"""Turns each transfer into two copies, through a buffer that both devices can reach.

    %y = flow.tensor.transfer %x to #hal.device.affinity<@accelerator>

becomes

    %source = hal.tensor.export %x
    %target = util.call @transfer_1(%source, %length, %capacity)
    %y = hal.tensor.import %target

where that function does

    hal.device.queue.copy<%cpu> source(%source) target(%staging)
    hal.device.queue.copy<%accelerator> source(%staging) target(%target)

The host waits for each. IREE itself would have one driver work on the memory and the semaphores of
the other, which fails with its thread pool, and frees buffers that are still in use.
"""

from tilewright.analysis.affinities import SYMBOLS, TRANSFER, affinity, device_of, other
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, emit, hal, ir, ops, tensors, util
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.stages.link.allow_empty_tensors import at_least_one
from tilewright.targets import Targets
from tilewright_runtime.backends.iree.memory_kinds import ON_GPU, ON_HOST, STAGING, STAGING_BYTES
from tilewright_runtime.format.manifest import GPU


def lower_transfers(unit: Unit, _options: Options) -> None:
    if not Targets.of(module := unit.op).gpu:
        return
    for number, op in enumerate(ops.walk(module, TRANSFER), 1):
        tensor, *sizes = op.operands
        receiver, of = device_of(op.attributes["target"]), tensor.type
        with ops.before(op):
            allocated, sender = at_least_one(sizes), affinity(other(receiver))
            lengths = [tensors.byte_length(tensor, each).value for each in (sizes, allocated)]
            source = hal.tensor_export(_buffer(), tensor, of, sizes, affinity=sender)
            _define_transfer(module, name := f"transfer_{number}", receiver)
            target = util.CallOp([_buffer()], name, [source, *lengths]).result
            arrived = hal.tensor_import(of, target, of, allocated, affinity=affinity(receiver))
            ops.replace(op, [arrived])


def _define_transfer(module: ir.Operation, name: str, receiver: str) -> None:
    """Defines a transfer's function. Inlined, its waits could be moved before their copies.

    It has one caller: where one of several passes a value twice, IREE merges those two arguments.
    """
    types = [_buffer(), *[ir.IndexType.get()] * 2]
    with ir.InsertionPoint(ops.body(module)):
        function = util.FuncOp(
            name,
            ir.TypeAttr.get(ir.FunctionType.get(types, [_buffer()])),
            sym_visibility="private",
            inlining_policy=ir.Attribute.parse("#util.inline.never"),
        )
    with ir.InsertionPoint(block := function.regions[0].blocks.append(*types)):
        source, (length, capacity) = block.arguments[0], map(Index, block.arguments[1:])
        staging = _staging_buffer(module, f"{name}_staging", capacity)
        target = _allocate(receiver, ON_GPU if receiver == GPU else ON_HOST, capacity)
        _copy(other(receiver), source, staging, length)
        _copy(receiver, staging, target, length)
        util.ReturnOp([target])


def _staging_buffer(module: ir.Operation, name: str, capacity: Index) -> ir.Value:
    """Reuses the last call's buffer, which a global keeps, if that is large enough."""
    with ir.InsertionPoint(ops.body(module)):
        util.GlobalOp(name, _buffer(), sym_visibility="private", is_mutable=True)

    def allocate() -> ir.Value:
        buffer = _allocate(GPU, STAGING, capacity)
        for _ in emit.when(capacity <= STAGING_BYTES):
            util.global_store(buffer, name)
        return buffer

    kept = util.global_load(_buffer(), name)
    is_missing, none = util.cmp_eq(kept, util.null(_buffer())), Index(0).value
    room = emit.choose(is_missing, lambda: none, lambda: hal.buffer_length(kept), none.type)
    return emit.choose_all(
        capacity <= Index(room), lambda: [kept], lambda: [allocate()], [kept.type]
    )[0]


def _buffer() -> ir.Type:
    return ir.Type.parse("!hal.buffer")


def _allocate(device: str, kind: tuple[int, int], length: Index) -> ir.Value:
    kinds = (arith.constant(integer(32), bits) for bits in kind)
    allocator = hal.device_allocator(_device(device))
    return hal.allocator_allocate(allocator, _any_queue(), *kinds, length.value)


def _copy(name: str, source: ir.Value, target: ir.Value, length: Index) -> None:
    device, start, i32 = _device(name), Index(0).value, integer(32)
    no_flags = ir.IntegerAttr.get(integer(64), 0)
    for _ in emit.when(Index(0) < length):
        done = hal.fence_create(device, no_flags)
        fences = util.null(done.type), done
        ranges = source, start, target, start, length.value
        hal.device_queue_copy(device, _any_queue(), *fences, *ranges, no_flags)
        status = hal.fence_await(arith.constant(i32, -1), no_flags, [done])
        util.status_check_ok(status, message="a transfer between devices failed")


def _device(name: str) -> ir.Value:
    return util.global_load(ir.Type.parse("!hal.device"), SYMBOLS[name], is_immutable=True)


def _any_queue() -> ir.Value:
    return arith.constant(integer(64), -1)
