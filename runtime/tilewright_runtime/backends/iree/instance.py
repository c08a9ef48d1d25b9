"""A program's IREE module, bound to its devices."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.backends.iree.devices import Binding, vm_instance
from tilewright_runtime.backends.iree.scheduling import wait_politely
from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import GPU, Manifest
from tilewright_runtime.format.variants import IMPORT
from tilewright_runtime.tracing.log import EventLog

IREE_FAILURES = (RuntimeError, ValueError, IndexError, MemoryError)
"""The Python exceptions that IREE's status codes become."""


class Instance:
    """A context of IREE's VM. Like its runner, it serves one call at a time."""

    def __init__(
        self, artifact: Artifact, binding: Binding, has_workers: bool, log: EventLog | None
    ) -> None:
        self.binding = binding
        with log.paused() if log else nullcontext():  # opening the device is not the upload
            instance, before = vm_instance(), _gpu_bytes(binding)
        try:
            # VmModule.mmap wants a writable file, so the mapping is our own.
            module = hal.VmModule.wrap_buffer(instance, artifact.contents)
            modules = [binding.module, *_imports_of(artifact.manifest), module]
            context = hal.VmContext(instance, modules)
        except IREE_FAILURES as error:
            raise LoadError(f"IREE cannot load the program: {cause(error)}") from error
        if log:
            log.weights(_gpu_bytes(binding) - before)
        self._function = cache(module.lookup_function)
        self._invoke = wait_politely(context.invoke) if has_workers else context.invoke

    def call(self, name: str, views: Sequence[Any], count: int) -> list[Any]:
        """Calls a function with buffer views, and returns references to its `count` results."""
        inputs, outputs = hal.VmVariantList(len(views)), hal.VmVariantList(count)
        for view in views:
            inputs.push_ref(view)
        self._invoke(self._function(name), inputs, outputs)
        return list(map(outputs.get_as_ref, range(count)))


def _gpu_bytes(binding: Binding) -> int:
    """Returns the bytes that are allocated on the GPU, or 0 if there is none."""
    if GPU not in binding.devices:
        return 0
    counts = binding.devices[GPU].allocator.statistics
    return counts["device_bytes_allocated"] - counts["device_bytes_freed"]


def _imports_of(manifest: Manifest) -> list[Any]:
    """Returns the module that tells a program for several CPUs which one was chosen."""
    targets = [each.target for each in manifest.variants]
    return [_answering(targets.index(manifest.target))] if manifest.target and targets else []


@cache
def _answering(position: int) -> Any:
    module, function = IMPORT.split(".")
    interface = hal.PyModuleInterface(module, lambda _interface: None)
    interface.export(function, "0r_i", lambda _state, _device: position)
    return interface.create()


def cause(error: Exception) -> str:
    """Returns IREE's message without the C source location before it and the VM stack after it."""
    parts = str(error).splitlines()[0].split("; ")
    causes = [part for part in parts[1:] if part and not part.startswith("while ")]
    return ": ".join(causes) or parts[0]
