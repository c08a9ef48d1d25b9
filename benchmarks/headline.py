"""The headline job beside ONNX Runtime, OpenVINO, stock IREE and the machine's limits."""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch

import iree_peer
import limits
import peers
import tilewright as tw
from harness import (
    check_answers,
    fastest,
    milliseconds,
    print_header,
    print_machine,
    print_row,
    race,
)

K, N = 3200, 8640
ROWS = [(4, 128), (1, 16), (1, 1)]
SAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "samples" / "mmt.py"))

# Stock IREE does much better on few rows when it is handed the job with the cast already folded.
FOLDED_LINALG = f"""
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
    forward = staticmethod(SAMPLE["mmt"])


def build_engines(module: torch.nn.Module) -> dict[str, peers.Call]:
    """Each takes the activations alone."""
    weights, example = module.weights.data, torch.empty(4, 128, K)
    rows = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Mmt(), (example, weights), dynamic_shapes=(rows, None))

    def with_weights(call: peers.Call) -> peers.Call:
        return lambda activations: call(activations, weights)

    def on_numpy(call: peers.Call) -> peers.Call:
        return lambda activations: call(activations.numpy())

    engines: dict[str, peers.Call] = {
        "constant": tw.compile(module, (example,), dynamic_shapes=(rows,)),
        "argument": with_weights(tw.compile(exported)),
    }
    for stored in (weights, weights.float()):
        model = peers.onnx_matmul(["B", "M", K], stored.T.contiguous().numpy())
        engines[f"ONNX Runtime, {stored.dtype}"] = on_numpy(peers.onnx_runtime(model))
        engines[f"OpenVINO, {stored.dtype}"] = on_numpy(peers.open_vino(model))
    for form, source in (("torch", iree_peer.torch_dialect(exported)), ("linalg", FOLDED_LINALG)):
        for name, flags in iree_peer.IREE_FLAG_SETS.items():
            engines[f"IREE, {form}, {name}"] = with_weights(iree_peer.stock_iree(source, flags))
    return engines


def measure(
    calls: dict[str, peers.Call], weights: torch.Tensor, rows: tuple[int, int], rounds: int
) -> dict[str, float]:
    activations = torch.randn(*rows, K)
    engines = {name: partial(call, activations) for name, call in calls.items()}
    check_answers(engines, (activations.double() @ weights.double().T).numpy())
    # A short heat drops the set-ups of each peer that cannot be its best.
    heat = race(engines, rounds=2)
    final = {
        name: engine
        for name, engine in engines.items()
        if heat[name] <= 1.3 * fastest(heat, name.split(",")[0])
    }
    bounds = {
        "FMA": limits.fma_peak(2.0 * activations.numel() * N),
        "stream": limits.read_stream(weights.nbytes),
    }
    return race(final | bounds, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="bursts for each engine")
    rounds = parser.parse_args().rounds
    print_machine("onnxruntime", "openvino", "iree-base-compiler")
    module = SAMPLE["ConstantMmt"](N, K)
    calls = build_engines(module)
    times = {rows: measure(calls, module.weights.data, rows, rounds) for rows in ROWS}

    print_header(["ms for one call", *(f"{b}x{m}" for b, m in ROWS)])
    for title, prefix in [
        ("Tilewright, constant weights", "constant"),
        ("ONNX Runtime, constant weights", "ONNX"),
        ("OpenVINO, constant weights", "OpenVINO"),
        ("Tilewright, weights as an argument", "argument"),
        ("stock IREE, weights as an argument", "IREE"),
        ("the same multiply-adds, on registers alone", "FMA"),
        ("reading the weights", "stream"),
    ]:
        print_row(title, *(milliseconds(fastest(times[rows], prefix)) for rows in ROWS))
    print()
    print_header(["our speed over theirs", *(f"{b}x{m}" for b, m in ROWS)])
    for title, ours, theirs in [
        ("constant: the faster of ONNX Runtime and OpenVINO", "constant", ("ONNX", "OpenVINO")),
        ("constant: the FMA peak", "constant", ("FMA",)),
        ("constant: the read stream", "constant", ("stream",)),
        ("argument: stock IREE", "argument", ("IREE",)),
        ("argument: our constant weights", "argument", ("constant",)),
    ]:
        print_row(title, *(f"{fastest(t, theirs) / t[ours]:.2f}" for t in times.values()))
    peak = 2e-9 * ROWS[0][0] * ROWS[0][1] * K * N / times[ROWS[0]]["FMA"]
    bandwidth = 1e-9 * module.weights.nbytes / min(t["stream"] for t in times.values())
    print(f"\nFMA peak {peak:.0f} GFLOP/s, read stream {bandwidth:.1f} GB/s")
    for rows, each in times.items():
        best = min((name for name in each if name.startswith("IREE")), key=each.__getitem__)
        print(f"best of stock IREE at {rows[0]}x{rows[1]}: {best.removeprefix('IREE, ')}")


if __name__ == "__main__":
    main()
