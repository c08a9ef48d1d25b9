// RUN: tilewright opt %s --pass avoid-wrong-vectors | FileCheck %s

// CHECK: = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>
#sum = {
  indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]
}
flow.executable private @sums {
  builtin.module {
    // The sum reads the scalar itself, so that no tensor is filled.
    // CHECK: func.func @of_a_constant({{.*}}translation_info
    // CHECK: arith.addf %arg0,
    func.func @of_a_constant(%term: f32, %zero: tensor<f32>) -> tensor<f32> {
      %empty = tensor.empty() : tensor<5xf32>
      %terms = linalg.fill ins(%term : f32) outs(%empty : tensor<5xf32>) -> tensor<5xf32>
      %sum = linalg.generic #sum ins(%terms : tensor<5xf32>) outs(%zero : tensor<f32>) {
      ^bb0(%x: f32, %total: f32):
        %new = arith.addf %x, %total : f32
        linalg.yield %new : f32
      } -> tensor<f32>
      return %sum : tensor<f32>
    }

    // CHECK: func.func @of_data(
    // CHECK-NOT: translation_info
    // CHECK: arith.addf %in,
    func.func @of_data(%terms: tensor<5xf32>, %zero: tensor<f32>) -> tensor<f32> {
      %sum = linalg.generic #sum ins(%terms : tensor<5xf32>) outs(%zero : tensor<f32>) {
      ^bb0(%x: f32, %total: f32):
        %new = arith.addf %x, %total : f32
        linalg.yield %new : f32
      } -> tensor<f32>
      return %sum : tensor<f32>
    }
  }
}
