// RUN: tilewright compile %s --compile-to devices -o %t.mlir
// RUN: tilewright opt %t.mlir --pass normalize-contractions merge-siblings | FileCheck %s

// CHECK-LABEL: @main
// CHECK: util.global.load immutable @{{.*}}.merged : tensor<5x2xf32>
// CHECK: tensor.extract_slice %[[ALL:.*]][0, 0] [7, 3]
// CHECK: tensor.extract_slice %[[ALL]][0, 3] [7, 2]

// The third has an epilogue of its own.
// CHECK: ins(%arg0, %{{.*}} : tensor<7x2xf32>, tensor<2x3xf32>)
!rows = tensor<7x2xf32>
!wide = tensor<7x3xf32>
func.func @main(%x: !rows, %right: tensor<3x2xf32>) -> (!rows, !wide) {
  %zero = arith.constant 0.0 : f32
  %wide_blank = tensor.empty() : !wide
  %wide = linalg.fill ins(%zero : f32) outs(%wide_blank : !wide) -> !wide
  %narrow_blank = tensor.empty() : !rows
  %narrow = linalg.fill ins(%zero : f32) outs(%narrow_blank : !rows) -> !rows
  %wq = arith.constant dense<[[1., 2., 3.], [4., 5., 6.]]> : tensor<2x3xf32>
  %wk = arith.constant dense<[[1., 2.], [3., 4.]]> : tensor<2x2xf32>
  %wv = arith.constant dense<[[6., 5., 4.], [3., 2., 1.]]> : tensor<2x3xf32>
  %q = linalg.matmul ins(%x, %wq : !rows, tensor<2x3xf32>) outs(%wide : !wide) -> !wide
  %k = linalg.matmul ins(%x, %wk : !rows, tensor<2x2xf32>) outs(%narrow : !rows) -> !rows
  %v = linalg.matmul ins(%x, %wv : !rows, tensor<2x3xf32>) outs(%wide : !wide) -> !wide

  %left = tensor.extract_slice %right[0, 0] [2, 2] [1, 1] : tensor<3x2xf32> to tensor<2x2xf32>
  %of_q = linalg.matmul ins(%q, %right : !wide, tensor<3x2xf32>) outs(%narrow : !rows) -> !rows
  %of_both = linalg.matmul ins(%k, %left : !rows, tensor<2x2xf32>) outs(%of_q : !rows) -> !rows
  %of_v = math.tanh %v : !wide
  return %of_both, %of_v : !rows, !wide
}
