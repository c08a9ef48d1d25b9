// RUN: tilewright opt %s --pass protect-arguments | FileCheck %s

// The argument gets a later reader. The state, which may be written in place, and a dispatch's
// result get none.
// CHECK-LABEL: @main
// CHECK: %[[X:.+]] = hal.tensor.import %arg0
// CHECK: flow.tensor.update {{.*}}, %[[X]][
// CHECK-NEXT: util.optimization_barrier %[[X]] :
// CHECK-NOT: util.optimization_barrier
module attributes {tilewright.signatures = "{\"main\": {\"inputs\": [{\"name\": \"x\", \"dtype\": \"f32\", \"shape\": [4]}], \"outputs\": [], \"positional\": [\"tensor\"], \"result\": {\"tuple\": []}, \"state\": [{\"name\": \"cache\", \"dtype\": \"f32\", \"shape\": [4]}], \"in_place\": [0]}}"} {
  util.func public @main(%x: !hal.buffer_view, %cache: !hal.buffer_view, %part: tensor<2xf32>)
      -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
    %c0 = arith.constant 0 : index
    %argument = hal.tensor.import %x : !hal.buffer_view -> tensor<4xf32>
    %state = hal.tensor.import %cache : !hal.buffer_view -> tensor<4xf32>
    %own = flow.dispatch @kernel::@kernel(%part) : (tensor<2xf32>) -> tensor<4xf32>
    %0 = flow.tensor.update %part, %argument[%c0] : tensor<2xf32> -> %argument as tensor<4xf32>
    %1 = flow.tensor.update %part, %state[%c0] : tensor<2xf32> -> %state as tensor<4xf32>
    %2 = flow.tensor.update %part, %own[%c0] : tensor<2xf32> -> %own as tensor<4xf32>
    util.return %0, %1, %2 : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
  }
}
