"""Lists a program's dispatches once IREE has formed its own, and says why those are not ours."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.affinities import recorded_device
from tilewright.analysis.costs.sizes import Sizes
from tilewright.analysis.costs.work import WorkCounter
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, linalg, ops, tags
from tilewright.mlir.locations import module_path, operator_name, source_line
from tilewright.mlir.structured import as_copy
from tilewright.patterns.contraction import as_contraction
from tilewright.targets import Targets
from tilewright_runtime.format.costs import Work
from tilewright_runtime.format.manifest import MOVES_DATA, DispatchInfo


def _declined_contractions(module: ir.Operation) -> dict[str, str]:
    """Returns the reasons by source location, which outlives IREE's rewrites of attributes."""
    marked = [op for op in ops.walk(module) if tags.DECLINED in op.attributes]
    return {_location_key(op.location): attributes.get(op, tags.DECLINED) for op in marked}


def name_dispatches(module: ir.Operation) -> None:
    """Names IREE's kernels after the user's operator, in place of a word such as `generic`."""
    symbols, names = ir.SymbolTable(module), dict[str, str]()
    for dispatch in ops.walk(module, "flow.dispatch"):
        executable = ops.launched(dispatch, symbols)
        if executable.name != "flow.executable":
            continue
        prefix, old = dispatch.attributes["entry_points"][0].value
        if prefix not in names:
            operator = re.sub(r"\W", "", operator_name(dispatch.location) or "", flags=re.ASCII)
            sizes = "".join(re.findall(r"_[\dD].*", old.removeprefix(prefix)))
            names[prefix] = name = f"{prefix}_{operator.strip('_')}{sizes}" if operator else old
            (export,) = ops.walk(executable, "flow.executable.export")
            (function,) = ops.walk(executable, "func.func")
            export.attributes["function_ref"] = ir.FlatSymbolRefAttr.get(name)
            for each in (export, function):
                attributes.put(each, "sym_name", name)
        entry = ir.SymbolRefAttr.get([prefix, names[prefix]])
        dispatch.attributes["entry_points"] = ir.ArrayAttr.get([entry])


def list_dispatches(
    module: ir.Operation, launches: Sequence[ir.Operation], sizes: Sizes, unit: Unit
) -> list[DispatchInfo]:
    """Describes one entry point's launches in `module`, which IREE has made of the unit."""
    symbols, targets, dispatches = ir.SymbolTable(module), Targets.of(module), []
    declined, counter = _declined_contractions(unit.op), WorkCounter(sizes)
    for dispatch in launches:
        _, name = dispatch.attributes["entry_points"][0].value
        executable, source = ops.launched(dispatch, symbols), source_line(dispatch.location)
        if ours := attributes.get(executable, tags.DESCRIPTION):
            reason = ours.get("reason") and f"{MOVES_DATA}: {ours['reason']}"
            info = DispatchInfo(
                name, "tilewright", reason, source, ours["layouts"], ours["schedule"]
            )
            info = replace(info, scratch_bytes=ours["scratch_bytes"])
            work = Work(**attributes.get(dispatch, tags.WORK) or {})  # edited IR may lack it
        else:
            sides = [("operand", dispatch.operands), ("result", dispatch.results)]
            layouts = [
                f"{side} {value.type}, row-major"
                for side, values in sides
                for value in values
                if isinstance(value.type, ir.ShapedType)
            ]
            info = DispatchInfo(name, "iree", _reason(executable, declined), source, layouts, [])
            (function,) = ops.walk(executable, "func.func")
            processor = targets.processor(recorded_device(dispatch))
            work = counter.count(function, dispatch.opview.arguments, dispatch.results, processor)
        path = module_path(dispatch.location)
        dispatches.append(replace(info, device=recorded_device(dispatch), module=path, work=work))
    return dispatches


def _reason(executable: ir.Operation, declined: dict[str, str]) -> str:
    with_bodies = (op for op in ops.walk(executable) if op.regions)
    work = [op for op in with_bodies if op.name.startswith(("linalg.", "iree_linalg_ext."))]
    for op in work:
        if contraction := as_contraction(op):
            obstacle = declined.get(_location_key(op.location)) or contraction.obstacle()
            return obstacle or "a contraction that only IREE's own passes formed"
        if op.name.startswith("iree_linalg_ext."):
            return f"we have no kernel for {op.name.removeprefix('iree_linalg_ext.')}"
        if linalg.isa_convolution_op(op):
            return "a convolution or a pooling that is not of floats up to f32, or has huge filters"
    if any(map(_reduces, work)) or ops.walk(executable, "linalg.softmax"):
        return "a reduction that we cannot vectorize"
    if not all(as_copy(op) or op.name == "linalg.fill" for op in work):
        return "elementwise work that loops, or that feeds an operation of IREE's"
    return f"{MOVES_DATA}: a result, or an update in place, needs a slice or a copy in memory"


def _location_key(location: ir.Location) -> str:
    """Returns a location's text without the call sites that IREE adds as it inlines."""
    return _location_key(location.callee) if isinstance(location, ir.CallSiteLoc) else str(location)


def _reduces(op: ir.Operation) -> bool:
    maps = linalg.get_indexing_maps(op)
    return maps is not None and len(maps[len(maps) - 1].value.results) < maps[0].value.n_dims
