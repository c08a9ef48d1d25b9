"""Chooses among the CPUs that a program has kernels for, and tells the program's module."""

from functools import cache
from typing import Any

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.manifest import Manifest, Variant
from tilewright_runtime.system.cpu import host_architecture, obstacle

IMPORT = "tilewright.target"
"""The function, from a device to a position in `variants`, that the module calls as it loads."""


def choose_variant(manifest: Manifest, forced: str | None) -> Variant | None:
    """The best that runs here, or else the one that comes closest. None if there is no choice."""
    targets = [each.target for each in manifest.variants] or filter(None, [manifest.target])
    names = [each.cpu for each in targets]
    if forced is not None and forced not in names:
        raise LoadError(f"it has no kernels for {forced}, only for {', '.join(names or ['a GPU'])}")
    if not manifest.variants:
        return None
    if forced is not None:
        return manifest.variants[names.index(forced)]
    native = [x for x in manifest.variants if x.target.architecture == host_architecture()]
    return next((x for x in native if not obstacle(x.target)), (native or manifest.variants)[-1])


def imports_of(manifest: Manifest) -> list[Any]:
    """The IREE modules that the program's own needs, besides the HAL."""
    targets = [each.target for each in manifest.variants]
    return [_answering(targets.index(manifest.target))] if manifest.target and targets else []


@cache
def _answering(position: int) -> Any:
    module, function = IMPORT.split(".")
    interface = hal.PyModuleInterface(module, lambda _interface: None)
    interface.export(function, "0r_i", lambda _state, _device: position)
    return interface.create()
