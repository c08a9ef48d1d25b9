// RUN: tilewright opt %s --pass lower-contractions | FileCheck %s

// CHECK-DAG: #[[$A:.*]] = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
// CHECK-DAG: #[[$W:.*]] = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
// CHECK-DAG: #[[$Y:.*]] = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>

// CHECK-LABEL: @narrow_operands_are_summed_in_f32
// CHECK: %[[ZEROS:.*]] = linalg.fill {{.*}} -> tensor<?x5x8xf32>
// CHECK: linalg.generic {indexing_maps = [#[[$A]], #[[$W]], #[[$Y]]]
// CHECK-SAME: ["parallel", "parallel", "parallel", "reduction"]
// CHECK-SAME: : tensor<?x5x4xf16>, tensor<8x4xf16>) outs(%[[ZEROS]]
// CHECK-COUNT-2: arith.extf
// CHECK: arith.mulf
// CHECK: arith.addf
// CHECK-NOT: torch.operator
func.func @narrow_operands_are_summed_in_f32(
    %a: !torch.vtensor<[?,5,4],f16>, %w: !torch.vtensor<[8,4],f16>) -> !torch.vtensor<[?,5,8],f32> {
  %equation = torch.constant.str "bmk,nk->bmn"
  %y = torch.operator "torch.tilewright.contract"(%a, %w, %equation)
      : (!torch.vtensor<[?,5,4],f16>, !torch.vtensor<[8,4],f16>, !torch.str)
      -> !torch.vtensor<[?,5,8],f32>
  return %y : !torch.vtensor<[?,5,8],f32>
}

// CHECK-LABEL: @other_operators_stay
// CHECK: torch.operator "torch.aten.other"
func.func @other_operators_stay(%a: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.operator "torch.aten.other"(%a) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}
