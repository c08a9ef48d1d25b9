// RUN: tilewright opt %s --pass widen-bool-arguments | FileCheck %s

// CHECK-LABEL: @main
// CHECK-SAME: (%[[BYTES:.*]]: tensor<?xi8>, %[[OTHER:.*]]: tensor<4xi8>) -> (tensor<?xi1>, tensor<4xi8>)
// CHECK: %[[MASK:.*]] = linalg.generic {{.*}} ins(%[[BYTES]] :
// CHECK: arith.cmpi ne
// CHECK-NOT: arith.cmpi
// CHECK: return %[[MASK]], %[[OTHER]]
func.func @main(%mask: tensor<?xi1>, %other: tensor<4xi8>) -> (tensor<?xi1>, tensor<4xi8>) {
  return %mask, %other : tensor<?xi1>, tensor<4xi8>
}
