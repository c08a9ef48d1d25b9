"""The matmul of samples/mmt.py beside ONNX Runtime, OpenVINO, stock IREE and the CPU's limits."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import iree_peer
import limits
import peers
import tilewright as tw
from built_files import ROOT, Files
from contests import Contest, Limit, exact_contest
from peers import Call
from results import OURS

K, N = 3200, 8640
_ROWS = [(4, 128), (1, 16), (1, 1)]
_DYNAMIC_ROWS = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
_SAMPLE = runpy.run_path(str(ROOT / "samples/mmt.py"))

# Stock IREE does much better on few rows when it is handed the job with the cast already folded.
_FOLDED_LINALG = f"""
func.func @main(%a: tensor<?x?x{K}xf32>, %w: tensor<{N}x{K}xf16>) -> tensor<?x?x{N}xf32> {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %b = tensor.dim %a, %c0 : tensor<?x?x{K}xf32>
  %m = tensor.dim %a, %c1 : tensor<?x?x{K}xf32>
  %batch = tensor.empty(%b) : tensor<?x{N}x{K}xf16>
  %ws = linalg.broadcast ins(%w : tensor<{N}x{K}xf16>) outs(%batch : tensor<?x{N}x{K}xf16>)
      dimensions = [0]
  %empty = tensor.empty(%b, %m) : tensor<?x?x{N}xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x?x{N}xf32>) -> tensor<?x?x{N}xf32>
  %y = linalg.batch_matmul indexing_maps = [
      affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>,
      affine_map<(b, m, n, k) -> (b, m, n)>]
      ins(%a, %ws : tensor<?x?x{K}xf32>, tensor<?x{N}x{K}xf16>)
      outs(%init : tensor<?x?x{N}xf32>) -> tensor<?x?x{N}xf32>
  return %y : tensor<?x?x{N}xf32>
}}"""


class Mmt(torch.nn.Module):
    forward = staticmethod(_SAMPLE["mmt"])


def contests(case: str, files: Files) -> Iterator[Contest]:
    module = _SAMPLE["ConstantMmt"](N, K)
    calls, weights = CASES[case](module, files), module.weights.data
    for batch, rows in _ROWS:
        activations = torch.randn(batch, rows, K)
        yield exact_contest(
            f"{case}, {batch}x{rows} rows",
            {name: partial(call, activations) for name, call in calls.items()},
            partial(_in_float64, activations, weights),
            limits={
                "the FMA peak": Limit(limits.fma_peak(2.0 * activations.numel() * N)),
                "a read stream": Limit(limits.read_stream(weights.nbytes)),
            },
        )


def _constant_weights(module: torch.nn.Module, files: Files) -> dict[str, Call]:
    example, weights = torch.empty(*_ROWS[0], K), module.weights.data
    compile = partial(tw.compile, module, (example,), dynamic_shapes=(_DYNAMIC_ROWS,))
    calls: dict[str, Call] = {OURS: files.program("mmt constant", compile)}
    for stored in (weights, weights.float()):
        model = peers.onnx_matmul(["B", "M", K], stored.T.contiguous().numpy())
        calls[f"ONNX Runtime: {stored.dtype}"] = peers.on_numpy(peers.onnx_runtime(model))
        calls[f"OpenVINO: {stored.dtype}"] = peers.on_numpy(peers.open_vino(model))
    return calls


def _weights_as_argument(module: torch.nn.Module, files: Files) -> dict[str, Call]:
    example, weights = torch.empty(*_ROWS[0], K), module.weights.data
    exported = torch.export.export(Mmt(), (example, weights), dynamic_shapes=(_DYNAMIC_ROWS, None))

    def write(source: str, flags: list[str], path: Path) -> None:
        path.write_bytes(iree_peer.iree_binary(source, flags))

    def with_weights(call: Call) -> Call:
        return lambda activations: call(activations, weights)

    calls: dict[str, Call] = {OURS: files.program("mmt", partial(tw.compile, exported))}
    for form, source in (("torch", iree_peer.torch_dialect(exported)), ("linalg", _FOLDED_LINALG)):
        for name, flags in iree_peer.IREE_FLAG_SETS.items():
            path = files.other(f"mmt {form} {name}.vmfb", partial(write, source, flags))
            calls[f"stock IREE: {form}, {name}"] = iree_peer.iree_call(path.read_bytes())
    return {name: with_weights(call) for name, call in calls.items()}


CASES = {"constant weights": _constant_weights, "weights as an argument": _weights_as_argument}


def _in_float64(activations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return activations.double() @ weights.double().T
