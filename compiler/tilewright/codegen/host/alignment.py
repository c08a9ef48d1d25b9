"""Finds how each argument must be aligned for the kernels to read it in place.

Our kernels for the CPU ask no more than the size of an element, so numpy's arrays and malloc's
memory serve as they are. All other kernels take every buffer to start a cache line.
"""

from tilewright.codegen.common.context import ALIGNMENT
from tilewright.mlir import ir, ops
from tilewright_runtime.format.manifest import Manifest

_REGIONS = ("stream.cmd.execute", "stream.cmd.concurrent", "stream.cmd.serial")
_VIEWS = ("stream.tensor.import", "stream.resource.subview", "stream.timepoint.await")
_INDIFFERENT = (
    *("hal.buffer_view.assert", "hal.buffer_view.dim"),
    *("stream.cmd.copy", "stream.resource.load", "stream.tensor.export"),
)


def argument_alignments(entry: ir.Operation, manifest: Manifest) -> list[int]:
    if manifest.gpu:
        return [ALIGNMENT] * len(manifest.signature.inputs)
    ours = {each.name for each in manifest.dispatches if each.generator == "tilewright"}

    def may_reach_iree(value: ir.Value) -> bool:
        return any(passes_on(use.owner.operation, use.operand_number) for use in value.uses)

    def passes_on(op: ir.Operation, position: int) -> bool:
        if op.name in _REGIONS:
            return may_reach_iree(ops.body(op).arguments[position])
        if op.name in _VIEWS:
            return may_reach_iree(op.results[position])
        if op.name == "stream.cmd.dispatch":
            return op.attributes["entry_points"][0].value[-1] not in ours
        return op.name not in _INDIFFERENT

    return [
        ALIGNMENT if may_reach_iree(argument) else spec.dtype.numpy.itemsize
        for spec, argument in zip(
            manifest.signature.inputs, ops.body(entry).arguments, strict=False
        )
    ]
