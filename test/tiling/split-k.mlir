// RUN: tilewright compile %s --target cuda:sm_80 --compile-to simplify -o %t.mlir
// RUN: tilewright opt %t.mlir --pass split-k | FileCheck %s

// CHECK: ins({{.*}} : tensor<8x256x256xf32>, tensor<256x256x32xf32>) outs({{.*}} : tensor<256x8x32xf32>)
// CHECK: ins({{.*}} : tensor<256x8x32xf32>) outs({{.*}} : tensor<8x32xf32>)
// A result that has a tile for every core is left alone.
// CHECK: ins({{.*}} : tensor<16384x65536xf32>, tensor<65536x32xf32>) outs({{.*}} : tensor<16384x32xf32>)
func.func @main(%a: tensor<8x65536xf32>, %tall: tensor<16384x65536xf32>, %b: tensor<65536x32xf32>)
    -> (tensor<8x32xf32>, tensor<16384x32xf32>) {
  %zero = arith.constant 0.0 : f32
  %small = tensor.empty() : tensor<8x32xf32>
  %few = linalg.fill ins(%zero : f32) outs(%small : tensor<8x32xf32>) -> tensor<8x32xf32>
  %x = linalg.matmul ins(%a, %b : tensor<8x65536xf32>, tensor<65536x32xf32>) outs(%few : tensor<8x32xf32>) -> tensor<8x32xf32>
  %large = tensor.empty() : tensor<16384x32xf32>
  %many = linalg.fill ins(%zero : f32) outs(%large : tensor<16384x32xf32>) -> tensor<16384x32xf32>
  %y = linalg.matmul ins(%tall, %b : tensor<16384x65536xf32>, tensor<65536x32xf32>) outs(%many : tensor<16384x32xf32>) -> tensor<16384x32xf32>
  return %x, %y : tensor<8x32xf32>, tensor<16384x32xf32>
}
