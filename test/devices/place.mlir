// RUN: tilewright opt %s --pass assign-devices --target cuda:sm_86 --place 'embed=znver4' | FileCheck %s

// CHECK-DAG: util.global private @accelerator = #device_target_cuda
// CHECK-DAG: util.global private @cpu = #device_target_local
// CHECK: @main(%arg0: tensor<4xf32> {iree.abi.affinity = #hal.device.affinity<@cpu>})
// CHECK-SAME: -> (tensor<4xf32> {iree.abi.affinity = #hal.device.affinity<@accelerator>})
// CHECK-NEXT: math.exp
// CHECK-NEXT: %[[ROWS:.*]] = math.absf
// CHECK-NEXT: %[[MOVED:.*]] = flow.tensor.transfer %[[ROWS]] {{.*}} to #hal.device.affinity<@accelerator>
// CHECK-NEXT: %[[Y:.*]] = math.tanh %[[MOVED]]
// A tensor moves once, however many read it.
// CHECK-NEXT: arith.addf %[[Y]], %[[MOVED]]
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %a = math.exp %x : tensor<4xf32> loc("embed.table")
  %b = math.absf %a : tensor<4xf32> loc("embed")
  %c = math.tanh %b : tensor<4xf32> loc("embedded")
  %d = arith.addf %c, %b : tensor<4xf32>
  return %d : tensor<4xf32>
}
