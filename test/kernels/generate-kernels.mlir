// DEFINE: %{generate} = tilewright compile %s --compile-to dispatch --target
// DEFINE: %{check} = tilewright opt - --pass generate-kernels | FileCheck %s
// RUN: %{generate} skylake-avx512 | %{check} -DLANES=16
// RUN: %{generate} haswell | %{check} -DLANES=8
// RUN: %{generate} neoverse-n1 | %{check} -DLANES=4

// The weights are widened into the worker's scratch, a block at a time.
// CHECK: hal.executable.source private @twice_dispatch_1_mmt4d_100x64x64_f32f16
// CHECK: func.func @twice_dispatch_1_mmt4d_100x64x64_f32f16
// CHECK: memref.alloc() {{.*}} #iree_codegen.workgroup_local
// CHECK: arith.extf {{.*}} : vector<[[LANES]]xf16> to vector<[[LANES]]xf32>
// CHECK: vector.fma {{.*}} : vector<[[LANES]]xf32>

// Equal products share the kernel, and the softmax is left to IREE.
// CHECK-NOT: hal.executable.source private
// CHECK-NOT: linalg.mmt4d
// CHECK-LABEL: @main
// CHECK-COUNT-2: flow.dispatch @twice_dispatch_1_mmt4d_100x64x64_f32f16::
// CHECK: linalg.softmax
func.func @twice(%a: tensor<100x64xf32>, %w: tensor<64x64xf16>) -> tensor<100x64xf32> {
  %zero = arith.constant 0.0 : f32
  %0 = tensor.empty() : tensor<100x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%0 : tensor<100x64xf32>) -> tensor<100x64xf32>
  %y = linalg.matmul ins(%a, %w : tensor<100x64xf32>, tensor<64x64xf16>)
      outs(%zeros : tensor<100x64xf32>) -> tensor<100x64xf32>
  %z = linalg.matmul ins(%y, %w : tensor<100x64xf32>, tensor<64x64xf16>)
      outs(%zeros : tensor<100x64xf32>) -> tensor<100x64xf32>
  %p = linalg.softmax dimension(1) ins(%z : tensor<100x64xf32>) outs(%0 : tensor<100x64xf32>)
      -> tensor<100x64xf32>
  return %p : tensor<100x64xf32>
}
