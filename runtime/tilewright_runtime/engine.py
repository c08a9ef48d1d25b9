"""A program's module, instantiated on one device."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.runtime import _binding as hal

from tilewright_runtime import tensors
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.devices import inline_device, vm_instance
from tilewright_runtime.errors import ArgumentError, LoadError, RunError
from tilewright_runtime.scheduling import wait_politely

# The Python exceptions that IREE's status codes become.
_IREE_FAILURES = (RuntimeError, ValueError, IndexError, MemoryError)


class Engine:
    def __init__(self, artifact: Artifact, device: Any) -> None:
        self._device = device
        signature = artifact.manifest.signature
        self._input_dtypes = [spec.dtype for spec in signature.inputs]
        self._output_dtypes = [spec.dtype for spec in signature.outputs]
        self._lock = threading.Lock()  # a VM context serves one call at a time
        instance = vm_instance()
        try:
            # VmModule.mmap wants a writable file, so the mapping is our own.
            module = hal.VmModule.wrap_buffer(instance, artifact.contents)
            modules = [hal.create_hal_module(instance, device), module]
            self._context = hal.VmContext(instance, modules)
        except _IREE_FAILURES as error:
            raise LoadError(f"IREE cannot load the program: {error}") from error
        self._main = module.lookup_function("main")
        invoke = self._context.invoke
        self._invoke = invoke if device is inline_device() else wait_politely(invoke)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Runs checked arguments. The results are torch tensors if any argument is one."""
        device, dtypes = self._device, self._output_dtypes
        inputs, outputs = hal.VmVariantList(len(arguments)), hal.VmVariantList(len(dtypes))
        wants_torch = False
        for argument, dtype in zip(arguments, self._input_dtypes, strict=True):
            if tensors.is_torch(argument):
                wants_torch = True
                inputs.push_ref(tensors.from_torch(device, argument, dtype))
            elif isinstance(argument, np.ndarray | np.generic):
                inputs.push_ref(tensors.from_numpy(device, argument, dtype))
            else:
                kind = type(argument).__name__
                raise ArgumentError(f"expected a numpy array or a torch tensor, got {kind}")
        try:
            with self._lock:
                self._invoke(self._main, inputs, outputs)
        except _IREE_FAILURES as error:
            raise RunError(f"the call failed: {_cause(error)}") from error
        results = []
        for index, dtype in enumerate(dtypes):
            view = outputs.get_as_object(index, hal.HalBufferView)
            results.append(
                tensors.to_torch(device, view, dtype)
                if wants_torch
                else tensors.to_numpy(view, dtype)
            )
        return results


def _cause(error: Exception) -> str:
    """IREE's message without the C source location before it and the VM stack after it."""
    parts = str(error).splitlines()[0].split("; ")
    causes = [part for part in parts[1:] if part and not part.startswith("while ")]
    return ": ".join(causes) or parts[0]
