"""A program's IREE module, bound to its devices."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.backends.iree.devices import Binding, vm_instance
from tilewright_runtime.backends.iree.scheduling import wait_politely
from tilewright_runtime.errors import LoadError, RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.variants import imports_of
from tilewright_runtime.tracing.log import EventLog

IREE_FAILURES = (RuntimeError, ValueError, IndexError, MemoryError)
"""The Python exceptions that IREE's status codes become."""


class Instance:
    def __init__(
        self, artifact: Artifact, binding: Binding, has_workers: bool, log: EventLog | None
    ) -> None:
        self._binding = binding
        self._lock = threading.Lock()  # a VM context serves one call at a time
        instance = vm_instance()
        try:
            # VmModule.mmap wants a writable file, so the mapping is our own.
            self._module = hal.VmModule.wrap_buffer(instance, artifact.contents)
            with log.loading(binding) if log else nullcontext():
                self._context = hal.VmContext(
                    instance, [binding.module, *imports_of(artifact.manifest), self._module]
                )
        except IREE_FAILURES as error:
            raise LoadError(f"IREE cannot load the program: {cause(error)}") from error
        self._invoke = wait_politely(self._context.invoke) if has_workers else self._context.invoke

    def function(self, name: str) -> Any:
        return self._module.lookup_function(name)

    def call(
        self, function: Any, views: Sequence[Any], count: int, log: EventLog | None = None
    ) -> list[Any]:
        """From buffer views, or references to them, to `count` references."""
        inputs, outputs = hal.VmVariantList(len(views)), hal.VmVariantList(count)
        for view in views:
            inputs.push_ref(view)
        with self._lock:
            if log is None:
                self._invoke(function, inputs, outputs)
            else:
                with log.invoking(self._binding, views):
                    self._invoke(function, inputs, outputs)
        results = list(map(outputs.get_as_ref, range(count)))
        if log:
            log.returned(results)
        return results


def failed_call(error: Exception) -> RunError:
    return RunError(f"the call failed: {cause(error)}")


def cause(error: Exception) -> str:
    """IREE's message without the C source location before it and the VM stack after it."""
    parts = str(error).splitlines()[0].split("; ")
    causes = [part for part in parts[1:] if part and not part.startswith("while ")]
    return ": ".join(causes) or parts[0]
