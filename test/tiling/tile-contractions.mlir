// DEFINE: %{tile} = tilewright opt %s --pass assign-devices normalize-contractions tile-contractions
// RUN: %{tile} --target skylake-avx512 | FileCheck %s --check-prefixes CHECK,AVX512
// RUN: %{tile} --target haswell | FileCheck %s --check-prefixes CHECK,AVX2
// RUN: %{tile} --target neoverse-n1 | FileCheck %s --check-prefixes CHECK,NEON

// CHECK-LABEL: @dynamic_rows_get_a_path_for_one_few_and_many
// CHECK: %[[LHS:.*]] = linalg.pack %arg0 padding_value
// AVX512-SAME: inner_tiles = [8, 1]
// AVX2-SAME: inner_tiles = [6, 1]
// NEON-SAME: inner_tiles = [6, 1]
// CHECK: %[[RHS:.*]] = linalg.pack %arg1 {{.*}} -> tensor<60x512x16x1xf16>
// CHECK: %[[TILES:.*]] = linalg.mmt4d {tilewright.schedule = [
// CHECK-SAME: form = "dot", {{[^}]*}} max_rows = 4 :
// AVX512-SAME: max_rows = 64 : {{[^}]*}} mr = 8 : {{[^}]*}} nr = 48 :
// AVX2-SAME: max_rows = 48 : {{[^}]*}} mr = 6 : {{[^}]*}} nr = 16 :
// NEON-SAME: max_rows = 48 : {{[^}]*}} mr = 6 : {{[^}]*}} nr = 16 :
// CHECK-SAME: form = "outer"
// CHECK-SAME: ins(%[[LHS]], %[[RHS]]
// CHECK: linalg.unpack %[[TILES]] {{.*}} -> tensor<?x960xf32>
func.func @dynamic_rows_get_a_path_for_one_few_and_many(
    %a: tensor<?x512xf32>, %w: tensor<960x512xf16>, %c: tensor<?x960xf32>) -> tensor<?x960xf32> {
  %y = linalg.matmul indexing_maps = [
      affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
      affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %w : tensor<?x512xf32>, tensor<960x512xf16>)
      outs(%c : tensor<?x960xf32>) -> tensor<?x960xf32>
  return %y : tensor<?x960xf32>
}

// CHECK-LABEL: @a_batch_of_both_operands
// CHECK: linalg.transpose ins(%arg1 {{.*}} permutation = [0, 2, 1]
// CHECK: linalg.batch_mmt4d {tilewright.schedule
func.func @a_batch_of_both_operands(
    %a: tensor<3x9x7xf32>, %b: tensor<3x7x20xf32>, %c: tensor<3x9x20xf32>) -> tensor<3x9x20xf32> {
  %y = linalg.batch_matmul ins(%a, %b : tensor<3x9x7xf32>, tensor<3x7x20xf32>)
      outs(%c : tensor<3x9x20xf32>) -> tensor<3x9x20xf32>
  return %y : tensor<3x9x20xf32>
}

// CHECK-LABEL: @integers_stay_with_the_reason
// CHECK-NEXT: linalg.dot {tilewright.declined = "a contraction of i32; our kernels take
func.func @integers_stay_with_the_reason(
    %a: tensor<4xi32>, %b: tensor<4xi32>, %c: tensor<i32>) -> tensor<i32> {
  %y = linalg.dot ins(%a, %b : tensor<4xi32>, tensor<4xi32>) outs(%c : tensor<i32>) -> tensor<i32>
  return %y : tensor<i32>
}
