// RUN: tilewright compile %s --target znver4 --compile-to tiling -o %t.mlir
// RUN: tilewright opt %t.mlir --pass form-dispatches | FileCheck %s

// The function holds the packing, the product and the elementwise ops after it.
// CHECK: util.func private @[[NAME:layer_dispatch_1_mmt4d_Dx20x7_f32f16]]
// CHECK-SAME: tilewright.kind = "contraction"
// CHECK-COUNT-2: linalg.pack
// CHECK: linalg.mmt4d
// CHECK: linalg.unpack
// CHECK: arith.addf
// CHECK: math.tanh
// CHECK: util.return

// The reduction, which has been cut into parts for the cores, gets functions of its own.
// CHECK: util.func private @layer_dispatch_2_reduction_16x20_f32
// CHECK-SAME: tilewright.kind = "fusion"
// CHECK: util.func private @layer_dispatch_3_reduction_20_f32
// CHECK-SAME: tilewright.kind = "fusion"
// CHECK-LABEL: @main
// CHECK-NOT: linalg.
// CHECK: %[[Y:.*]] = util.call @layer_dispatch_1_mmt4d_Dx20x7_f32f16(%arg0, %arg1,
// CHECK: %[[PARTS:.*]] = util.call @layer_dispatch_2_reduction_16x20_f32(%[[Y]]
// CHECK: util.call @layer_dispatch_3_reduction_20_f32(%[[PARTS]]
func.func @layer(%a: tensor<?x7xf32>, %w: tensor<7x20xf16>, %c: tensor<?x20xf32>,
                 %start: tensor<20xf32>) -> tensor<20xf32> {
  %y = linalg.matmul ins(%a, %w : tensor<?x7xf32>, tensor<7x20xf16>)
      outs(%c : tensor<?x20xf32>) -> tensor<?x20xf32>
  %t = math.tanh %y : tensor<?x20xf32>
  %total = linalg.reduce { arith.addf } ins(%t : tensor<?x20xf32>) outs(%start : tensor<20xf32>)
      dimensions = [0]
  return %total : tensor<20xf32>
}
