// RUN: tilewright opt %s --pass normalize-contractions fold-result-transposes | FileCheck %s

// CHECK-LABEL: @the_only_user
// CHECK: %[[Y:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<8x4xf32>)
// CHECK-NOT: linalg.transpose
// CHECK: return %[[Y]]
func.func @the_only_user(%a: tensor<4x3xf32>, %b: tensor<3x8xf32>) -> tensor<8x4xf32> {
  %zero = arith.constant 0.0 : f32
  %0 = tensor.empty() : tensor<4x8xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%0 : tensor<4x8xf32>) -> tensor<4x8xf32>
  %y = linalg.matmul ins(%a, %b : tensor<4x3xf32>, tensor<3x8xf32>)
      outs(%zeros : tensor<4x8xf32>) -> tensor<4x8xf32>
  %1 = tensor.empty() : tensor<8x4xf32>
  %t = linalg.transpose ins(%y : tensor<4x8xf32>) outs(%1 : tensor<8x4xf32>) permutation = [1, 0]
  return %t : tensor<8x4xf32>
}

// CHECK-LABEL: @one_of_two_users_stays
// CHECK: %[[SUMS:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<4x8xf32>)
// CHECK: linalg.transpose ins(%[[SUMS]]
func.func @one_of_two_users_stays(%a: tensor<4x3xf32>, %b: tensor<3x8xf32>)
    -> (tensor<4x8xf32>, tensor<8x4xf32>) {
  %zero = arith.constant 0.0 : f32
  %0 = tensor.empty() : tensor<4x8xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%0 : tensor<4x8xf32>) -> tensor<4x8xf32>
  %y = linalg.matmul ins(%a, %b : tensor<4x3xf32>, tensor<3x8xf32>)
      outs(%zeros : tensor<4x8xf32>) -> tensor<4x8xf32>
  %1 = tensor.empty() : tensor<8x4xf32>
  %t = linalg.transpose ins(%y : tensor<4x8xf32>) outs(%1 : tensor<8x4xf32>) permutation = [1, 0]
  return %y, %t : tensor<4x8xf32>, tensor<8x4xf32>
}
