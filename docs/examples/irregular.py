"""Sizes that no tile divides, multiplied by the @ operator."""

import torch
from torch import nn

M, K, N = 8205, 2949, 5921


class Model(nn.Module):
    def forward(self, A, B):
        return A @ B


def get_inputs():
    return [torch.rand(M, K), torch.rand(K, N)]


def get_init_inputs():
    return []
