// RUN: tilewright compile %s --target znver4 --compile-to tiling -o %t.mlir
// RUN: tilewright opt %t.mlir --pass form-dispatches --pass schedule-fusions | FileCheck %s

// Vectors run along the points, and the axis of three is unrolled.
// CHECK: tilewright.fusion = {cpu0 = {{.*}}lanes = [0], order = [0], {{.*}}unrolled = [1]
#point = affine_map<(i, j) -> (i)>
#each = affine_map<(i, j) -> (i, j)>
func.func @main(%x: tensor<4096x3xf32>, %mass: tensor<4096xf32>) -> tensor<4096x3xf32> {
  %blank = tensor.empty() : tensor<4096x3xf32>
  %y = linalg.generic {indexing_maps = [#each, #point, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %mass : tensor<4096x3xf32>, tensor<4096xf32>) outs(%blank : tensor<4096x3xf32>) {
  ^bb0(%a: f32, %m: f32, %old: f32):
    %root = math.sqrt %m : f32
    %scaled = arith.mulf %a, %root : f32
    linalg.yield %scaled : f32
  } -> tensor<4096x3xf32>
  return %y : tensor<4096x3xf32>
}
