"""Stock IREE, given a PyTorch program as its own importer writes it."""

from collections.abc import Callable, Sequence
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np
import torch
from iree.compiler.extras.fx_importer import FxImporter

Call = Callable[..., Any]

_IREE_CPU = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
_UKERNELS = "--iree-llvmcpu-enable-ukernels=all"
IREE_FLAG_SETS = {
    "O3": ["--iree-opt-level=O3"],
    "tiled": ["--iree-opt-data-tiling", _UKERNELS],
    "O3 tiled": ["--iree-opt-level=O3", "--iree-opt-data-tiling", _UKERNELS],
    "early tiled": ["--iree-global-opt-data-tiling", _UKERNELS],
}


def torch_dialect(program: torch.export.ExportedProgram) -> str:
    importer = FxImporter()
    importer.import_program(program.run_decompositions({}), import_symbolic_shape_expressions=True)
    return str(importer.module)


def iree_binary(source: str, flags: Sequence[str]) -> bytes:
    return iree.compiler.compile_str(source, extra_args=[*_IREE_CPU, *flags])


def iree_call(binary: bytes) -> Call:
    """Returns a call that takes torch tensors without a copy, as our own does."""
    config = iree.runtime.Config("local-task")
    module = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
    main = iree.runtime.load_vm_module(module, config).main

    def call(*tensors: torch.Tensor) -> np.ndarray:
        views = [config.device.from_dlpack_capsule(each.__dlpack__()) for each in tensors]
        result = main(*(iree.runtime.DeviceArray(config.device, each) for each in views))
        return (result[0] if isinstance(result, tuple | list) else result).to_host()

    return call
