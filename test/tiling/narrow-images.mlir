// RUN: tilewright opt %s --target neoverse-v2 --pass assign-devices narrow-images \
// RUN:   | FileCheck %s --check-prefix NARROW
// RUN: tilewright opt %s --target neoverse-n1 --pass assign-devices narrow-images \
// RUN:   | FileCheck %s --check-prefix WIDE

// Only the first of these CPUs multiplies f16 as such.
// NARROW: "reduction"]} ins({{.*}} : tensor<3x7x32xf16>, tensor<8x3x32xf16>)
// WIDE: "reduction"]} ins({{.*}} : tensor<3x7x32xf32>, tensor<8x3x32xf16>)
#same = affine_map<(x, c) -> (x, c)>
func.func @main(%image: tensor<9x32xf16>, %filters: tensor<8x3x32xf16>) -> tensor<7x8xf32> {
  %0 = tensor.empty() : tensor<9x32xf32>
  %wide = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%image : tensor<9x32xf16>) outs(%0 : tensor<9x32xf32>) {
  ^bb0(%x: f16, %old: f32):
    %y = arith.extf %x : f16 to f32
    linalg.yield %y : f32
  } -> tensor<9x32xf32>
  %1 = tensor.empty() : tensor<3x7x32xf32>
  %windows = linalg.generic {
      indexing_maps = [affine_map<(t, x, c) -> (x + t, c)>, affine_map<(t, x, c) -> (t, x, c)>],
      iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%wide : tensor<9x32xf32>) outs(%1 : tensor<3x7x32xf32>) attrs = {tilewright.window = {}} {
  ^bb0(%x: f32, %old: f32):
    linalg.yield %x : f32
  } -> tensor<3x7x32xf32>
  %zero = arith.constant 0. : f32
  %empty = tensor.empty() : tensor<7x8xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<7x8xf32>) -> tensor<7x8xf32>
  %sums = linalg.generic {
      indexing_maps = [affine_map<(x, f, t, c) -> (t, x, c)>, affine_map<(x, f, t, c) -> (f, t, c)>,
                       affine_map<(x, f, t, c) -> (x, f)>],
      iterator_types = ["parallel", "parallel", "reduction", "reduction"]}
      ins(%windows, %filters : tensor<3x7x32xf32>, tensor<8x3x32xf16>) outs(%zeros : tensor<7x8xf32>) {
  ^bb0(%x: f32, %w: f16, %sum: f32):
    %factor = arith.extf %w : f16 to f32
    %product = arith.mulf %x, %factor : f32
    %total = arith.addf %sum, %product : f32
    linalg.yield %total : f32
  } -> tensor<7x8xf32>
  return %sums : tensor<7x8xf32>
}
