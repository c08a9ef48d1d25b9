"""A program's IREE module, bound to its devices."""

import threading
from collections.abc import Sequence
from typing import Any

from iree.runtime import _binding as hal

from tilewright_runtime.artifact import Artifact
from tilewright_runtime.devices import vm_instance
from tilewright_runtime.errors import LoadError, RunError
from tilewright_runtime.scheduling import wait_politely

IREE_FAILURES = (RuntimeError, ValueError, IndexError, MemoryError)
"""The Python exceptions that IREE's status codes become."""


class Instance:
    def __init__(self, artifact: Artifact, hal_module: Any, has_workers: bool) -> None:
        self._lock = threading.Lock()  # a VM context serves one call at a time
        instance = vm_instance()
        try:
            # VmModule.mmap wants a writable file, so the mapping is our own.
            self._module = hal.VmModule.wrap_buffer(instance, artifact.contents)
            self._context = hal.VmContext(instance, [hal_module, self._module])
        except IREE_FAILURES as error:
            raise LoadError(f"IREE cannot load the program: {cause(error)}") from error
        self._invoke = wait_politely(self._context.invoke) if has_workers else self._context.invoke

    def function(self, name: str) -> Any:
        return self._module.lookup_function(name)

    def call(self, function: Any, views: Sequence[Any], count: int) -> list[Any]:
        """From buffer views, or references to them, to `count` references."""
        inputs, outputs = hal.VmVariantList(len(views)), hal.VmVariantList(count)
        for view in views:
            inputs.push_ref(view)
        with self._lock:
            self._invoke(function, inputs, outputs)
        return list(map(outputs.get_as_ref, range(count)))


def bind(*devices: Any) -> Any:
    """IREE's module for these devices. Binding two takes each out of any module that it is in."""
    return hal.create_hal_module(vm_instance(), devices=list(devices))


def failed_call(error: Exception) -> RunError:
    return RunError(f"the call failed: {cause(error)}")


def cause(error: Exception) -> str:
    """IREE's message without the C source location before it and the VM stack after it."""
    parts = str(error).splitlines()[0].split("; ")
    causes = [part for part in parts[1:] if part and not part.startswith("while ")]
    return ": ".join(causes) or parts[0]
