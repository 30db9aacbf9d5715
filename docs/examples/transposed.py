"""A matrix times the transpose of another, by torch.mm."""

import torch
from torch import nn

M, K, N = 2048, 8192, 4096


class Model(nn.Module):
    def forward(self, A, B):
        return torch.mm(A, B.T)


def get_inputs():
    return [torch.rand(M, K), torch.rand(N, K)]


def get_init_inputs():
    return []
