// The input of this folder's pass tests: a layer, and one whose K is too short for integers.
func.func @main(%x: tensor<8x32xf32>, %y: tensor<8x2xf32>) -> (tensor<8x5xf32>, tensor<8x5xf32>) {
  %deep = arith.constant dense<[
    [3., 2., 5., 2., 8.], [8., 8., 7., 4., 2.], [8., 1., 7., 7., 1.], [8., 5., 4., 2., 6.],
    [1., 1., 1., 9., 1.], [7., 4., 7., 1., 9.], [4., 8., 8., 9., 4.], [6., 4., 4., 8., 5.],
    [1., 7., 9., 2., 3.], [5., 2., 6., 9., 7.], [9., 4., 5., 5., 8.], [9., 7., 1., 8., 4.],
    [7., 7., 3., 6., 9.], [6., 2., 8., 9., 2.], [3., 9., 7., 6., 8.], [1., 8., 1., 5., 7.],
    [3., 3., 9., 4., 1.], [4., 9., 9., 4., 7.], [9., 6., 6., 8., 5.], [9., 1., 7., 9., 3.],
    [9., 9., 4., 7., 1.], [8., 6., 9., 4., 9.], [7., 8., 6., 7., 6.], [1., 9., 9., 6., 8.],
    [1., 4., 3., 9., 3.], [2., 9., 5., 1., 2.], [2., 1., 8., 1., 5.], [4., 5., 2., 3., 6.],
    [5., 2., 3., 3., 5.], [9., 3., 5., 5., 8.], [6., 8., 8., 2., 1.], [5., 7., 6., 7., 4.]]> : tensor<32x5xf32>
  %shallow = arith.constant dense<[
    [5., 2., 5., 9., 4.], [7., 1., 4., 1., 7.]]> : tensor<2x5xf32>
  %zero = arith.constant 0. : f32
  %empty = tensor.empty() : tensor<8x5xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<8x5xf32>) -> tensor<8x5xf32>
  %first = linalg.matmul ins(%x, %deep : tensor<8x32xf32>, tensor<32x5xf32>)
      outs(%zeros : tensor<8x5xf32>) -> tensor<8x5xf32>
  %second = linalg.matmul ins(%y, %shallow : tensor<8x2xf32>, tensor<2x5xf32>)
      outs(%zeros : tensor<8x5xf32>) -> tensor<8x5xf32>
  return %first, %second : tensor<8x5xf32>, tensor<8x5xf32>
}
