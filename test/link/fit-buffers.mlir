// RUN: tilewright opt %s --pass fit-buffers | FileCheck %s

module attributes {tilewright.gpu = {
  api = "vulkan", architecture = "lavapipe", subgroup_size = 8, workgroup_bytes = 32768,
  buffer_bytes = 1048576
}} {
  hal.executable.source private @ours attributes {tilewright.kernel = {}} {}
  flow.executable private @irees {}

  // Our kernel loads aligned quads, so a slice is copied for it. IREE's kernel reads it in place.
  // CHECK-LABEL: @sliced
  // CHECK: %[[PART:.+]] = flow.tensor.slice
  // CHECK: %[[COPY:.+]] = util.optimization_barrier %[[PART]]
  // CHECK-NEXT: flow.dispatch @ours::@main(%[[COPY]])
  // CHECK-NOT: {{util.optimization_barrier|cf.assert}}
  // CHECK: flow.dispatch @irees::@main(%[[PART]])
  util.func public @sliced(%x: tensor<8xf32>, %at: index, %length: index) {
    %part = flow.tensor.slice %x[%at for %length] : tensor<8xf32> -> tensor<4xf32>
    flow.dispatch @ours::@main(%part) {tilewright.device = "gpu"} : (tensor<4xf32>) -> ()
    flow.dispatch @irees::@main(%part) {tilewright.device = "gpu"} : (tensor<4xf32>) -> ()
    util.return
  }

  // A dynamic size is checked once, and only for the GPU.
  // CHECK-LABEL: @dynamic
  // CHECK-NOT: cf.assert
  // CHECK: flow.dispatch {{.*}}"cpu"
  // CHECK: cf.assert {{.*}}too large for vulkan:lavapipe, whose buffers hold 1 MiB
  // CHECK-NOT: cf.assert
  util.func public @dynamic(%x: tensor<?xf32>, %n: index) {
    flow.dispatch @irees::@main(%x) {tilewright.device = "cpu"} : (tensor<?xf32>{%n}) -> ()
    flow.dispatch @irees::@main(%x) {tilewright.device = "gpu"} : (tensor<?xf32>{%n}) -> ()
    flow.dispatch @irees::@main(%x) {tilewright.device = "gpu"} : (tensor<?xf32>{%n}) -> ()
    util.return
  }
}
