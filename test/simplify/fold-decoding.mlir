// RUN: tilewright compile %s --compile-to devices -o %t.mlir
// RUN: tilewright opt %t.mlir --pass normalize-contractions fold-decoding | FileCheck %s

// A scale for each feature moves to the sums, and one that changes along K stays.
// CHECK-LABEL: @main
// CHECK: %[[ACROSS:.*]] = linalg.generic {{.*}} : tensor<2x2xf32>, tensor<2xf32>)
// CHECK: %[[SUMS:.*]] = linalg.generic {{.*}} ins(%arg0, %constant
// CHECK: ins(%[[SUMS]], %{{.*}} : tensor<8x2xf32>, tensor<2xf32>)
// CHECK: ins(%arg0, %[[ACROSS]] :
#both = affine_map<(k, n) -> (k, n)>
func.func @main(%x: tensor<8x2xf32>) -> (tensor<8x2xf32>, tensor<8x2xf32>) {
  %w = arith.constant dense<[[1., 2.], [3., 4.]]> : tensor<2x2xf32>
  %scales = arith.constant dense<[5., 6.]> : tensor<2xf32>
  %blank = tensor.empty() : tensor<2x2xf32>
  %by_feature = linalg.generic {indexing_maps = [#both, affine_map<(k, n) -> (n)>, #both], iterator_types = ["parallel", "parallel"]}
      ins(%w, %scales : tensor<2x2xf32>, tensor<2xf32>) outs(%blank : tensor<2x2xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %product = arith.mulf %a, %b : f32
    linalg.yield %product : f32
  } -> tensor<2x2xf32>
  %along_k = linalg.generic {indexing_maps = [#both, affine_map<(k, n) -> (k)>, #both], iterator_types = ["parallel", "parallel"]}
      ins(%w, %scales : tensor<2x2xf32>, tensor<2xf32>) outs(%blank : tensor<2x2xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %product = arith.mulf %a, %b : f32
    linalg.yield %product : f32
  } -> tensor<2x2xf32>
  %zero = arith.constant 0. : f32
  %empty = tensor.empty() : tensor<8x2xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<8x2xf32>) -> tensor<8x2xf32>
  %first = linalg.matmul ins(%x, %by_feature : tensor<8x2xf32>, tensor<2x2xf32>)
      outs(%zeros : tensor<8x2xf32>) -> tensor<8x2xf32>
  %second = linalg.matmul ins(%x, %along_k : tensor<8x2xf32>, tensor<2x2xf32>)
      outs(%zeros : tensor<8x2xf32>) -> tensor<8x2xf32>
  return %first, %second : tensor<8x2xf32>, tensor<8x2xf32>
}
