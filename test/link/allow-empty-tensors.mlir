// RUN: tilewright opt %s --pass allow-empty-tensors | FileCheck %s

module attributes {tilewright.gpu = {
  api = "vulkan", architecture = "lavapipe", subgroup_size = 8, workgroup_bytes = 32768,
  buffer_bytes = 1048576
}} {
  // If any count is 0, all become 0.
  // CHECK-LABEL: flow.executable private @kernel
  // CHECK: arith.minui
  // CHECK-COUNT-3: arith.muli
  // CHECK-NEXT: flow.return
  flow.executable private @kernel {
    flow.executable.export public @main workgroups(%x: index, %y: index, %z: index)
        -> (index, index, index) {
      flow.return %x, %y, %z : index, index, index
    }
  }

  // The argument and the result each take the memory of one element at least.
  // CHECK-LABEL: @on_the_gpu
  // CHECK: %[[N:.+]] = arith.maxui %arg1,
  // CHECK: %[[BUFFER:.+]] = hal.buffer_view.buffer
  // CHECK: hal.tensor.import %[[BUFFER]] : !hal.buffer -> tensor<?xf32>{%[[N]]}
  // CHECK: %[[M:.+]] = arith.maxui %arg1,
  // CHECK: flow.dispatch {{.*}} -> tensor<?xf32>{%[[M]]}
  util.func public @on_the_gpu(%view: !hal.buffer_view, %n: index) {
    %x = hal.tensor.import %view : !hal.buffer_view -> tensor<?xf32>{%n} {tilewright.device = "gpu"}
    %y = flow.dispatch @kernel::@main[%n, %n, %n](%x) {tilewright.device = "gpu"}
        : (tensor<?xf32>{%n}) -> tensor<?xf32>{%n}
    util.return
  }

  // CHECK-LABEL: @on_the_cpu
  // CHECK-NOT: {{arith.maxui|hal.buffer_view.buffer}}
  util.func public @on_the_cpu(%view: !hal.buffer_view, %n: index) {
    %x = hal.tensor.import %view : !hal.buffer_view -> tensor<?xf32>{%n} {tilewright.device = "cpu"}
    %y = flow.dispatch @kernel::@main[%n, %n, %n](%x) {tilewright.device = "cpu"}
        : (tensor<?xf32>{%n}) -> tensor<?xf32>{%n}
    util.return
  }
}
