// RUN: tilewright opt %s --pass separate-updates | FileCheck %s

// CHECK-LABEL: @shifted
// CHECK: %[[PART:.+]] = flow.dispatch
// CHECK-NEXT: %[[WHOLE:.+]] = util.optimization_barrier %[[PART]]
// CHECK-NEXT: flow.tensor.update %[[WHOLE]], %arg0
util.func public @shifted(%y: tensor<4xf32>, %at: index) -> tensor<4xf32> {
  %part = flow.dispatch @kernel::@kernel(%y) : (tensor<4xf32>) -> tensor<3xf32>
  %new = flow.tensor.update %part, %y[%at] : tensor<3xf32> -> %y as tensor<4xf32>
  util.return %new : tensor<4xf32>
}

// Nothing else reads the target, so the part may be computed straight into it.
// CHECK-LABEL: @unrelated
// CHECK-NOT: util.optimization_barrier
util.func public @unrelated(%x: tensor<4xf32>, %y: tensor<4xf32>, %at: index) -> tensor<4xf32> {
  %part = flow.dispatch @kernel::@kernel(%x) : (tensor<4xf32>) -> tensor<3xf32>
  %new = flow.tensor.update %part, %y[%at] : tensor<3xf32> -> %y as tensor<4xf32>
  util.return %new : tensor<4xf32>
}
