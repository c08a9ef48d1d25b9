// DEFINE: %{build} = tilewright compile %s -o %t.vmfb --target
// DEFINE: %{check} = tilewright objdump %t.vmfb --syntax intel | FileCheck %s --check-prefixes
// RUN: %{build} skylake-avx512 && %{check} CHECK,AVX512
// RUN: %{build} haswell && %{check} CHECK,AVX2
// RUN: %{build} neoverse-n1 && %{check} CHECK,NEON

// CHECK-LABEL: <mmt_dispatch_1_mmt4d_96x96x256_f32f16>:
// AVX512: vcvtph2ps zmm
// AVX512-COUNT-24: vfmadd231ps zmm
// AVX2: vcvtph2ps ymm
// AVX2-COUNT-12: vfmadd231ps ymm
// AVX2-NOT: zmm
// NEON: fcvtl v{{[0-9]+}}.4s
// NEON-COUNT-24: fmla v{{[0-9]+}}.4s
func.func @mmt(%a: tensor<96x256xf32>, %w: tensor<256x96xf16>, %c: tensor<96x96xf32>)
    -> tensor<96x96xf32> {
  %y = linalg.matmul ins(%a, %w : tensor<96x256xf32>, tensor<256x96xf16>)
      outs(%c : tensor<96x96xf32>) -> tensor<96x96xf32>
  return %y : tensor<96x96xf32>
}
