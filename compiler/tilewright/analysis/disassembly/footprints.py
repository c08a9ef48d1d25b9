"""The memory that each kernel takes for itself, read from its code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.analysis.disassembly import elf, gpu_code
from tilewright.analysis.disassembly.instructions import decode
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.gpu_info import CUDA, HIP, VULKAN
from tilewright_runtime.format.manifest import CPU, GPU

_WORD = 8
_GROWS_STACK = re.compile(
    r"sub \$(?P<x86>\w+),%rsp|sub sp, sp, #(?P<arm>\w+)(?P<pages>, lsl #12)?"
    r"|st[pr] .*\[sp, #-(?P<stored>\w+)\]!|sub x\d+, sp, #(?P<aligned>\w+)(?P<more>, lsl #12)?"
)
_HIP = re.compile(
    r"\.amdhsa_kernel (\w+).*?group_segment_fixed_size (\d+).*?private_segment_fixed_size (\d+)",
    re.DOTALL,
)
_SPIRV_ARRAY = re.compile(r"array<(\d+) x (?:vector<(\d+)x)?[a-z]+(\d+)")


@dataclass(frozen=True)
class Footprint:
    kernel: str
    device: str
    workgroup: int
    """The bytes of shared memory on a GPU, or of each worker's scratch on the CPU."""
    stack: int
    """The bytes of each thread's stack. A GPU driver's compiler may add spilled registers."""


def footprints(artifact: Artifact) -> list[Footprint]:
    manifest, found = artifact.manifest, []
    scratch = {
        each.name: each.scratch_bytes for each in manifest.all_dispatches if each.device == CPU
    }
    for library in artifact.libraries.values() if manifest.target else []:
        found += [
            Footprint(x.name, CPU, scratch[x.name], _stack(x, manifest.target.architecture))
            for x in elf.functions(library)
            if x.name in scratch and manifest.target
        ]
    if manifest.gpu and any(each.device == GPU for each in manifest.all_dispatches):
        found += {CUDA: _of_cuda, HIP: _of_hip, VULKAN: _of_vulkan}[manifest.gpu.api](artifact)
    return found


def _stack(function: elf.Function, architecture: str) -> int:
    size = 0
    for each in decode(function, architecture):
        if each.text.startswith("push"):
            size += _WORD
        elif grows := _GROWS_STACK.fullmatch(each.text):
            number = grows["x86"] or grows["arm"] or grows["stored"] or grows["aligned"]
            size += int(number, 0) << (12 if grows["pages"] or grows["more"] else 0)
    return size


def _of_cuda(artifact: Artifact) -> Iterator[Footprint]:
    """Reads the size of shared memory from the launch's description, since PTX lacks it."""
    code = gpu_code.by_kernel(artifact)
    for executable in artifact.gpu_executables():
        for each in gpu_code.cuda_kernels(executable):
            depots = re.findall(r"__local_depot\d+\[(\d+)\]", code[each.name])
            yield Footprint(each.name, GPU, each.workgroup_bytes, sum(map(int, depots)))


def _of_hip(artifact: Artifact) -> Iterator[Footprint]:
    for name, shared, private in _HIP.findall(gpu_code.listing(artifact)):
        yield Footprint(name, GPU, int(shared), int(private))


def _of_vulkan(artifact: Artifact) -> Iterator[Footprint]:
    def size(code: str, declaration: str) -> int:
        arrays = _SPIRV_ARRAY.findall("\n".join(re.findall(declaration, code)))
        return sum(int(n) * int(lanes or 1) * int(bits) // 8 for n, lanes, bits in arrays)

    for name, code in gpu_code.by_kernel(artifact).items():
        shared = size(code, r"spirv\.GlobalVariable .*, Workgroup>")
        yield Footprint(name, GPU, shared, size(code, r"spirv\.Variable .*, Function>"))
