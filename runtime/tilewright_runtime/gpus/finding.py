"""Chooses the GPU for a program. IREE would run code on one that gives wrong answers with it."""

from functools import cache

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.gpu_info import CUDA, HIP, TITLES, VULKAN, GpuInfo, Present
from tilewright_runtime.gpus import cuda_driver as cuda
from tilewright_runtime.gpus import hip, torch_tensors, vulkan

_FINDERS = {CUDA: cuda.find, HIP: hip.find, VULKAN: vulkan.find}


def present(api: str) -> list[Present]:
    """Lists the devices, with the best first: on CUDA, the one that PyTorch has selected.

    Raises LoadError if the driver is missing, or has no device.
    """
    if api != CUDA:
        return _find(api)
    selected = torch_tensors.current_device()
    return sorted(_find(api), key=lambda each: each.number != selected)


@cache
def _find(api: str) -> list[Present]:
    if found := _FINDERS[api]():
        return found
    version = " of version 1.3 or later" if api == VULKAN else ""
    raise LoadError(f"there is no {TITLES[api]} device{version}, although the driver is installed")


def suitable(needed: GpuInfo) -> Present:
    built = f"the program was built for {needed.name}"
    try:
        devices = present(needed.api)
    except LoadError as error:
        raise LoadError(f"{built}, but {error}") from None
    faults = []
    for each in devices:
        if not (shortcomings := each.info.shortcomings(needed)):
            return each
        faults.append(f"{each.name} {' and '.join(shortcomings)}")
    target = next(filter(None, (each.info.best_target for each in devices)), None)
    advice = f"compile it with the target '{target}'" if target else "no target runs on such a GPU"
    raise LoadError(f"{built}, but {', and '.join(faults)}; {advice}")
