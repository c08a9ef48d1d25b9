"""Finding the inner loops in a program's machine code."""

import re

from tilewright.analysis.disassembly import elf
from tilewright.analysis.disassembly.instructions import decode
from tilewright_runtime.format.artifact import Artifact

FMA = re.compile(r"^(vfmadd|fmla)")
# On Arm only vectors count: its displacements are short, and a loop may reload an address.
SPILL = re.compile(r"%rsp|\(%rbp[,)]|\b[qds]\d+, \[(sp|x29)\b")


def fma_loops(path):
    return [loop for loop in inner_loops(path) if count(FMA, loop)]


def inner_loops(path, kernels=None):
    """The instructions of each innermost loop, in all kernels or in those with these names."""
    artifact = Artifact(path)
    loops = []
    for library in artifact.libraries.values():
        for function in elf.functions(library):
            if kernels is not None and function.name not in kernels:
                continue
            code = decode(function, artifact.manifest.target.architecture)
            for last in code:
                if last.jumps_to is not None and last.jumps_to < last.address:
                    body = [each for each in code if last.jumps_to <= each.address < last.address]
                    if not any(each.jumps_to for each in body):
                        loops.append([each.text for each in body])
    return loops


def count(pattern, loop):
    return sum(bool(re.search(pattern, text)) for text in loop)
