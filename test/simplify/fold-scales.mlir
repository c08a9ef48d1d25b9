// RUN: tilewright compile %s --compile-to devices -o %t.mlir
// RUN: tilewright opt %t.mlir --pass normalize-contractions fold-scales | FileCheck %s

// The subtraction and the scaling become part of the weight and of one bias.
// CHECK-LABEL: @main
// CHECK: %[[SCALED:.*]] = util.global.load immutable @{{.*}}.scaled
// CHECK: ins(%arg0, %[[SCALED]] :
// CHECK: util.global.load immutable @{{.*}}.shift
// CHECK-NOT: arith.subf

// A weight with two users stays as it is, and its product is still scaled.
// CHECK-NOT: .scaled
// CHECK: ins(%arg1, %[[SHARED:[a-z_0-9]+]] :
// CHECK-NOT: .scaled
// CHECK: linalg.generic {{.*}} : tensor<5x3xf32>, tensor<3xf32>)
// CHECK: arith.mulf
// CHECK: ins(%arg0, %[[SHARED]] :
// CHECK-NOT: .scaled
#all = affine_map<(i, j) -> (i, j)>
#feature = affine_map<(i, j) -> (j)>
#by_feature = {indexing_maps = [#all, #feature, #all], iterator_types = ["parallel", "parallel"]}
!rows = tensor<5x2xf32>
!sums = tensor<5x3xf32>
func.func @main(%x: !rows, %other: !rows) -> (!sums, !sums, !sums) {
  %zero = arith.constant 0.0 : f32
  %blank = tensor.empty() : !sums
  %zeros = linalg.fill ins(%zero : f32) outs(%blank : !sums) -> !sums
  %mean = arith.constant dense<[1., 2., 3.]> : tensor<3xf32>
  %gain = arith.constant dense<[4., 5., 6.]> : tensor<3xf32>

  %own = arith.constant dense<[[1., 2., 3.], [4., 5., 6.]]> : tensor<2x3xf32>
  %a = linalg.matmul ins(%x, %own : !rows, tensor<2x3xf32>) outs(%zeros : !sums) -> !sums
  %centred = linalg.generic #by_feature ins(%a, %mean : !sums, tensor<3xf32>) outs(%blank : !sums) {
  ^bb0(%sum: f32, %m: f32, %old: f32):
    %difference = arith.subf %sum, %m : f32
    linalg.yield %difference : f32
  } -> !sums
  %normed = linalg.generic #by_feature ins(%centred, %gain : !sums, tensor<3xf32>) outs(%blank : !sums) {
  ^bb0(%sum: f32, %g: f32, %old: f32):
    %product = arith.mulf %sum, %g : f32
    linalg.yield %product : f32
  } -> !sums

  %shared = arith.constant dense<[[6., 5., 4.], [3., 2., 1.]]> : tensor<2x3xf32>
  %b = linalg.matmul ins(%other, %shared : !rows, tensor<2x3xf32>) outs(%zeros : !sums) -> !sums
  %scaled = linalg.generic #by_feature ins(%b, %gain : !sums, tensor<3xf32>) outs(%blank : !sums) {
  ^bb0(%sum: f32, %g: f32, %old: f32):
    %product = arith.mulf %sum, %g : f32
    linalg.yield %product : f32
  } -> !sums
  %c = linalg.matmul ins(%x, %shared : !rows, tensor<2x3xf32>) outs(%zeros : !sums) -> !sums
  return %normed, %scaled, %c : !sums, !sums, !sums
}
