// RUN: tilewright opt %s --pass allow-reciprocals | FileCheck %s

#both = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
#all = affine_map<(i) -> (i)>

// CHECK-LABEL: @main
func.func @main(%x: tensor<8x96xf32>, %squares: tensor<8xf32>) -> (tensor<8x96xf32>, tensor<8x96xf32>) {
  %least = arith.constant 1.0e-12 : f32
  %rows = tensor.empty() : tensor<8xf32>
  %blank = tensor.empty() : tensor<8x96xf32>
  %norms = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel"]} ins(%squares : tensor<8xf32>) outs(%rows : tensor<8xf32>) {
  ^bb0(%square: f32, %old: f32):
    %root = math.sqrt %square : f32
    %norm = arith.maximumf %root, %least : f32
    linalg.yield %norm : f32
  } -> tensor<8xf32>

  // CHECK: arith.divf {{.*}} fastmath<arcp> : f32
  %by_norms = linalg.generic {indexing_maps = [#both, #row, #both], iterator_types = ["parallel", "parallel"]} ins(%x, %norms : tensor<8x96xf32>, tensor<8xf32>) outs(%blank : tensor<8x96xf32>) {
  ^bb0(%element: f32, %norm: f32, %old: f32):
    %quotient = arith.divf %element, %norm : f32
    linalg.yield %quotient : f32
  } -> tensor<8x96xf32>

  // An argument may be so small that its reciprocal overflows.
  // CHECK: arith.divf %{{[a-z_0-9]+}}, %{{[a-z_0-9]+}} : f32
  %by_squares = linalg.generic {indexing_maps = [#both, #row, #both], iterator_types = ["parallel", "parallel"]} ins(%x, %squares : tensor<8x96xf32>, tensor<8xf32>) outs(%blank : tensor<8x96xf32>) {
  ^bb0(%element: f32, %square: f32, %old: f32):
    %quotient = arith.divf %element, %square : f32
    linalg.yield %quotient : f32
  } -> tensor<8x96xf32>
  return %by_norms, %by_squares : tensor<8x96xf32>, tensor<8x96xf32>
}
