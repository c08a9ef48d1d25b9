// RUN: tilewright opt %s --pass convert-elementwise-to-linalg sink-reshapes | FileCheck %s

// CHECK-LABEL: @a_merge
// CHECK: math.exp
// CHECK: tensor.expand_shape %arg1 {{.*}} into tensor<2x3xf32>
// CHECK: arith.addf
// CHECK: tensor.collapse_shape
func.func @a_merge(%x: tensor<2x3xf32>, %b: tensor<6xf32>) -> tensor<6xf32> {
  %e = math.exp %x : tensor<2x3xf32>
  %r = tensor.collapse_shape %e [[0, 1]] : tensor<2x3xf32> into tensor<6xf32>
  %0 = tensor.empty() : tensor<6xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>,
                                        affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%r, %b : tensor<6xf32>, tensor<6xf32>) outs(%0 : tensor<6xf32>) {
  ^bb0(%a: f32, %c: f32, %old: f32):
    %sum = arith.addf %a, %c : f32
    linalg.yield %sum : f32
  } -> tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @an_operand_with_part_of_a_split_axis_holds_it_back
// CHECK: math.exp
// CHECK: tensor.expand_shape
// CHECK: arith.addf
func.func @an_operand_with_part_of_a_split_axis_holds_it_back(
    %x: tensor<6xf32>, %b: tensor<3xf32>) -> tensor<2x3xf32> {
  %e = math.exp %x : tensor<6xf32>
  %r = tensor.expand_shape %e [[0, 1]] output_shape [2, 3] : tensor<6xf32> into tensor<2x3xf32>
  %0 = tensor.empty() : tensor<2x3xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>,
                                        affine_map<(i, j) -> (i, j)>],
                       iterator_types = ["parallel", "parallel"]}
      ins(%r, %b : tensor<2x3xf32>, tensor<3xf32>) outs(%0 : tensor<2x3xf32>) {
  ^bb0(%a: f32, %c: f32, %old: f32):
    %sum = arith.addf %a, %c : f32
    linalg.yield %sum : f32
  } -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
