// RUN: tilewright compile %s --target cuda:sm_80 --compile-to simplify -o %t.mlir
// RUN: tilewright opt %t.mlir --pass split-reductions | FileCheck %s

// CHECK: ins({{.*}} : tensor<128x8192xf32>) outs({{.*}} : tensor<128xf32>)
// CHECK: ins({{.*}} : tensor<128xf32>) outs({{.*}} : tensor<f32>)
// A reduction that has a row for every core is left alone.
// CHECK: ins({{.*}} : tensor<512x65536xf32>) outs({{.*}} : tensor<512xf32>)
func.func @main(%line: tensor<1048576xf32>, %rows: tensor<512x65536xf32>)
    -> (tensor<f32>, tensor<512xf32>) {
  %zero = arith.constant 0.0 : f32
  %one = tensor.empty() : tensor<f32>
  %start = linalg.fill ins(%zero : f32) outs(%one : tensor<f32>) -> tensor<f32>
  %x = linalg.reduce { arith.maximumf } ins(%line : tensor<1048576xf32>) outs(%start : tensor<f32>) dimensions = [0]
  %many = tensor.empty() : tensor<512xf32>
  %starts = linalg.fill ins(%zero : f32) outs(%many : tensor<512xf32>) -> tensor<512xf32>
  %y = linalg.reduce { arith.addf } ins(%rows : tensor<512x65536xf32>) outs(%starts : tensor<512xf32>) dimensions = [1]
  return %x, %y : tensor<f32>, tensor<512xf32>
}
