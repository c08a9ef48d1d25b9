// RUN: tilewright opt %s --target cuda:sm_86 --pass assign-devices normalize-contractions pad-products | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK: tensor.insert_slice %arg0 {{.*}} into tensor<64x128xf16>
// CHECK: tilewright.declined = "it runs on the matrix units
// CHECK: tensor.extract_slice {{.*}} : tensor<64x64xf32> to tensor<20x64xf32>
func.func @main(%a: tensor<20x128xf16>, %b: tensor<128x64xf16>) -> tensor<20x64xf32> {
  %zeros = arith.constant dense<0.0> : tensor<20x64xf32>
  %y = linalg.matmul ins(%a, %b : tensor<20x128xf16>, tensor<128x64xf16>) outs(%zeros : tensor<20x64xf32>) -> tensor<20x64xf32>
  return %y : tensor<20x64xf32>
}

// CHECK-LABEL: func.func @any_depth
// CHECK: ins({{.*}} : tensor<?x64x64xf16>, tensor<?x128x64xf16>) {{.*}}tilewright.declined
func.func @any_depth(%a: tensor<20x?xf16>, %b: tensor<?x70xf16>) -> tensor<20x70xf32> {
  %zeros = arith.constant dense<0.0> : tensor<20x70xf32>
  %y = linalg.matmul ins(%a, %b : tensor<20x?xf16>, tensor<?x70xf16>) outs(%zeros : tensor<20x70xf32>) -> tensor<20x70xf32>
  return %y : tensor<20x70xf32>
}

// CHECK-LABEL: func.func @few_rows
// CHECK-NOT: tilewright.declined
func.func @few_rows(%a: tensor<2x128xf16>, %b: tensor<128x64xf16>) -> tensor<2x64xf32> {
  %zeros = arith.constant dense<0.0> : tensor<2x64xf32>
  %y = linalg.matmul ins(%a, %b : tensor<2x128xf16>, tensor<128x64xf16>) outs(%zeros : tensor<2x64xf32>) -> tensor<2x64xf32>
  return %y : tensor<2x64xf32>
}

// CHECK-LABEL: func.func @exact
// CHECK-NOT: tilewright.declined
func.func @exact(%a: tensor<20x128xf32>, %b: tensor<128x64xf16>) -> tensor<20x64xf32> {
  %zeros = arith.constant dense<0.0> : tensor<20x64xf32>
  %y = linalg.matmul ins(%a, %b : tensor<20x128xf32>, tensor<128x64xf16>) outs(%zeros : tensor<20x64xf32>) -> tensor<20x64xf32>
  return %y : tensor<20x64xf32>
}
