// Products of f16 and bf16 reach the matrix units, with dynamic sizes and with odd ones.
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
func.func @main(%a: tensor<?x?xf16>, %b: tensor<?x70xf16>, %c: tensor<70x30xf32>) -> tensor<?x30xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %c0 : tensor<?x?xf16>
  %wide = tensor.empty(%rows) : tensor<?x70xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<?x70xf32>) -> tensor<?x70xf32>
  %x = linalg.matmul ins(%a, %b : tensor<?x?xf16>, tensor<?x70xf16>) outs(%zeros : tensor<?x70xf32>) -> tensor<?x70xf32>
  %narrow = tensor.empty(%rows) : tensor<?x30xf32>
  %start = linalg.fill ins(%zero : f32) outs(%narrow : tensor<?x30xf32>) -> tensor<?x30xf32>
  %y = linalg.matmul ins(%x, %c : tensor<?x70xf32>, tensor<70x30xf32>) outs(%start : tensor<?x30xf32>) -> tensor<?x30xf32>
  return %y : tensor<?x30xf32>
}
