"""Merges kernels that pass large tensors to each other into one, which runs strip by strip.

    %across = util.call @blur_dispatch_1_reduction_1032x1024_f32(%image)
    %both = util.call @blur_dispatch_2_reduction_1024x1024_f32(%across)

becomes

    %both = util.call @blur_dispatch_2_chain_1024x1024_f32(%image)

whose function has the operations of both, with `tilewright.chain_stage` on the one that makes
`%across`. It does so where the traffic that is saved outweighs the rows that are computed twice.
The first kernel may also be a contraction or a convolution, as before a norm or a pooling.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.dispatches import Kind, dispatch_calls, record_digest, text_of
from tilewright.codegen.common.bindings import written_argument
from tilewright.codegen.cpu.heads import Head, read_head
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.loops.chains import Chain
from tilewright.loops.cost_model import size_in_bytes
from tilewright.loops.scheduling import KEPT_SHARE_IN_A_CHAIN, Scheduler
from tilewright.mlir import attributes, ir, memo, ops, tags, tensors, util
from tilewright.mlir.structured import is_tensor
from tilewright.stages.dispatch.fusable import all_follow
from tilewright.stages.dispatch.outline import MAX_OPERANDS, describe_shape
from tilewright.targets import Cpu
from tilewright.targets.costs import Costs, costs_of

_MOST_STAGES = 8
_KINDS = (Kind.FUSION, Kind.CONTRACTION, Kind.WINOGRAD)
# The desired and the least numbers of strips. The first balances the load on a large CPU, and the
# second still gives each of its cores one.
_STRIPS, _LEAST_STRIPS = 32, 16
# The strips may fill these shares of the scratch. A head also needs the cache for its weights.
_SHARE, _SHARE_WITH_A_HEAD = 1 / 2, 1 / 4
# The element types that an intermediate may have, since the scratch holds them unconverted.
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
        while (
            len(links) < _MOST_STAGES
            and _is_fusion(links[0])
            and (link := _producer(links, calls, cpus[0]))
        ):
            merged = _merged([link, *links])
            if (text := text_of(merged)) not in plans:
                plans[text] = _plan(merged, cpus)
            gain, rows = plans[text]
            if gain <= saved:
                merged.erase()
                break
            attributes.put(merged, tags.STRIP, rows)
            if best is not None:
                best.erase()
            links, best, saved = [calls.pop(link[0].results[0]), *links], merged, gain
        if best is not None:
            _replace(links, best)


Link = tuple[ir.Operation, ir.Operation]
"""A call, and its function."""


def _is_fusion(link: Link) -> bool:
    return attributes.get(link[1], tags.KIND) == Kind.FUSION


def _can_chain(function: ir.Operation) -> bool:
    results = ops.returned(function)
    values = [*ops.body(function).arguments, *results]
    if attributes.get(function, tags.KIND) not in _KINDS or any(map(written_argument, results)):
        return False
    is_static = all(each.type.has_static_shape for each in values if is_tensor(each))
    return is_static and len({tuple(each.type.shape) for each in results}) == 1


def _producer(links: Sequence[Link], calls: dict[ir.Value, Link], cpu: Cpu) -> Link | None:
    """Picks the latest kernel that feeds large results to the links, and can wait for the last."""
    users, found = [call for call, _ in links], []
    for call in filter(None, map(ops.producer, _operands(links))):
        if call.results[0] not in calls or call.block != users[0].block:
            continue
        others = [x for each in call.results for x in ops.users(each) if x not in users]
        can_wait = all_follow(others, users[-1])
        is_plain = all(str(tensors.element_type(each)) in _ELEMENTS for each in call.results)
        is_large = sum(map(size_in_bytes, call.results)) > 2 * costs_of(cpu).cache_bytes
        longer = [calls[call.results[0]], *links]
        fits = len(_operands(longer)) + len(_results(longer)) <= MAX_OPERANDS
        found += [call] if can_wait and is_plain and is_large and fits else []
    return calls[ops.last_of(found).results[0]] if found else None


def _results(links: Sequence[Link]) -> list[ir.Value]:
    """Lists the chain's results: the last link's, then any others that are read outside it."""
    *earlier, last = calls = [call for call, _ in links]
    inner = (each for call in earlier for each in call.results)
    return [*last.results, *(x for x in inner if any(y not in calls for y in ops.users(x)))]


def _operands(links: Sequence[Link]) -> list[ir.Value]:
    """Lists what the links read from outside."""
    inner = {each for call, _ in links for each in call.results}
    return list(dict.fromkeys(x for call, _ in links for x in call.operands if x not in inner))


def _merged(links: Sequence[Link]) -> ir.Operation:
    """Builds the chain's function by inlining the links' functions."""
    operands, results, (last, model) = _operands(links), _results(links), links[-1]
    types = [each.type for each in operands], [each.type for each in results]
    entry, _, suffix = ops.symbol_name(model).rpartition("_dispatch_")
    name = f"{entry}_dispatch_{suffix.partition('_')[0]}_chain_{describe_shape(last.results[0])}"
    with ops.before(model):
        of = ir.TypeAttr.get(ir.FunctionType.get(*types))
        function = util.FuncOp(name, of, sym_visibility="private").operation
        block = function.regions[0].blocks.append(*types[0])
    mapping = dict(zip(operands, block.arguments, strict=True))
    with ir.InsertionPoint(block), model.location:
        for stage, (call, callee) in enumerate(links):
            arguments = [mapping[each] for each in call.operands]
            mapping.update(zip(ops.body(callee).arguments, arguments, strict=True))
            for op in ops.operations(ops.body(callee))[:-1]:
                ops.clone(op, mapping)
            returned = [mapping[each] for each in ops.returned(callee)]
            mapping.update(zip(call.results, returned, strict=True))
            for at, result in enumerate(call.results if call != last else []):
                attributes.put(mapping[result].owner, tags.CHAIN_STAGE, [stage, at])
                attributes.put(mapping[result].owner, tags.STORED, "it is a stage of a chain")
        util.ReturnOp([mapping[each] for each in results])
    layouts = [f"operand {each.type}, row-major" for each in operands if is_tensor(each)]
    layouts += (f"result {each.type}, row-major" for each in results)
    if not _is_fusion(links[0]):
        attributes.put(function, tags.HEAD, attributes.get(links[0][1], tags.KIND))
    attributes.put(function, tags.KIND, Kind.CHAIN)
    attributes.put(function, tags.DESCRIPTION, {"layouts": layouts})
    return function


@memo.reading_only()
def _plan(function: ir.Operation, cpus: Sequence[Cpu]) -> tuple[float, int]:
    """Returns the cycles that the chain saves, and the height of its strips."""
    kind, costs = attributes.get(function, tags.HEAD), costs_of(cpus[0])
    heads = [read_head(kind, function, cpu, at) if kind else None for at, cpu in enumerate(cpus)]
    if kind and not all(heads):
        return 0, 0
    chains = [Chain.read(function, x) for x in dict.fromkeys(x.row if x else 1 for x in heads)]
    if not chains[0].can_run_in_strips:
        return 0, 0
    scratch = min(costs_of(each).scratch_bytes for each in cpus)
    room = int(scratch * (_SHARE_WITH_A_HEAD if kind else _SHARE))
    rows = min(each.choose_strip(room, _STRIPS) or 0 for each in chains)
    if not rows or chains[0].height < rows * _LEAST_STRIPS:
        return 0, 0
    tallest = max(each.heights(rows)[0] for each in chains)
    left = scratch * (1 - KEPT_SHARE_IN_A_CHAIN * len(chains[0].fusions)) - room
    fits = all(each.scratch_bytes(tallest) <= left for each in heads if each)
    if not fits or not all(each.covers_stored(rows) for each in chains):
        return 0, 0
    return _savings(chains[0], heads[0], rows, costs), rows


def _savings(chain: Chain, head: Head | None, rows: int, costs: Costs) -> float:
    """Prices the traffic that stays in cache, less the work that the strips add."""
    saved, per_byte = 0.0, 1 / costs.far_bytes - 1 / costs.near_bytes
    for stage, strips in zip(chain.stages, chain.strips(rows), strict=True):
        if stage is not chain.stages[-1]:
            # A head's arithmetic would hide the writing of its result in any case.
            unwritten = [x for x in stage.results if stage.fusion and x not in chain.stored]
            saved += sum(map(size_in_bytes, [*stage.results, *unwritten])) * per_byte
        if fusion := stage.fusion:
            # The loop over rows may rule out the schedule that the stage would have alone.
            storing = sum(map(size_in_bytes, stage.results)) / costs.near_bytes
            alone, chained = (
                min(cycles for cycles, _ in Scheduler(each, costs).candidates()) + storing
                for each in (replace(fusion, rows=()), fusion)
            )
            saved += alone - chained * sum(map(len, strips)) / stage.height
        elif head:
            chained = sum(head.cycles(len(each), costs) for each in strips)
            saved += head.cycles(stage.height, costs) - chained
        if saved <= 0:
            break
    return saved


def _replace(links: Sequence[Link], function: ir.Operation) -> None:
    last, results = links[-1][0], _results(links)
    record_digest(function)
    with ir.InsertionPoint(last), ir.Location.fused([call.location for call, _ in reversed(links)]):
        call = util.CallOp([x.type for x in results], ops.symbol_name(function), _operands(links))
    for name in (each for each in last.attributes if each != "callee"):
        call.attributes[name] = last.attributes[name]
    for old, new in zip(results, call.results, strict=True):
        old.replace_all_uses_with(new)
    for old, _ in reversed(links):
        old.erase()
    for _, callee in links:
        callee.erase()
