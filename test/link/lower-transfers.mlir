// RUN: tilewright opt %s --pass lower-transfers | FileCheck %s

module attributes {tilewright.gpu = {
  api = "vulkan", architecture = "lavapipe", subgroup_size = 8, workgroup_bytes = 32768,
  buffer_bytes = 1048576
}} {
  util.global private @cpu : !hal.device
  util.global private @accelerator : !hal.device

  // Only the tensor that crosses goes through a buffer.
  // CHECK-LABEL: @main
  // CHECK: %[[SOURCE:.+]] = hal.tensor.export on(#hal.device.affinity<@cpu>) %arg0
  // CHECK-NEXT: %[[TARGET:.+]] = util.call @transfer_1(%[[SOURCE]],
  // CHECK-NEXT: %[[Y:.+]] = hal.tensor.import on(#hal.device.affinity<@accelerator>) %[[TARGET]]
  // CHECK-NEXT: util.return %[[Y]], %arg1
  util.func public @main(%x: tensor<4xf32>, %stays: tensor<4xf32>)
      -> (tensor<4xf32>, tensor<4xf32>) {
    %y = flow.tensor.transfer %x : tensor<4xf32> to #hal.device.affinity<@accelerator>
    util.return %y, %stays : tensor<4xf32>, tensor<4xf32>
  }

  // Each device does one of the two copies, and the host waits for it.
  // CHECK: util.func private @transfer_1({{.*}}#util.inline.never
  // CHECK: hal.device.queue.copy<%cpu {{.*}} source(%arg0
  // CHECK: hal.fence.await
  // CHECK: hal.device.queue.copy<%accelerator
  // CHECK: hal.fence.await
  // CHECK: util.global private mutable @transfer_1_staging
  // CHECK-NOT: transfer_2
}
