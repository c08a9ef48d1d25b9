// RUN: tilewright opt %s --pass normalize-contractions | FileCheck %s

// CHECK-LABEL: @sums_in_f32_and_adds_the_start_afterwards
// CHECK: %[[ZEROS:.*]] = linalg.fill {{.*}} -> tensor<4x8xf32>
// CHECK: %[[SUMS:.*]] = linalg.generic {{.*}} ins(%arg0, %arg1 {{.*}} outs(%[[ZEROS]]
// CHECK: linalg.generic {{.*}} ins(%[[SUMS]], %arg2
// CHECK: arith.addf
// CHECK-NEXT: arith.truncf
func.func @sums_in_f32_and_adds_the_start_afterwards(
    %a: tensor<4x3xf16>, %b: tensor<3x8xf16>, %c: tensor<4x8xf16>) -> tensor<4x8xf16> {
  %y = linalg.matmul ins(%a, %b : tensor<4x3xf16>, tensor<3x8xf16>)
      outs(%c : tensor<4x8xf16>) -> tensor<4x8xf16>
  return %y : tensor<4x8xf16>
}

// CHECK-LABEL: @an_empty_sum_is_its_start
// CHECK-NEXT: return %arg2
func.func @an_empty_sum_is_its_start(
    %a: tensor<4x0xf32>, %b: tensor<0xf32>, %c: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.matvec ins(%a, %b : tensor<4x0xf32>, tensor<0xf32>)
      outs(%c : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @f64_stays
// CHECK-NEXT: linalg.matvec
func.func @f64_stays(%a: tensor<4x3xf64>, %b: tensor<3xf64>, %c: tensor<4xf64>) -> tensor<4xf64> {
  %y = linalg.matvec ins(%a, %b : tensor<4x3xf64>, tensor<3xf64>)
      outs(%c : tensor<4xf64>) -> tensor<4xf64>
  return %y : tensor<4xf64>
}
