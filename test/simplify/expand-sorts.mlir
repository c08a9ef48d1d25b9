// DEFINE: %{expand} = tilewright opt %s --pass assign-devices expand-sorts --target
// RUN: %{expand} cuda:sm_80 | FileCheck %s --check-prefix GPU
// RUN: %{expand} znver4 | FileCheck %s --check-prefix CPU

// A GPU sorts whole rows by merging, and takes the first positions.
// GPU-NOT: iree_linalg_ext.topk
// GPU: %[[ORDER:.*]] = scf.for {{.*}} -> (tensor<4x100xi32>)
// GPU: %[[FIRST:.*]] = tensor.extract_slice %[[ORDER]][0, 0] [4, 8]
// GPU-NOT: iree_linalg_ext.topk
// GPU: return %[[FIRST]]

// A CPU has a kernel for the operation.
// CPU-NOT: scf.for
// CPU: iree_linalg_ext.topk
// CPU-NOT: scf.for
!top = tensor<4x8xi32>
func.func @main(%keys: tensor<4x100xi32>, %losers: !top) -> !top {
  %top:2 = iree_linalg_ext.topk dimension(1) ins(%keys : tensor<4x100xi32>) outs(%losers, %losers : !top, !top) {
  ^bb0(%a: i32, %b: i32):
    %precedes = arith.cmpi slt, %a, %b : i32
    iree_linalg_ext.yield %precedes : i1
  } -> !top, !top
  return %top#1 : !top
}
