// RUN: tilewright opt %s --pass propagate-layouts | FileCheck %s

// CHECK-LABEL: @through_elementwise_work_a_slice_and_a_split
// CHECK-NOT: linalg.transpose
// CHECK: linalg.generic {{.*}} ins(%arg0 : tensor<6x8xf32>)
// CHECK: tensor.extract_slice {{.*}} tensor<6x8xf32> to tensor<6x4xf32>
// CHECK: tensor.expand_shape {{.*}} tensor<6x4xf32> into tensor<2x3x4xf32>
// CHECK: linalg.transpose {{.*}} permutation = [2, 0, 1]
func.func @through_elementwise_work_a_slice_and_a_split(%x: tensor<6x8xf32>) -> tensor<4x2x3xf32> {
  %0 = tensor.empty() : tensor<8x6xf32>
  %t = linalg.transpose ins(%x : tensor<6x8xf32>) outs(%0 : tensor<8x6xf32>) permutation = [1, 0]
  %e = linalg.map { math.exp } ins(%t : tensor<8x6xf32>) outs(%0 : tensor<8x6xf32>)
  %s = tensor.extract_slice %e[2, 0] [4, 6] [1, 1] : tensor<8x6xf32> to tensor<4x6xf32>
  %y = tensor.expand_shape %s [[0], [1, 2]] output_shape [4, 2, 3]
      : tensor<4x6xf32> into tensor<4x2x3xf32>
  return %y : tensor<4x2x3xf32>
}

// CHECK-LABEL: @a_reduction_reads_the_stored_order
// CHECK-NOT: linalg.transpose
// CHECK: linalg.generic {{.*}} ins(%arg0 : tensor<6x8xf32>) outs(%arg1
func.func @a_reduction_reads_the_stored_order(%x: tensor<6x8xf32>, %c: tensor<8xf32>) -> tensor<8xf32> {
  %0 = tensor.empty() : tensor<8x6xf32>
  %t = linalg.transpose ins(%x : tensor<6x8xf32>) outs(%0 : tensor<8x6xf32>) permutation = [1, 0]
  %y = linalg.reduce { arith.addf } ins(%t : tensor<8x6xf32>) outs(%c : tensor<8xf32>) dimensions = [1]
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @axes_that_are_not_neighbours_cannot_merge
// CHECK: %[[T:.*]] = linalg.transpose
// CHECK-NEXT: tensor.collapse_shape %[[T]]
func.func @axes_that_are_not_neighbours_cannot_merge(%x: tensor<6x8xf32>) -> tensor<48xf32> {
  %0 = tensor.empty() : tensor<8x6xf32>
  %t = linalg.transpose ins(%x : tensor<6x8xf32>) outs(%0 : tensor<8x6xf32>) permutation = [1, 0]
  %y = tensor.collapse_shape %t [[0, 1]] : tensor<8x6xf32> into tensor<48xf32>
  return %y : tensor<48xf32>
}
