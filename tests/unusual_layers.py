"""Layers that a training loop can get wrong."""

import torch
from torch import nn
from torch.nn import functional as F


class LoraLinear(nn.Linear):
    """As loralib's: `eval` adds the low-rank update to the frozen weight, and `train` takes it out again."""

    def __init__(self, n_in, n_out, rank=3):
        super().__init__(n_in, n_out)
        self.weight.requires_grad = False
        self.a, self.b = nn.Parameter(torch.randn(rank, n_in) / n_in**0.5), nn.Parameter(torch.zeros(n_out, rank))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.b @ self.a).data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        output = F.linear(x, self.weight, self.bias)
        return output if self.merged else output + x @ self.a.T @ self.b.T


class Experts(nn.Module):
    """Sends each row to one of sixteen layers."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 3) for _ in range(16))

    def forward(self, x):
        routes, output = (x[:, 1:] > 0).long() @ torch.tensor([1, 2, 4, 8]), x.new_zeros(len(x), 3)
        for route in routes.unique().tolist():
            output[routes == route] = self.experts[route](x[routes == route])
        return output
