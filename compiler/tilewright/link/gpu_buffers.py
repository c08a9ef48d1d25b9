"""Lays a program's buffers out as a GPU needs them."""

from tilewright.targets import Gpu

# The most that Vulkan lets a device ask of a binding's offset.
_ALIGNMENT = 256


def buffer_flags(gpu: Gpu) -> list[str]:
    return [
        f"--iree-stream-resource-min-offset-alignment={_ALIGNMENT}",
        f"--iree-stream-resource-max-allocation-size={gpu.buffer_bytes}",
        f"--iree-stream-resource-max-range={gpu.buffer_bytes}",
    ]
