"""Describes a GPU to IREE. Its own table lacks sm_90, and overstates some workgroup memories."""

from tilewright.targets.gpus import Gpu
from tilewright_runtime.format.gpu_info import CUDA, HIP, VULKAN

# IREE's back end, the format of its executables, and further settings.
_BACK_ENDS = {
    CUDA: ("cuda", "cuda-nvptx-fb", []),
    HIP: ("rocm", "rocm-hsaco-fb", ['abi = "hip"', 'ukernels = "none"']),
    VULKAN: ("vulkan-spirv", "vulkan-spirv-fb", []),
}
# Each of IREE's sets: what it always has, and what it has with a feature.
_SETS = {
    "compute": (["fp32", "int32"], {x: x for x in ("fp64", "fp16", "int64", "int16", "int8")}),
    "storage": (["b64", "b32"], {"storage16": "b16", "storage8": "b8"}),
    "subgroup": ([], {f"subgroup_{x}": x for x in ("shuffle", "arithmetic")}),
}
# A SIMD's vector registers for each lane, in bits, by which IREE sizes its tiles on AMD's GPUs.
_AMD_REGISTER_BITS = {64: 16384, 32: 8192}


def gpu_device(gpu: Gpu) -> str:
    """Returns the text of the GPU's `#hal.device.target` attribute."""
    processor = {
        name: "|".join([*always, *(word for x, word in optional.items() if x in gpu.features)])
        for name, (always, optional) in _SETS.items()
    }
    threads, groups = gpu.workgroup_threads, 0xFFFF if gpu.api == VULKAN else 2**31 - 1
    processor |= {
        "subgroup_size_choices": f"[{gpu.subgroup_size}]",
        "max_workgroup_sizes": f"[{threads}, {threads}, 64]",
        "max_thread_count_per_workgroup": str(threads),
        "max_workgroup_memory_bytes": str(gpu.workgroup_bytes),
        "max_workgroup_counts": f"[{groups}, 65535, 65535]",
    }
    if gpu.api == HIP:
        processor |= {
            "max_load_instruction_bits": "128",
            "simds_per_wgp": "4",
            "vgpr_space_bits": str(_AMD_REGISTER_BITS[gpu.subgroup_size]),
        }
    fields = ", ".join(f"{name} = {value}" for name, value in processor.items())
    back_end, form, settings = _BACK_ENDS[gpu.api]
    target = f'<arch = "{gpu.architecture}", features = "{gpu.isa}", wgp = <{fields}>>'
    configuration = ", ".join([*settings, f"iree_codegen.target_info = #iree_gpu.target{target}"])
    executable = f'#hal.executable.target<"{back_end}", "{form}", {{{configuration}}}>'
    return f'#hal.device.target<"{gpu.api}", [{executable}]> : !hal.device'
