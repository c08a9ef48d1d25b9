// RUN: tilewright compile %s --target znver4 --compile-to tiling \
// RUN:   | tilewright opt - --pass form-dispatches chain-fusions | FileCheck %s

// The first stencil's result goes to the scratch, a strip of rows at a time.
// CHECK: util.func private @{{.*}}_chain_{{.*}}tensor<2048x1024xf32>{{.*}} tilewright.strip =
// CHECK: tilewright.chain_stage = [0, 0]

// A small image stays in the cache between two kernels.
// CHECK-NOT: util.func private @{{.*}}_chain_
// CHECK: @main
// CHECK: util.call @{{.*}}_chain_
// CHECK-NOT: _chain_
#tap = affine_map<(y, x, t) -> (t)>
#pixel = affine_map<(y, x, t) -> (y, x)>
#across = {indexing_maps = [affine_map<(y, x, t) -> (y, x + t)>, #tap, #pixel],
           iterator_types = ["parallel", "parallel", "reduction"]}
#down = {indexing_maps = [affine_map<(y, x, t) -> (y + t, x)>, #tap, #pixel],
         iterator_types = ["parallel", "parallel", "reduction"]}
func.func @main(%large: tensor<2048x1024xf32>, %small: tensor<128x128xf32>)
    -> (tensor<2040x1016xf32>, tensor<120x120xf32>) {
  %zero = arith.constant 0.0 : f32
  %taps = tensor.empty() : tensor<9xf32>

  %large_across_blank = tensor.empty() : tensor<2048x1016xf32>
  %large_across_zeros = linalg.fill ins(%zero : f32) outs(%large_across_blank : tensor<2048x1016xf32>) -> tensor<2048x1016xf32>
  %large_across = linalg.generic #across ins(%large, %taps : tensor<2048x1024xf32>, tensor<9xf32>)
      outs(%large_across_zeros : tensor<2048x1016xf32>) {
  ^bb0(%value: f32, %tap: f32, %old: f32):
    %sum = arith.addf %old, %value : f32
    linalg.yield %sum : f32
  } -> tensor<2048x1016xf32>

  %large_down_blank = tensor.empty() : tensor<2040x1016xf32>
  %large_down_zeros = linalg.fill ins(%zero : f32) outs(%large_down_blank : tensor<2040x1016xf32>) -> tensor<2040x1016xf32>
  %large_down = linalg.generic #down ins(%large_across, %taps : tensor<2048x1016xf32>, tensor<9xf32>)
      outs(%large_down_zeros : tensor<2040x1016xf32>) {
  ^bb0(%value: f32, %tap: f32, %old: f32):
    %sum = arith.addf %old, %value : f32
    linalg.yield %sum : f32
  } -> tensor<2040x1016xf32>

  %small_across_blank = tensor.empty() : tensor<128x120xf32>
  %small_across_zeros = linalg.fill ins(%zero : f32) outs(%small_across_blank : tensor<128x120xf32>) -> tensor<128x120xf32>
  %small_across = linalg.generic #across ins(%small, %taps : tensor<128x128xf32>, tensor<9xf32>)
      outs(%small_across_zeros : tensor<128x120xf32>) {
  ^bb0(%value: f32, %tap: f32, %old: f32):
    %sum = arith.addf %old, %value : f32
    linalg.yield %sum : f32
  } -> tensor<128x120xf32>

  %small_down_blank = tensor.empty() : tensor<120x120xf32>
  %small_down_zeros = linalg.fill ins(%zero : f32) outs(%small_down_blank : tensor<120x120xf32>) -> tensor<120x120xf32>
  %small_down = linalg.generic #down ins(%small_across, %taps : tensor<128x120xf32>, tensor<9xf32>)
      outs(%small_down_zeros : tensor<120x120xf32>) {
  ^bb0(%value: f32, %tap: f32, %old: f32):
    %sum = arith.addf %old, %value : f32
    linalg.yield %sum : f32
  } -> tensor<120x120xf32>
  return %large_down, %small_down : tensor<2040x1016xf32>, tensor<120x120xf32>
}
