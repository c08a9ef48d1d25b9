// DEFINE: %{expand} = tilewright opt %s --pass assign-devices expand-transforms --target
// RUN: %{expand} cuda:sm_80 | FileCheck %s --check-prefix GPU
// RUN: %{expand} znver4 | FileCheck %s --check-prefix CPU

// A GPU takes one pass for each of the factors 8 and 8.
// GPU-NOT: tilewright.fourier
// GPU-COUNT-2: linalg.generic {{.*}} outs(%{{.*}} : tensor<2x100x64xf32>) {
// GPU-NOT: {{linalg.generic|tilewright.fourier}}

// CPU: tilewright.fourier

// The pass reads only the attribute and the four extractions, so the body leaves out the sum.
!lines = tensor<2x100x64xf32>
func.func @main(%x: !lines, %roots: tensor<64x2xf32>) -> !lines {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %blank = tensor.empty() : !lines
  %y = linalg.generic {indexing_maps = [affine_map<(p, l, f) -> (p, l, f)>],
                       iterator_types = ["parallel", "parallel", "parallel"]}
      outs(%blank : !lines) attrs = {tilewright.fourier = {transposed = false}} {
  ^bb0(%old: f32):
    %line = linalg.index 1 : index
    %at = linalg.index 2 : index
    %real = tensor.extract %x[%c0, %line, %at] : !lines
    %imaginary = tensor.extract %x[%c1, %line, %at] : !lines
    %cosine = tensor.extract %roots[%at, %c0] : tensor<64x2xf32>
    %sine = tensor.extract %roots[%at, %c1] : tensor<64x2xf32>
    %first = arith.mulf %real, %cosine : f32
    %second = arith.mulf %imaginary, %sine : f32
    %term = arith.subf %first, %second : f32
    linalg.yield %term : f32
  } -> !lines
  return %y : !lines
}
