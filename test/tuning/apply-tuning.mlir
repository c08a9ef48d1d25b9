// DEFINE: %{log} = %S/../fixtures/tuning1.jsonl
// DEFINE: %{apply} = tilewright opt %t.mlir --pass apply-tuning --tuning %{log} 2>&1 | FileCheck %s
// DEFINE: %{form} = tilewright compile %s --compile-to dispatch -o %t.mlir --target
// RUN: %{form} x86-64-v3 && %{apply}
// RUN: not tilewright compile %t.mlir --tuning %{log} -o %t.vmfb 2>&1 | FileCheck %s --check-prefix LATE
// RUN: %{form} znver4 && %{apply} --check-prefix UNFIT

// CHECK: notice: {{.*}} ignoring 1 record for the target znver4
// CHECK: notice: {{.*}} no record on x86-64-v3 for 1 of 2 kernels: reduction_96_f32.
// CHECK: linalg.mmt4d {tilewright.schedule = [{columns_first = true, {{.*}} mr = 4 : i64

// LATE: error: the IR has its schedules already

// UNFIT: ignoring the record for mmt4d_96x64x256_f32f32.{{.*}} cannot have that schedule
// UNFIT: linalg.mmt4d {tilewright.schedule = [{columns_first = false, {{.*}} mr = 6 : i64
func.func @sums(%a: tensor<96x256xf32>, %b: tensor<256x64xf32>, %c: tensor<96x64xf32>,
    %d: tensor<96xf32>) -> tensor<96xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<96x256xf32>, tensor<256x64xf32>)
      outs(%c : tensor<96x64xf32>) -> tensor<96x64xf32>
  %z = linalg.reduce { arith.addf } ins(%y : tensor<96x64xf32>) outs(%d : tensor<96xf32>)
      dimensions = [1]
  return %z : tensor<96xf32>
}
