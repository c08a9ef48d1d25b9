// RUN: tilewright opt %s --pass spare-loop-copies | FileCheck %s

// CHECK-LABEL: @stacked
// CHECK: %[[BLANK:.+]] = flow.tensor.alloca
// CHECK-NEXT: scf.for {{.*}} iter_args(%[[STACK:[a-z0-9]+]] = %[[BLANK]])
// CHECK-NEXT: %[[OWN:.+]] = util.optimization_barrier %[[STACK]]
// CHECK-NEXT: flow.tensor.update %arg0, %[[OWN]]
util.func public @stacked(%row: tensor<1xf32>, %first: index, %end: index, %step: index)
    -> tensor<8xf32> {
  %blank = flow.tensor.empty : tensor<8xf32>
  %all = scf.for %at = %first to %end step %step iter_args(%stack = %blank) -> tensor<8xf32> {
    %new = flow.tensor.update %row, %stack[%at] : tensor<1xf32> -> %stack as tensor<8xf32>
    scf.yield %new : tensor<8xf32>
  }
  util.return %all : tensor<8xf32>
}

// A dispatch reads the carried tensor too, so IREE's copy must stay.
// CHECK-LABEL: @also_read
// CHECK-NOT: {{flow.tensor.alloca|util.optimization_barrier}}
util.func public @also_read(%first: index, %end: index, %step: index) -> tensor<8xf32> {
  %blank = flow.tensor.empty : tensor<8xf32>
  %all = scf.for %at = %first to %end step %step iter_args(%stack = %blank) -> tensor<8xf32> {
    %row = flow.dispatch @sum::@sum(%stack) : (tensor<8xf32>) -> tensor<1xf32>
    %new = flow.tensor.update %row, %stack[%at] : tensor<1xf32> -> %stack as tensor<8xf32>
    scf.yield %new : tensor<8xf32>
  }
  util.return %all : tensor<8xf32>
}
