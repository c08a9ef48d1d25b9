// DEFINE: %{split} = tilewright opt %s --target cuda:sm_86 --place 'embed=znver4' --pass assign-devices
// RUN: %{split} | FileCheck %s --check-prefix BEFORE
// RUN: %{split} restore-transfers | FileCheck %s
// RUN: tilewright opt %s --target cuda:sm_86 --pass assign-devices restore-transfers \
// RUN:   | FileCheck %s --check-prefix WHOLE

// The last operation names the accelerator, as a dispatch does, but reads a tensor on the CPU.
// BEFORE: %[[ROWS:.*]] = math.absf
// BEFORE-NEXT: math.tanh %[[ROWS]]

// An operation on the device that holds its operand gets no transfer.
// CHECK: %[[TABLE:.*]] = math.exp %arg0
// CHECK-NEXT: %[[ROWS:.*]] = math.absf %[[TABLE]]
// CHECK-NEXT: %[[MOVED:.*]] = flow.tensor.transfer %[[ROWS]] {{.*}} to #hal.device.affinity<@accelerator>
// CHECK-NEXT: math.tanh %[[MOVED]]

// A program on one device is left alone.
// WHOLE-NOT: flow.tensor.transfer
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %a = math.exp %x : tensor<4xf32> loc("embed")
  %b = math.absf %a : tensor<4xf32> loc("embed")
  %c = math.tanh %b {stream.affinity = #hal.device.affinity<@accelerator>} : tensor<4xf32> loc("embed")
  return %c : tensor<4xf32>
}
