"""Asks AMD's HIP runtime for its devices."""

import re
from ctypes import byref, c_int, create_string_buffer

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.gpu_info import HIP, GpuInfo, Present
from tilewright_runtime.gpus.libraries import open_driver

_NAMES = ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"]
_NO_DEVICE = 100
# More than any release's hipDeviceProp_t.
_PROPERTIES_BYTES = 8192
# The code names its own wavefront size and memory, and runs on its architecture alone.
_WORKGROUP_BYTES = 64 << 10


def find() -> list[Present]:
    driver = open_driver("HIP", _NAMES, "install ROCm")
    count = c_int()
    if (status := driver.hipGetDeviceCount(byref(count))) not in (0, _NO_DEVICE):
        raise LoadError(f"the HIP driver does not start: it reports error {status}")

    def describe(ordinal: int) -> Present:
        """Reads the name, and searches for the architecture, whose offset varies by release."""
        properties = create_string_buffer(_PROPERTIES_BYTES)
        driver.hipGetDeviceProperties(properties, ordinal)
        found = re.search(rb"gfx[0-9a-f]+", properties.raw[len(properties.value) :])
        architecture = found[0].decode() if found else "unknown"
        size = 64 if architecture.startswith("gfx9") else 32
        info = GpuInfo(HIP, architecture, size, _WORKGROUP_BYTES)
        return Present(properties.value.decode(), info, number=ordinal)

    return list(map(describe, range(count.value)))
