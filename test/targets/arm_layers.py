import torch


def linear(dtype):
    return torch.nn.Linear(256, 96, dtype=dtype)


f32, f16, bf16 = map(linear, (torch.float32, torch.float16, torch.bfloat16))
convolution = torch.nn.Conv2d(32, 16, 3, 2, 1, dtype=torch.float16)
