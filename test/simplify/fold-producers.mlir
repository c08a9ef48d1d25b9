// RUN: tilewright opt %s --pass normalize-contractions fold-producers | FileCheck %s

// CHECK-DAG: #[[$A:.*]] = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
// CHECK-DAG: #[[$W:.*]] = affine_map<(d0, d1, d2, d3) -> (d2, d3)>

// CHECK-LABEL: @broadcast_transpose_and_widening
// CHECK-NOT: linalg.{{broadcast|transpose|copy}}
// CHECK: linalg.generic {indexing_maps = [#[[$A]], #[[$W]],
// CHECK-SAME: ins(%arg0, %arg1 : tensor<2x?x4xf32>, tensor<8x4xf16>)
func.func @broadcast_transpose_and_widening(
    %a: tensor<2x?x4xf32>, %w: tensor<8x4xf16>, %c: tensor<2x?x8xf32>) -> tensor<2x?x8xf32> {
  %0 = tensor.empty() : tensor<2x8x4xf16>
  %batch = linalg.broadcast ins(%w : tensor<8x4xf16>) outs(%0 : tensor<2x8x4xf16>) dimensions = [0]
  %1 = tensor.empty() : tensor<2x4x8xf16>
  %turned = linalg.transpose ins(%batch : tensor<2x8x4xf16>) outs(%1 : tensor<2x4x8xf16>)
      permutation = [0, 2, 1]
  %2 = tensor.empty() : tensor<2x4x8xf32>
  %wide = linalg.copy ins(%turned : tensor<2x4x8xf16>) outs(%2 : tensor<2x4x8xf32>)
      -> tensor<2x4x8xf32>
  %y = linalg.batch_matmul ins(%a, %wide : tensor<2x?x4xf32>, tensor<2x4x8xf32>)
      outs(%c : tensor<2x?x8xf32>) -> tensor<2x?x8xf32>
  return %y : tensor<2x?x8xf32>
}

// CHECK-LABEL: @rounding_stays
// CHECK: %[[ROUNDED:.*]] = linalg.copy
// CHECK: linalg.generic {{.*}} ins(%[[ROUNDED]], %arg1
func.func @rounding_stays(
    %a: tensor<8x4xf32>, %b: tensor<4xf16>, %c: tensor<8xf32>) -> tensor<8xf32> {
  %0 = tensor.empty() : tensor<8x4xf16>
  %rounded = linalg.copy ins(%a : tensor<8x4xf32>) outs(%0 : tensor<8x4xf16>) -> tensor<8x4xf16>
  %y = linalg.matvec ins(%rounded, %b : tensor<8x4xf16>, tensor<4xf16>)
      outs(%c : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @a_broadcast_along_k_stays
// CHECK: %[[REPEATED:.*]] = linalg.broadcast
// CHECK: linalg.generic {{.*}} ins(%[[REPEATED]], %arg1
func.func @a_broadcast_along_k_stays(
    %a: tensor<8xf32>, %b: tensor<4xf32>, %c: tensor<8xf32>) -> tensor<8xf32> {
  %0 = tensor.empty() : tensor<8x4xf32>
  %repeated = linalg.broadcast ins(%a : tensor<8xf32>) outs(%0 : tensor<8x4xf32>) dimensions = [1]
  %y = linalg.matvec ins(%repeated, %b : tensor<8x4xf32>, tensor<4xf32>)
      outs(%c : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
