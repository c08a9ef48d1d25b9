// RUN: tilewright compile %s --compile-to devices \
// RUN:   | tilewright opt - --pass normalize-contractions hoist-slices | FileCheck %s

// A product whose other rows are needed too stays whole.
// CHECK-LABEL: @main
// CHECK: ins(%arg0, %{{.*}} : tensor<5x2xf32>, tensor<2x3xf32>)
// CHECK: %[[ROW:.*]] = tensor.extract_slice %arg1[4, 0] [1, 2]
// CHECK: ins(%[[ROW]], %{{.*}} : tensor<1x2xf32>, tensor<2x3xf32>)
// CHECK: ins(%{{.*}} : tensor<1x3xf32>)
// CHECK: math.tanh
#all = affine_map<(i, j) -> (i, j)>
!rows = tensor<5x2xf32>
!sums = tensor<5x3xf32>
!row = tensor<1x3xf32>
func.func @main(%x: !rows, %y: !rows) -> (!sums, !row, !row) {
  %zero = arith.constant 0.0 : f32
  %blank = tensor.empty() : !sums
  %zeros = linalg.fill ins(%zero : f32) outs(%blank : !sums) -> !sums
  %w = arith.constant dense<[[1., 2., 3.], [4., 5., 6.]]> : tensor<2x3xf32>
  %kept = linalg.matmul ins(%x, %w : !rows, tensor<2x3xf32>) outs(%zeros : !sums) -> !sums
  %last_of_kept = tensor.extract_slice %kept[4, 0] [1, 3] [1, 1] : !sums to !row

  %sums = linalg.matmul ins(%y, %w : !rows, tensor<2x3xf32>) outs(%zeros : !sums) -> !sums
  %squashed = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel"]}
      ins(%sums : !sums) outs(%blank : !sums) {
  ^bb0(%sum: f32, %old: f32):
    %bounded = math.tanh %sum : f32
    linalg.yield %bounded : f32
  } -> !sums
  %last = tensor.extract_slice %squashed[4, 0] [1, 3] [1, 1] : !sums to !row
  return %kept, %last_of_kept, %last : !sums, !row, !row
}
