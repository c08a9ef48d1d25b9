// Products of f16 and bf16 reach the matrix units, with a dynamic K and with odd sizes.
// RUN: tilewright compile %s --precision bf16 --target cuda:sm_89 -o %t.vmfb
// RUN: tilewright objdump %t.vmfb | FileCheck %s --check-prefix BF16-CUDA
// RUN: tilewright inspect %t.vmfb | FileCheck %s --check-prefix INSPECT
// RUN: tilewright compile %s --target cuda:sm_90 -o %t.vmfb
// RUN: tilewright objdump %t.vmfb | FileCheck %s --check-prefix CUDA
// RUN: tilewright compile %s --precision bf16 --target hip:gfx942 -o %t.vmfb
// RUN: tilewright objdump %t.vmfb | FileCheck %s --check-prefix MFMA
// RUN: tilewright compile %s --target hip:gfx1100 -o %t.vmfb
// RUN: tilewright objdump %t.vmfb | FileCheck %s --check-prefix WMMA

// BF16-CUDA: mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
// INSPECT: target: cuda:sm_89
// INSPECT-COUNT-2: any rows: {{.*}} on mma.sync.m16n8k16
// CUDA: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
// MFMA: v_mfma_f32_{{.*}}_bf16
// WMMA: v_wmma_f32_16x16x16_f16
func.func @main(%a: tensor<21x?xf16>, %b: tensor<?x70xf16>, %c: tensor<70x30xf32>) -> tensor<21x30xf32> {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.empty() : tensor<21x70xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<21x70xf32>) -> tensor<21x70xf32>
  %x = linalg.matmul ins(%a, %b : tensor<21x?xf16>, tensor<?x70xf16>) outs(%zeros : tensor<21x70xf32>) -> tensor<21x70xf32>
  %narrow = tensor.empty() : tensor<21x30xf32>
  %start = linalg.fill ins(%zero : f32) outs(%narrow : tensor<21x30xf32>) -> tensor<21x30xf32>
  %y = linalg.matmul ins(%x, %c : tensor<21x70xf32>, tensor<70x30xf32>) outs(%start : tensor<21x30xf32>) -> tensor<21x30xf32>
  return %y : tensor<21x30xf32>
}
