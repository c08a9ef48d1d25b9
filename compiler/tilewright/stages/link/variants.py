"""Makes a program with kernels for several CPUs choose one of them as it loads.

IREE compiles a variant of each executable for each CPU, and uses the one whose condition holds. A
condition can only query the device, so each asks a question that no device knows:

    hal.device.query key("tilewright.target" :: "x86-64-v4")

Once IREE has moved those to the host's initializers, each becomes a call to an optional import.
Our runtime supplies it. For any other, the module's own function asks for the CPU's features.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from tilewright.mlir import arith, attributes, emit, hal, ir, ops, util
from tilewright.mlir.scalars import integer
from tilewright.toolchain.cpu_devices import describe
from tilewright_runtime.format.manifest import TargetInfo
from tilewright_runtime.format.variants import IMPORT
from tilewright_runtime.system.cpu import CHECKED_FEATURES, TILES

_DETECT = "tilewright_detect_target"
# IREE cannot detect these. No CPU lacks them that has the other features of a target with them.
_IMPLIED = {"gfni"}
_IREE_NAMES = {TILES: "amx-int8"}


def add_conditions(module: ir.Operation) -> None:
    for variant in ops.walk(module, "hal.executable.variant"):
        target = str(variant.attributes["target"])
        if '"llvm-cpu"' not in target or ops.walk(variant, "hal.executable.condition"):
            continue
        device = ir.Type.parse("!hal.device")
        signature = ir.TypeAttr.get(ir.FunctionType.get([device], [integer(1)]))
        with ir.InsertionPoint.at_block_begin(ops.body(variant)), variant.location:
            condition = hal.ExecutableConditionOp(signature)
            with ir.InsertionPoint(block := condition.regions[0].blocks.append(device)):
                hal.ReturnOp([_query(block.arguments[0], IMPORT, describe(target).cpu)])


def answer_conditions(module: ir.Operation, targets: Sequence[TargetInfo]) -> None:
    """Replaces the queries by calls, after IREE's phase `hal`. Targets are in manifest order."""
    every = ops.walk(module, "hal.device.query")
    queries = [op for op in every if attributes.get(op, "category") == IMPORT]
    if not queries:
        return
    i32, names = integer(32), [each.cpu for each in targets]
    with ir.InsertionPoint.at_block_begin(ops.body(module)):
        signature = ir.TypeAttr.get(ir.FunctionType.get([queries[0].operands[0].type], [i32]))
        supplied, own = (
            util.FuncOp(x, signature, sym_visibility="private") for x in (IMPORT, _DETECT)
        )
    supplied.attributes["vm.fallback"] = ir.FlatSymbolRefAttr.get(_DETECT)
    with ir.InsertionPoint(block := own.regions[0].blocks.append(queries[0].operands[0].type)):
        util.ReturnOp([_detect(block.arguments[0], targets, _binaries(module, targets))])
    for query in queries:
        with ops.before(query):
            chosen = util.CallOp([i32], IMPORT, [query.operands[0]]).result
            number = arith.constant(i32, names.index(attributes.get(query, "key")))
            is_chosen = arith.cmpi(arith.CmpIPredicate.eq, chosen, number)
            ops.replace(query, [arith.constant(integer(1), 1), is_chosen])


def library_checksums(module: ir.Operation, targets: Sequence[TargetInfo]) -> dict[str, int]:
    """Returns the CRC-32 of each CPU's library. IREE stores equal ones once, so names fail."""
    return {
        name: zlib.crc32(np.asarray(binary.attributes["data"]).tobytes())
        for name, binary in _binaries(module, targets).items()
    }


def in_module_order(targets: Sequence[TargetInfo]) -> list[TargetInfo]:
    """Sorts the targets as IREE orders the variants of an executable."""
    return sorted(targets, key=lambda each: each.architecture)


def _binaries(module: ir.Operation, targets: Sequence[TargetInfo]) -> dict[str, ir.Operation]:
    found = ops.walk(module, "hal.executable.binary")
    found = [op for op in found if attributes.get(op, "format").startswith("embedded-elf")]
    return {x.cpu: op for x, op in zip(in_module_order(targets), found, strict=bool(found))}


def _detect(
    device: ir.Value, targets: Sequence[TargetInfo], binaries: dict[str, ir.Operation]
) -> ir.Value:
    """Emits the position of the first target that fits. An architecture's last is assumed to."""
    i32, floors = integer(32), {each.architecture: each for each in targets}
    is_native = {}
    for architecture, floor in floors.items():
        binary = binaries[floor.cpu]
        fits = _query(device, "hal.executable.format", attributes.get(binary, "format"))
        # IREE looks at the CPU when it loads its first executable, and until then sees no feature.
        for _ in emit.when(fits):
            _load(device, binary)
        is_native[architecture] = fits
    chosen = arith.constant(i32, -1)
    for position, target in reversed(list(enumerate(targets))):
        beyond = set(target.features) - set(floors[target.architecture].features) - _IMPLIED
        fits = is_native[target.architecture]
        for feature in sorted(beyond & CHECKED_FEATURES):
            fits = arith.andi(fits, _query(device, "hal.cpu", _IREE_NAMES.get(feature, feature)))
        chosen = arith.select(fits, arith.constant(i32, position), chosen)
    return chosen


def _load(device: ir.Value, binary: ir.Operation) -> None:
    symbol = ir.SymbolRefAttr.get([ops.symbol_name(binary.parent), ops.symbol_name(binary)])
    any_queue = arith.constant(integer(64), -1)
    loaded = ir.Operation.create(
        "hal.executable.create",
        [ir.Type.parse("!hal.executable")],
        [device, any_queue],
        {"executable_target": symbol},
    )
    util.OptimizationBarrierOp([loaded.result.type], [loaded.result])


def _query(device: ir.Value, category: str, key: str) -> ir.Value:
    """Emits a yes-or-no query of the device, which is false if the device does not know the key."""
    truth = integer(1)
    no = ir.IntegerAttr.get(truth, 0)
    return hal.DeviceQueryOp(truth, truth, device, category, key, default_value=no).results[1]
