// RUN: tilewright opt %s --pass unfold-windows | FileCheck %s

// CHECK-LABEL: @a_convolution_writes_its_features_side_by_side
// CHECK: %[[WINDOWS:.*]] = linalg.generic {{.*}} outs({{.*}} : tensor<3x1x4x5xf32>) {{.*}}tilewright.window
// CHECK: %[[SUMS:.*]] = linalg.generic {{.*}} ins(%[[WINDOWS]], %arg1 {{.*}} : tensor<1x5x8xf32>)
// CHECK: linalg.transpose ins(%[[SUMS]] {{.*}} permutation = [0, 2, 1]
func.func @a_convolution_writes_its_features_side_by_side(
    %x: tensor<1x4x11xf32>, %w: tensor<8x4x3xf32>, %c: tensor<1x8x5xf32>) -> tensor<1x8x5xf32> {
  %y = linalg.conv_1d_ncw_fcw {strides = dense<2> : tensor<1xi64>}
      ins(%x, %w : tensor<1x4x11xf32>, tensor<8x4x3xf32>) outs(%c : tensor<1x8x5xf32>)
      -> tensor<1x8x5xf32>
  return %y : tensor<1x8x5xf32>
}

// CHECK-LABEL: @pooling_keeps_its_order
// CHECK: tilewright.window
// CHECK: arith.maximumf
// CHECK-NOT: linalg.transpose
func.func @pooling_keeps_its_order(
    %x: tensor<1x4x7xf32>, %taps: tensor<3xf32>, %c: tensor<1x4x5xf32>) -> tensor<1x4x5xf32> {
  %y = linalg.pooling_ncw_max ins(%x, %taps : tensor<1x4x7xf32>, tensor<3xf32>)
      outs(%c : tensor<1x4x5xf32>) -> tensor<1x4x5xf32>
  return %y : tensor<1x4x5xf32>
}

// CHECK-LABEL: @integers_stay
// CHECK-NEXT: linalg.conv_1d
func.func @integers_stay(%x: tensor<7xi32>, %w: tensor<3xi32>, %c: tensor<5xi32>) -> tensor<5xi32> {
  %y = linalg.conv_1d ins(%x, %w : tensor<7xi32>, tensor<3xi32>) outs(%c : tensor<5xi32>)
      -> tensor<5xi32>
  return %y : tensor<5xi32>
}
