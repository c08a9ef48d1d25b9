// RUN: tilewright opt %s --pass finish-readers | FileCheck %s

// The reader sees the tensor through a reshape.
// CHECK-LABEL: @independent
// CHECK: %[[SUMS:.+]] = flow.dispatch @sum
// CHECK-NEXT: util.optimization_barrier %[[SUMS]]
// CHECK-NEXT: flow.dispatch @scatter
util.func public @independent(%y: tensor<4xf32>) -> (tensor<2xf32>, tensor<4xf32>) {
  %rows = flow.tensor.reshape %y : tensor<4xf32> -> tensor<2x2xf32>
  %sums = flow.dispatch @sum::@sum(%rows) : (tensor<2x2xf32>) -> tensor<2xf32>
  %new = flow.dispatch @scatter::@scatter(%y) : (tensor<4xf32>) -> %y
  util.return %sums, %new : tensor<2xf32>, tensor<4xf32>
}

// The write needs the reader's result, and so follows it in any case.
// CHECK-LABEL: @dependent
// CHECK-NOT: util.optimization_barrier
util.func public @dependent(%y: tensor<4xf32>) -> tensor<4xf32> {
  %sums = flow.dispatch @sum::@sum(%y) : (tensor<4xf32>) -> tensor<2xf32>
  %new = flow.dispatch @scatter::@scatter(%sums, %y) : (tensor<2xf32>, tensor<4xf32>) -> %y
  util.return %new : tensor<4xf32>
}
