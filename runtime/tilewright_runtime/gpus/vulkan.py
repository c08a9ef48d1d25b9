"""Asks Vulkan for its devices. Each structure is read as 32-bit words, by the field's position."""

import re
from ctypes import CDLL, Array, addressof, byref, c_uint32, c_uint64, c_void_p, string_at
from itertools import pairwise

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.gpu_info import UNLIMITED, VULKAN, GpuInfo, Present
from tilewright_runtime.gpus.libraries import open_driver

_ADVICE = "install libvulkan1 and your GPU's driver, or mesa-vulkan-drivers to run on the CPU"
_VERSION_1_3, _INCOMPATIBLE_DRIVER = 1 << 22 | 3 << 12, -9
_WORDS = 512

# Members of VkStructureType.
_APPLICATION, _INSTANCE, _FEATURES_1_1, _PROPERTIES_1_1, _FEATURES_1_2 = 0, 1, 49, 50, 51
_FEATURES_2, _PROPERTIES_2 = 1000059000, 1000059001
# In VkPhysicalDeviceProperties2, and in the limits that it ends with.
_API_VERSION, _DRIVER_VERSION, _DEVICE_TYPE, _DEVICE_NAME = 4, 5, 8, 9
_STORAGE_BUFFER_RANGE, _SHARED_BYTES, _INVOCATIONS = 85, 132, 136
# In VkPhysicalDeviceVulkan11Properties.
_SUBGROUP_SIZE, _SUBGROUP_OPERATIONS = 16, 18
_OPERATION_BITS = {"subgroup_shuffle": 0x10, "subgroup_arithmetic": 0x04}
_FEATURE_WORDS = {
    "fp64": (_FEATURES_2, 43),
    "fp16": (_FEATURES_1_2, 11),
    "int64": (_FEATURES_2, 44),
    "int16": (_FEATURES_2, 45),
    "int8": (_FEATURES_1_2, 12),
    "storage16": (_FEATURES_1_1, 4),
    "storage8": (_FEATURES_1_2, 6),
}
# Members of VkPhysicalDeviceType.
_DISCRETE, _CPU = 2, 4

# Mesa 22.3 cuts loops short, and 26.1 does not. It reports its version as 0.0.1.
_OLD_LAVAPIPE_ROUNDS, _FIRST_SOUND_MESA = 65535, 26


def find() -> list[Present]:
    """Lists the devices that support Vulkan 1.3, which IREE needs, with the best first."""
    loader = open_driver("Vulkan", ["libvulkan.so.1"], _ADVICE)
    application, instance = _structure(_APPLICATION), c_void_p()
    application[11] = _VERSION_1_3
    creation = _structure(_INSTANCE)
    _point(creation, 6, application)
    if status := loader.vkCreateInstance(creation, None, byref(instance)):
        if status == _INCOMPATIBLE_DRIVER:
            raise LoadError(f"the Vulkan driver is missing: the loader finds none; {_ADVICE}")
        raise LoadError(f"the Vulkan driver does not start: it reports error {status}")
    try:
        count = c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        handles = (c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), handles)
        found = filter(None, (_describe(loader, c_void_p(each)) for each in handles))
        return [device for _, device in sorted(found, key=lambda each: each[0])]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: CDLL, handle: c_void_p) -> tuple[int, Present] | None:
    """Returns a device's rank and description. A card ranks first, and software last."""
    general, subgroups = _chain(_PROPERTIES_2, _PROPERTIES_1_1).values()
    loader.vkGetPhysicalDeviceProperties2(handle, general)
    if general[_API_VERSION] < _VERSION_1_3:
        return None
    flags = _chain(_FEATURES_2, _FEATURES_1_1, _FEATURES_1_2)
    loader.vkGetPhysicalDeviceFeatures2(handle, flags[_FEATURES_2])
    features = [name for name, (kind, at) in _FEATURE_WORDS.items() if flags[kind][at]]
    features += [
        name for name, bit in _OPERATION_BITS.items() if subgroups[_SUBGROUP_OPERATIONS] & bit
    ]
    name = string_at(addressof(general) + 4 * _DEVICE_NAME).decode(errors="replace")
    is_lavapipe = name.startswith("llvmpipe")
    is_old = is_lavapipe and general[_DRIVER_VERSION] >> 22 < _FIRST_SOUND_MESA
    info = GpuInfo(
        VULKAN,
        "lavapipe" if is_lavapipe else re.sub(r"\W+", "-", name.lower()).strip("-"),
        subgroups[_SUBGROUP_SIZE],
        general[_SHARED_BYTES],
        general[_INVOCATIONS],
        tuple(features),
        general[_STORAGE_BUFFER_RANGE],
        _OLD_LAVAPIPE_ROUNDS if is_old else UNLIMITED,
    )
    kind = general[_DEVICE_TYPE]
    return {_DISCRETE: 0, _CPU: 2}.get(kind, 1), Present(name, info, kind == _CPU)


def _structure(kind: int) -> "Array[c_uint32]":
    return (c_uint32 * _WORDS)(kind)


def _chain(*kinds: int) -> "dict[int, Array[c_uint32]]":
    """Makes a structure of each kind, and links each to the next through `pNext`."""
    structures = list(map(_structure, kinds))
    for first, second in pairwise(structures):
        _point(first, 2, second)
    return dict(zip(kinds, structures, strict=True))


def _point(structure: "Array[c_uint32]", word: int, target: "Array[c_uint32]") -> None:
    c_uint64.from_buffer(structure, 4 * word).value = addressof(target)
