// RUN: tilewright opt %s --pass hoist-checks | FileCheck %s

// The limit on an argument's size moves to the start, and is checked once. The limit on a value
// from the data stays, as does the model's own check.
// CHECK-LABEL: @main
// CHECK: hal.buffer_view.dim
// CHECK-NEXT: arith.cmpi
// CHECK-NEXT: cf.assert {{.*}}"too many rows"
// CHECK-NEXT: flow.dispatch
// CHECK-NOT: too many rows
// CHECK: cf.assert {{.*}}"too many found"
// CHECK-NEXT: cf.assert {{.*}}"the model's"
util.func public @main(%x: !hal.buffer_view, %most: index) {
  %counts = flow.dispatch @count::@count() : () -> tensor<index>
  %rows = hal.buffer_view.dim<%x : !hal.buffer_view>[0] : index
  %fits = arith.cmpi ule, %rows, %most : index
  cf.assert %fits, "too many rows" {tilewright.limit}
  cf.assert %fits, "too many rows" {tilewright.limit}
  %found = flow.tensor.load %counts : tensor<index>
  %few = arith.cmpi ule, %found, %most : index
  cf.assert %few, "too many found" {tilewright.limit}
  cf.assert %fits, "the model's"
  util.return
}
