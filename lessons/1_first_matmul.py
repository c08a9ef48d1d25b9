"""Lesson 1: compile a matmul, and call it.

python lessons/1_first_matmul.py
"""

import numpy as np
import torch

import tilewright as tw


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


a, b = torch.randn(96, 256), torch.randn(256, 128)

# Tilewright traces the function with example arguments, of which only the shapes and the types
# count. It generates machine code for this CPU, and returns it as a program.
program = tw.compile(matmul, (a, b))
print(program)

# A program is called like the function. Its answer is eager PyTorch's, except that it may add the
# products in another order, and so differ in the last bits.
torch.testing.assert_close(program(a, b), matmul(a, b), rtol=0, atol=1e-3)

# Other values of the same shapes work too, and numpy arrays give a numpy array.
ones = program(np.ones((96, 256), np.float32), np.ones((256, 128), np.float32))
assert isinstance(ones, np.ndarray) and (ones == 256).all()

# The shapes are compiled in. A call with others is refused, and never answered wrongly.
try:
    program(torch.randn(5, 256), b)
except tw.ArgumentError as error:
    print("Refused:", error)
else:
    raise AssertionError("the program was compiled for 96 rows")
