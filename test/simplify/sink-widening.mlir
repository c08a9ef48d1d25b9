// RUN: tilewright compile %s --compile-to devices \
// RUN:   | tilewright opt - --pass sink-widening | FileCheck %s

// An argument is widened whole, as it was.
// CHECK-LABEL: @main
// CHECK-NOT: arith.extf
// CHECK: %[[WIDE:.*]] = linalg.generic {{.*}} ins(%arg0 : tensor<3x2xbf16>)
// CHECK: arith.extf
// CHECK-NOT: arith.extf
// CHECK: scf.for %[[ROW:[a-z0-9]+]] =

// Of a weight, each round widens only the row that it reads.
// CHECK: %[[PART:.*]] = tensor.extract_slice %{{.*}}[%[[ROW]], 0] {{.*}} to tensor<1x2xbf16>
// CHECK: ins(%[[PART]] : tensor<1x2xbf16>)
// CHECK: arith.extf
// CHECK: tensor.extract_slice %[[WIDE]][%[[ROW]], 0] {{.*}} to tensor<1x2xf32>
!row = tensor<1x2xf32>
func.func @main(%given: tensor<3x2xbf16>, %start: !row) -> !row {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %weight = arith.constant dense<[[1., 2.], [3., 4.], [5., 6.]]> : tensor<3x2xbf16>
  %wide_weight = arith.extf %weight : tensor<3x2xbf16> to tensor<3x2xf32>
  %wide_given = arith.extf %given : tensor<3x2xbf16> to tensor<3x2xf32>
  %total = scf.for %row = %c0 to %c3 step %c1 iter_args(%sum = %start) -> !row {
    %a = tensor.extract_slice %wide_weight[%row, 0] [1, 2] [1, 1] : tensor<3x2xf32> to !row
    %b = tensor.extract_slice %wide_given[%row, 0] [1, 2] [1, 1] : tensor<3x2xf32> to !row
    %product = arith.mulf %a, %b : !row
    %next = arith.addf %sum, %product : !row
    scf.yield %next : !row
  }
  return %total : !row
}
