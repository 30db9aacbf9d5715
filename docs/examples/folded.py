"""A stack of matrices times one matrix, by torch.einsum."""

import torch
from torch import nn

BATCH, M, K, N = 16, 1024, 2048, 768


class Model(nn.Module):
    def forward(self, A, B):
        return torch.einsum("bmk,kn->bmn", A, B)


def get_inputs():
    return [torch.rand(BATCH, M, K), torch.rand(K, N)]


def get_init_inputs():
    return []
