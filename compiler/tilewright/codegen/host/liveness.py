"""Finds the buffers that a function of IREE's host code still needs at each allocation."""

from tilewright.mlir import ir, ops

ALLOCATIONS = ("stream.resource.alloca", "stream.resource.alloc")
_ASKING = (*ALLOCATIONS, "util.call")


def holds_memory(value: ir.Value) -> bool:
    return str(value.type).startswith(("!stream.resource", "!hal.buffer"))


def successors(block: ir.Block) -> list[ir.Block]:
    """Lists a block's successors, less the fallback for a constant, which can always be mapped."""
    end = ops.terminator(block)
    is_mapping = end.name == "cf.cond_br" and ops.producer(
        end.operands[0], "stream.resource.try_map"
    )
    return list(end.successors)[: 1 if is_mapping else None]


def in_order(function: ir.Operation) -> list[ir.Block]:
    """Lists the reachable blocks, each after those that dominate it."""
    entry = ops.body(function)
    seen, finished, path = {entry}, [], [(entry, iter(successors(entry)))]
    while path:
        if (block := next((x for x in path[-1][1] if x not in seen), None)) is None:
            finished.append(path.pop()[0])
        else:
            seen.add(block)
            path.append((block, iter(successors(block))))
    return finished[::-1]


def live_after(function: ir.Operation) -> dict[ir.Operation, list[ir.Value]]:
    """Maps each allocation and each call to the earlier buffers that are used after it."""
    blocks = in_order(function)
    steps = {block: [(op, _reads(op)) for op in ops.operations(block)][::-1] for block in blocks}
    at_start: dict[ir.Block, dict[ir.Value, None]] = {block: {} for block in blocks}
    found, has_changed = {}, True
    while has_changed:
        has_changed = False
        for block in reversed(blocks):
            live = {value: None for each in successors(block) for value in at_start[each]}
            for op, reads in steps[block]:
                for result in op.results:
                    live.pop(result, None)
                if op.name in _ASKING:
                    found[op] = list(live)
                live |= reads
            for argument in block.arguments:
                live.pop(argument, None)
            has_changed |= live.keys() != at_start[block].keys()
            at_start[block] = live
    return found


def _reads(op: ir.Operation) -> dict[ir.Value, None]:
    if op.name.startswith("arith.") and op.name != "arith.select":
        return {}
    return dict.fromkeys(filter(holds_memory, op.operands))
