// RUN: tilewright compile %s --target znver4 --compile-to simplify -o %t.mlir
// RUN: tilewright opt %t.mlir --pass tile-contractions pack-weights | FileCheck %s

// The weight is replaced by its panels, and the argument beside it keeps its pack.
// CHECK-NOT: tensor<2x5xf16>{{$}}
// CHECK: util.global private @constant.packed {{.*}} : tensor<1x2x16x1xf16>
// CHECK-NOT: util.global private @constant
// CHECK-LABEL: @main
// CHECK: %[[LHS:.*]] = linalg.pack %arg0
// CHECK-NOT: linalg.pack
// CHECK: %[[RHS:.*]] = util.global.load immutable @constant.packed
// CHECK-NOT: linalg.pack
// CHECK: linalg.mmt4d {{.*}} ins(%[[LHS]], %[[RHS]]
func.func @main(%a: tensor<9x2xf32>, %c: tensor<9x5xf32>) -> tensor<9x5xf32> {
  %w = arith.constant dense<[[1., 2., 3., 4., 5.], [6., 7., 8., 9., 10.]]> : tensor<2x5xf16>
  %y = linalg.matmul ins(%a, %w : tensor<9x2xf32>, tensor<2x5xf16>)
      outs(%c : tensor<9x5xf32>) -> tensor<9x5xf32>
  return %y : tensor<9x5xf32>
}
