"""Merges fusions that pass large tensors to each other into one kernel, which runs strip by strip.

    %across = util.call @blur_dispatch_1_reduction_1032x1024_f32(%image)
    %both = util.call @blur_dispatch_2_reduction_1024x1024_f32(%across)

becomes

    %both = util.call @blur_dispatch_2_chain_1024x1024_f32(%image)

whose function has the operations of both, with `tilewright.stage` on the one that makes `%across`.
It does so where the traffic that is saved outweighs the rows that are computed twice.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.dispatches import (
    DESCRIPTION,
    KIND,
    Kind,
    dispatch_calls,
    record_digest,
    text_of,
)
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.loops.chains import STAGE, STRIP, Chain
from tilewright.loops.cost_model import size_in_bytes
from tilewright.loops.scheduling import Scheduler
from tilewright.mlir import attributes, ir, ops, tensors, util
from tilewright.mlir.scatters import SCATTER
from tilewright.mlir.structured import is_tensor
from tilewright.mlir.views import STORED
from tilewright.stages.dispatch.outline import MAX_OPERANDS, describe_shape
from tilewright.targets import Cpu
from tilewright.targets.costs import costs_of
from tilewright.targets.table import MAX_SCRATCH_BYTES

_MOST_STAGES = 8
# Fewer strips could not keep the cores of a large CPU busy.
_LEAST_STRIPS = 32
# The scratch holds these types as they are.
_ELEMENTS = ("i1", "i8", "i16", "i32", "i64", "f32", "f64")


def chain_fusions(unit: Unit, _options: Options) -> None:
    affinities = Affinities(unit.op)
    calls = {
        call.results[0]: (call, x)
        for call, x in dispatch_calls(unit)
        if affinities.cpus(call) and _can_chain(x)
    }
    plans = dict[str, tuple[float, int]]()
    while calls:
        links = [calls.popitem()[1]]
        cpus, best, saved = affinities.cpus(links[0][0]), None, 0.0
        while len(links) < _MOST_STAGES and (link := _producer(links, calls, cpus[0])):
            merged = _merged([link, *links])
            if (text := text_of(merged)) not in plans:
                plans[text] = _plan(merged, cpus)
            gain, rows = plans[text]
            if gain <= saved:
                merged.erase()
                break
            attributes.put(merged, STRIP, rows)
            if best is not None:
                best.erase()
            links, best, saved = [calls.pop(link[0].results[0]), *links], merged, gain
        if best is not None:
            _replace(links, best)


Link = tuple[ir.Operation, ir.Operation]
"""A call, and its function."""


def _can_chain(function: ir.Operation) -> bool:
    results = ops.returned(function)
    values = [*ops.body(function).arguments, *results]
    if attributes.get(function, KIND) != Kind.FUSION or ops.walk(function, SCATTER):
        return False
    is_static = all(each.type.has_static_shape for each in values if is_tensor(each))
    return is_static and len({tuple(each.type.shape) for each in results}) == 1


def _producer(links: Sequence[Link], calls: dict[ir.Value, Link], cpu: Cpu) -> Link | None:
    """Finds the latest fusion whose results are large, and are read by the links alone."""
    users, found = [call for call, _ in links], []
    for call in filter(None, map(ops.producer, _operands(links))):
        if call.results[0] not in calls or call.block != users[0].block:
            continue
        is_own = all(user in users for each in call.results for user in ops.users(each))
        is_plain = all(str(tensors.element_type(each)) in _ELEMENTS for each in call.results)
        is_large = sum(map(size_in_bytes, call.results)) > 2 * costs_of(cpu).cache_bytes
        fits = (
            len(_operands([calls[call.results[0]], *links])) + len(users[-1].results)
            <= MAX_OPERANDS
        )
        found += [call] if is_own and is_plain and is_large and fits else []
    return calls[ops.last_of(found).results[0]] if found else None


def _operands(links: Sequence[Link]) -> list[ir.Value]:
    """Lists what the links read from outside."""
    inner = {each for call, _ in links for each in call.results}
    return list(dict.fromkeys(x for call, _ in links for x in call.operands if x not in inner))


def _merged(links: Sequence[Link]) -> ir.Operation:
    """Makes one function of the links' functions."""
    operands, (last, model) = _operands(links), links[-1]
    types = [each.type for each in operands], [each.type for each in last.results]
    entry, _, suffix = ops.symbol_name(model).rpartition("_dispatch_")
    name = f"{entry}_dispatch_{suffix.partition('_')[0]}_chain_{describe_shape(last.results[0])}"
    with ops.before(model):
        of = ir.TypeAttr.get(ir.FunctionType.get(*types))
        function = util.FuncOp(name, of, sym_visibility="private").operation
        block = function.regions[0].blocks.append(*types[0])
    mapping = dict(zip(operands, block.arguments, strict=True))
    with ir.InsertionPoint(block), model.location:
        for stage, (call, callee) in enumerate(links):
            mapping.update(
                zip(ops.body(callee).arguments, [mapping[x] for x in call.operands], strict=True)
            )
            for op in ops.operations(ops.body(callee))[:-1]:
                ops.clone(op, mapping)
            mapping.update(
                zip(call.results, [mapping[x] for x in ops.returned(callee)], strict=True)
            )
            for at, result in enumerate(call.results if call != last else []):
                attributes.put(mapping[result].owner, STAGE, [stage, at])
                attributes.put(mapping[result].owner, STORED, "it is a stage of a chain")
        util.ReturnOp([mapping[each] for each in last.results])
    layouts = [f"operand {each.type}, row-major" for each in operands if is_tensor(each)]
    layouts += (f"result {each.type}, row-major" for each in last.results)
    attributes.put(function, KIND, Kind.CHAIN)
    attributes.put(function, DESCRIPTION, {"layouts": layouts})
    return function


def _plan(function: ir.Operation, cpus: Sequence[Cpu]) -> tuple[float, int]:
    """Returns the cycles that the chain saves, and the height of its strips."""
    chain, costs = Chain.read(function), costs_of(cpus[0])
    room = min(min(costs_of(each).cache_bytes for each in cpus), MAX_SCRATCH_BYTES // 2)
    if not chain.can_run_in_strips or not (rows := chain.choose_strip(room, _LEAST_STRIPS)):
        return 0, 0
    saved = 0.0
    for at, (stage, heights) in enumerate(zip(chain.stages, chain.heights(rows), strict=True)):
        size = sum(map(size_in_bytes, stage.results))
        # A loop over its rows may keep a stage from the schedule that it would have alone.
        alone, chained = (
            min(cycles for cycles, _ in Scheduler(each, costs).candidates())
            + size / costs.near_bytes
            for each in (replace(stage, rows=()), stage)
        )
        saved += alone - chained * sum(heights) / chain.height(at)
        if stage is not chain.stages[-1]:
            saved += 2 * size * (1 / costs.far_bytes - 1 / costs.near_bytes)
    return saved, rows


def _replace(links: Sequence[Link], function: ir.Operation) -> None:
    last = links[-1][0]
    record_digest(function)
    with ir.InsertionPoint(last), ir.Location.fused([call.location for call, _ in reversed(links)]):
        call = util.CallOp(
            [x.type for x in last.results], ops.symbol_name(function), _operands(links)
        )
    for name in (each for each in last.attributes if each != "callee"):
        call.attributes[name] = last.attributes[name]
    ops.replace(last, call.results)
    for old, _ in reversed(links[:-1]):
        old.erase()
    for _, callee in links:
        callee.erase()
