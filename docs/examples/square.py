"""Two square matrices, multiplied by torch.matmul."""

import torch
from torch import nn

N = 4096


class Model(nn.Module):
    def forward(self, A, B):
        return torch.matmul(A, B)


def get_inputs():
    return [torch.rand(N, N), torch.rand(N, N)]


def get_init_inputs():
    return []
