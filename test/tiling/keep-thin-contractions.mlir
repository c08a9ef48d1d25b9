// RUN: tilewright compile %s --target znver4 --compile-to simplify -o %t.mlir
// RUN: tilewright opt %t.mlir --pass keep-thin-contractions | FileCheck %s

// CHECK: outs({{.*}} : tensor<4096x3xf32>) attrs = {tilewright.thin
// A matrix that fills a panel keeps its register tile.
// CHECK-NOT: tilewright.thin
func.func @main(%x: tensor<4096x3xf32>, %tiny: tensor<3x3xf32>, %wide: tensor<3x64xf32>)
    -> tensor<4096x64xf32> {
  %few = arith.constant dense<0.0> : tensor<4096x3xf32>
  %many = arith.constant dense<0.0> : tensor<4096x64xf32>
  %y = linalg.matmul ins(%x, %tiny : tensor<4096x3xf32>, tensor<3x3xf32>)
      outs(%few : tensor<4096x3xf32>) -> tensor<4096x3xf32>
  %z = linalg.matmul ins(%y, %wide : tensor<4096x3xf32>, tensor<3x64xf32>)
      outs(%many : tensor<4096x64xf32>) -> tensor<4096x64xf32>
  return %z : tensor<4096x64xf32>
}
