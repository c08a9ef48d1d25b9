import torch


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.half_, self.brain = (
            torch.nn.Linear(256, 96, dtype=x) for x in (torch.half, torch.bfloat16)
        )

    def forward(self, a, b):
        return self.half_(a), self.brain(b)


convolution = torch.nn.Conv2d(32, 16, 3, 2, 1, dtype=torch.float16)
