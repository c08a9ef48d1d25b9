"""Takes the folders of the user's machine out of a module, before it becomes a file.

    cf.assert %ok, "/home/ann/nets/layers.py:7: out of range" loc("/home/ann/nets/layers.py":7:0)

becomes, if `nets` is a package,

    cf.assert %ok, "nets/layers.py:7: out of range" loc("nets/layers.py":7:0)

Locations reach the manifest, IREE's source map and the debug information of every kind of kernel.
"""

from functools import cache

from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.locations import stored_line, stored_path


def make_paths_relative(module: ir.Operation) -> None:
    @cache
    def relative(attribute: ir.Attribute) -> ir.Location:
        match location := ir.Location.from_attr(attribute):
            case ir.FileLineColLoc():
                file = stored_path(location.filename)
                return ir.Location.file(file, location.start_line, location.start_col)
            case ir.CallSiteLoc():
                callee, caller = relative(location.callee.attr), relative(location.caller.attr)
                return ir.Location.callsite(callee, [caller])
            case ir.FusedLoc():
                return ir.Location.fused([relative(each.attr) for each in location.locations])
            case ir.NameLoc():
                return ir.Location.name(location.name_str, relative(location.child_loc.attr))
        return location

    for op in [module, *ops.walk(module)]:
        op.location = relative(op.location.attr)
        for argument in (x for region in op.regions for block in region for x in block.arguments):
            argument.set_location(relative(argument.location.attr))
    for op in ops.walk(module, "cf.assert"):
        attributes.put(op, "msg", stored_line(attributes.get(op, "msg")))
