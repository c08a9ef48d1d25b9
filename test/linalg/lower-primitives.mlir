// RUN: tilewright opt %s --pass lower-primitives | FileCheck %s

// CHECK-LABEL: @narrow_operands_are_summed_in_f32
// CHECK: %[[ZEROS:.*]] = linalg.fill {{.*}} -> tensor<?x5x8xf32>
// CHECK: ["parallel", "parallel", "parallel", "reduction"]
// CHECK-SAME: : tensor<?x5x4xf16>, tensor<8x4xf16>) outs(%[[ZEROS]]
// CHECK-COUNT-2: arith.extf
// CHECK: arith.mulf
// CHECK: arith.addf
// CHECK-NOT: torch.operator
func.func @narrow_operands_are_summed_in_f32(%a: !torch.vtensor<[?,5,4],f16>,
    %w: !torch.vtensor<[8,4],f16>, %batch: !torch.int) -> !torch.vtensor<[?,5,8],f32> {
  %y = torch.operator "torch.tilewright.contract"(%a, %w, %batch) {equation = "bmk,nk->bmn"}
      : (!torch.vtensor<[?,5,4],f16>, !torch.vtensor<[8,4],f16>, !torch.int)
      -> !torch.vtensor<[?,5,8],f32>
  return %y : !torch.vtensor<[?,5,8],f32>
}

// CHECK-LABEL: @the_type_gives_the_sign
// CHECK: arith.maxui
func.func @the_type_gives_the_sign(%a: !torch.vtensor<[4],ui8>) -> !torch.vtensor<[4],ui8> {
  %y = torch.operator "torch.prims.maximum"(%a, %a)
      : (!torch.vtensor<[4],ui8>, !torch.vtensor<[4],ui8>) -> !torch.vtensor<[4],ui8>
  return %y : !torch.vtensor<[4],ui8>
}

// CHECK-LABEL: @an_index_is_clamped
// CHECK: %[[BELOW:.*]] = arith.minsi
// CHECK: %[[INSIDE:.*]] = arith.maxsi %[[BELOW]]
// CHECK: %[[AT:.*]] = arith.index_cast %[[INSIDE]]
// CHECK: tensor.extract %{{.*}}[%[[AT]]]
func.func @an_index_is_clamped(%x: !torch.vtensor<[9],f32>, %i: !torch.vtensor<[4],si64>)
    -> !torch.vtensor<[4],f32> {
  %y = torch.operator "torch.aten.gather"(%x, %i) {axes = [-1]}
      : (!torch.vtensor<[9],f32>, !torch.vtensor<[4],si64>) -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}

// CHECK-LABEL: @other_operations_stay
// CHECK: math.absf %{{.*}} : tensor<4xf32>
func.func @other_operations_stay(%a: tensor<4xf32>) -> tensor<4xf32> {
  %y = math.absf %a : tensor<4xf32>
  return %y : tensor<4xf32>
}
