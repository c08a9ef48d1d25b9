"""Networks of many kinds, beside eager PyTorch, ONNX Runtime and OpenVINO."""

from collections.abc import Iterator, Sequence

import torch

import peers
from breadth_networks import NETWORKS
from built_files import Files
from contests import Contest
from harness import Engine

CASES = NETWORKS


def contests(case: str, files: Files) -> Iterator[Contest]:
    return CASES[case].contests(files, _runtimes)


def _runtimes(module: torch.nn.Module, arguments: Sequence[torch.Tensor]) -> dict[str, Engine]:
    model = peers.onnx_module(module, arguments, opset_version=18)
    return peers.engines(model, [each.numpy() for each in arguments])
