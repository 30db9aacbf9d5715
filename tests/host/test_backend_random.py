"""Random graphs compute the same after the backend's pass. torch stands in for the kernels, so nothing is built."""

import random

import pytest
import torch
from torch.nn import functional

import gemmsmith
from backend_support import afresh, assert_alike, compiled, graphs, no_kernels, with_gradients  # noqa: F401

WIDTH, STEPS, QUICK = 8, 9, 4
SEEDS = [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(QUICK, 120))]
# Each takes two values of (batch, length, WIDTH), then a weight of (2 * WIDTH, WIDTH) and a bias to go with it.
PRODUCTS = [
    lambda x, y, w, b: functional.linear(x, w[:WIDTH], b[:WIDTH]),
    lambda x, y, w, b: x @ w[WIDTH:],
    lambda x, y, w, b: functional.glu(functional.linear(x, w, b)),
    lambda x, y, w, b: torch.mul(*functional.linear(x, w, b).chunk(2, -1)),
    lambda x, y, w, b: functional.silu(x @ w[:WIDTH].T) * functional.linear(x, w[WIDTH:], b[WIDTH:]),
    lambda x, y, w, b: torch.addmm(y.flatten(0, 1), x.flatten(0, 1), w[:WIDTH], beta=0.5, alpha=-2).view_as(x),
    lambda x, y, w, b: (x.flatten(0, 1) @ w[:WIDTH] + b[None, WIDTH:]).tanh().view_as(x),
    lambda x, y, w, b: torch.baddbmm(y, (x @ y.mT * 0.1).sigmoid(), x, alpha=0.3),
    lambda x, y, w, b: (x.transpose(0, 1) @ w[:WIDTH]).relu().transpose(0, 1),
]
OTHERS = [
    lambda x, y, w, b: x + y,
    lambda x, y, w, b: x * y.sigmoid(),
    lambda x, y, w, b: functional.gelu(x),
    lambda x, y, w, b: torch.where(y > 0, x, 0.1 * x),
    lambda x, y, w, b: x * b[:WIDTH] - y.mean(),
    lambda x, y, w, b: x + y.mean(-1, keepdim=True),
    lambda x, y, w, b: x + y[:1],
    lambda x, y, w, b: x * y[:, :1],
    lambda x, y, w, b: x / x.shape[1] + y.flip(1),
    lambda x, y, w, b: x.softmax(-1),
    lambda x, y, w, b: x.clone().mul_(y.tanh()),
]


def program(seed):
    draw, steps = random.Random(seed), []
    for count in range(1, STEPS + 1):
        first = count - 1 if draw.random() < 0.6 else draw.randrange(count)
        steps.append((draw.choice(draw.choice((PRODUCTS, OTHERS))), first, draw.randrange(count), draw.randrange(2)))
    results = [STEPS, *draw.sample(range(1, STEPS), 2)]

    def run(x, *weights):
        values = [x]
        for step, first, second, layer in steps:
            values.append(step(values[first], values[second], *weights[2 * layer : 2 * layer + 2]))
        return torch.stack([values[place] for place in results])

    return run


@pytest.mark.usefixtures("graphs", "no_kernels")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_keeps_its_results_and_gradients(seed):
    function, training, dynamic = program(seed), seed % 2 == 0, seed % 4 > 1
    weights = [torch.nn.Parameter(0.3 * torch.randn(shape), training) for shape in [(2 * WIDTH, WIDTH), 2 * WIDTH] * 2]
    ours = compiled(function, dynamic=dynamic, fullgraph=True)
    for rows in [(2, 5), (3, 7)][: 1 + dynamic]:
        tensors = [torch.randn(*rows, WIDTH, requires_grad=training), *weights]
        results = (with_gradients(one, tensors, *tensors) if training else [one(*tensors)] for one in (ours, function))
        assert_alike(*results, within=1e-4)
    assert not gemmsmith.explain().left
    assert seed >= QUICK or any(one.operators for one in gemmsmith.explain().taken)
