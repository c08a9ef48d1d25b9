// RUN: tilewright opt %s --pass merge-checks --target cuda:sm_90 | FileCheck %s --check-prefix GPU
// RUN: tilewright opt %s --pass merge-checks --target znver4 | FileCheck %s --check-prefix CPU

// GPU: %[[CODE:.*]] = tensor.extract
// GPU-NOT: tensor.extract
// GPU: arith.cmpi ne, %[[CODE]], %c1_i32
// GPU: arith.cmpi ne, %[[CODE]], %c2_i32
// GPU-NOT: tensor.extract

// CPU-NOT: linalg.generic
// CPU-COUNT-2: arith.select
// CPU-NOT: linalg.generic
// CPU: return
func.func @main(%first: tensor<i32>, %second: tensor<i32>) {
  %set = arith.constant 1 : i32
  %a = tensor.extract %first[] : tensor<i32>
  %a_holds = arith.cmpi ne, %a, %set : i32
  cf.assert %a_holds, "first"
  %b = tensor.extract %second[] : tensor<i32>
  %b_holds = arith.cmpi ne, %b, %set : i32
  cf.assert %b_holds, "second"
  return
}
