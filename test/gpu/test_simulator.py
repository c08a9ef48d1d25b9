"""The simulator is the judge of the matrix kernels, so it is checked too."""

from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from iree.compiler import ir
from iree.compiler.dialects import iree_gpu

from simulator import Fault, manuals, simulate
from simulator.memory import bank_cycles
from support import gpu_with
from tilewright.codegen.gpu.matrix import nvidia, pipeline


def layout_in_iree(intrinsic, operand):
    with ir.Context():
        attribute = iree_gpu.MMAIntrinsicAttr.get(iree_gpu.MMAIntrinsic[intrinsic])
        return iree_gpu.get_single_subgroup_layout(attribute, operand)


def elements_of(layout, lane):
    """Along each axis, a lane has `outer` runs of `element` indices, shared by `thread` lanes."""
    axes = zip(layout.outer, layout.thread, layout.tstrides, layout.element, strict=True)
    rows, columns = (
        [
            (run * threads + lane // max(stride, 1) % threads) * length + at
            for run, at in np.ndindex(runs, length)
        ]
        for runs, threads, stride, length in axes
    )
    return list(product(rows, columns))


@pytest.mark.parametrize(
    ("instruction", "intrinsic"),
    [
        (manuals.MMA_K16, "NV_MMA_SYNC_F32_16x8x16_F16"),
        (manuals.MFMA, "MFMA_F32_16x16x16_F16"),
        (manuals.WMMA_RDNA3, "WMMAR3_F32_16x16x16_F16"),
        (manuals.WMMA_RDNA4, "WMMAR4_F32_16x16x16_F16"),
        (manuals.MFMA_BYTES, "MFMA_I32_16x16x32_I8"),
        (manuals.MFMA, "MFMA_I32_16x16x16_I8"),
        (manuals.WMMA_RDNA3, "WMMAR3_I32_16x16x16_I8"),
        (manuals.WMMA_RDNA4, "WMMAR4_I32_16x16x16_I8"),
    ],
)
def test_the_fragments_from_the_manuals_are_those_of_iree(instruction, intrinsic):
    for operand, layout in enumerate([instruction.a, instruction.b, instruction.c]):
        in_iree = layout_in_iree(intrinsic, operand)
        for lane in range(instruction.lanes):
            expected = elements_of(in_iree, lane)
            if instruction is manuals.MMA_K16 and operand == 0:
                # IREE exchanges the second and third registers as it emits the instruction.
                expected[2:6] = [*expected[4:6], *expected[2:4]]
            assert [layout(lane, i) for i in range(len(expected))] == expected


@pytest.mark.parametrize(
    ("stride", "size", "cycles"),
    [(4, 4, 1), (0, 4, 1), (8, 4, 2), (128, 4, 32), (16, 16, 1), (128, 16, 8), (144, 16, 1)],
)
def test_the_count_of_bank_conflicts(stride, size, cycles):
    assert bank_cycles(np.arange(32), np.arange(32) * stride, size) == cycles


@pytest.mark.parametrize(
    ("module", "omitted", "fault"),
    [
        (pipeline, "barrier", "races with"),
        (nvidia, "await_copies", "before it is waited for"),
        (nvidia, "publish_to_wgmma", "no fence has published"),
        (nvidia, "commit_wgmma", "a write races with a read"),
    ],
)
def test_a_kernel_that_lacks_a_synchronization_faults(module, omitted, fault):
    args = torch.ones(2, 64, 512).half().unbind()
    with gpu_with("cuda:sm_90a", cores=1), mock.patch.object(module, omitted):
        program = simulate(lambda a, b: a @ b.T, args, target="cuda:sm_90a")
    with pytest.raises(Fault, match=fault):
        program(*args)
