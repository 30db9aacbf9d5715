"""Elementwise functions of a product's sums, named and random, as chains."""

import functools
import random
from dataclasses import dataclass

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from gemmsmith.fusing.elementwise import chain_of, is_step
from gemmsmith.ops.matmul.graph import EpilogueInput

ACTIVATIONS = "relu relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink"
ACTIVATIONS += " tanhshrink softsign softplus logsigmoid sigmoid tanh rrelu"
MATH = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc"
MATH += " floor ceil trunc round frac sign sgn abs neg reciprocal square nan_to_num logit deg2rad clone"
PAIRWISE = "add sub rsub mul div pow maximum minimum fmax fmin atan2 hypot fmod remainder copysign logaddexp xlogy"

UNARY = {name: getattr(functional, name) for name in ACTIVATIONS.split()}
UNARY |= {name: getattr(torch, name) for name in MATH.split()} | {
    "gelu tanh": functools.partial(functional.gelu, approximate="tanh"),
    "threshold": lambda x: functional.threshold(x, 0.25, 2.0),
    "clamp": lambda x: x.clamp(-1, 1),
    "clip": lambda x: x.clip(max=1),
    "powers": lambda x: x**3 - x**-1 + 2**x,
    "root": lambda x: x**0.5,
    "from a number": lambda x: 1 - 2 / x,
    "floor division": lambda x: torch.div(x, 0.5, rounding_mode="floor"),
    "mask": lambda x: x * (x > 0) + x.isinf(),
    "detach": lambda x: x * x.detach(),
    "half": lambda x: (x.half() * 3).to(x.dtype),
    "bfloat16": lambda x: x.bfloat16().type_as(x),
}
BINARY = {name: getattr(torch, name) for name in PAIRWISE.split()} | {
    "alpha": lambda x, p: torch.add(x, p, alpha=2),
    "clamp between": lambda x, p: x.clamp(-p, p),
    "where": lambda x, p: torch.where((x > 0) & ~(p < 1) | x.isnan() ^ (p == 2), x, 0.0),
    "masked_fill": lambda x, p: x.masked_fill(p > 0, -torch.inf),
    "lerp": lambda x, p: torch.lerp(x, p, 0.25),
    "addcmul": lambda x, p: torch.addcmul(x, x, p, value=2),
}
# Those that keep ordinary values ordinary, and have no jumps.
TAME_UNARY = [
    "gelu",
    "silu",
    "mish",
    "elu",
    "softsign",
    "softplus",
    "logsigmoid",
    "sigmoid",
    "tanh",
    "sin",
    "erf",
    "neg",
]
TAME_BINARY = ["add", "sub", "mul", "logaddexp", "alpha", "lerp", "hypot"]


@dataclass(frozen=True)
class Function:
    """`apply` takes the sums, or the two of a pair, and then the operands."""

    apply: object
    operands: tuple = ()
    paired: bool = False

    def __call__(self, sums, *operands):
        return self.apply(*((sums[..., 0::2], sums[..., 1::2]) if self.paired else (sums,)), *operands)

    def chain(self, dtype="float32"):
        dtypes = [dtype] * (1 + self.paired) + [operand.dtype for operand in self.operands]
        examples = [torch.ones(2, 3, dtype=getattr(torch, name)) for name in dtypes]
        graph = make_fx(lambda *given: self.apply(*given), pre_dispatch=True, tracing_mode="fake")(*examples).graph
        inputs, steps = ([node for node in graph.nodes if node.op == op] for op in ("placeholder", "call_function"))
        assert [node.target for node in steps if not is_step(node)] == []
        return chain_of(
            steps, inputs[: 1 + self.paired], dict(zip(inputs[1 + self.paired :], self.operands, strict=True))
        )


def swiglu():
    return Function(lambda gate, up: functional.silu(gate) * up, paired=True)


def residual(dtype="float32"):
    return Function(torch.add, (EpilogueInput("bmn", dtype),))


def random_function(seed, dtype="float32"):
    """A few steps, each on the latest value, and some on an earlier one or an operand too."""
    draw = random.Random(seed)
    paired, kinds = seed % 3 == 1, draw.sample(["", "m", "n", "mn", "bmn", "bn", "bm", "b"], draw.randint(1, 4))
    operands = tuple(EpilogueInput(axes, draw.choice([dtype, dtype, "float32", "bool"])) for axes in kinds)
    steps = [(draw.choice(TAME_UNARY), draw.choice(TAME_BINARY)) for _ in range(len(operands) + 2)]

    def apply(x, *others):
        y = x
        for other, (unary, binary) in zip([*others, x], steps, strict=False):
            y = UNARY[unary](y)
            y = torch.where(other, y, x / 2) if other.dtype is torch.bool else BINARY[binary](y, other.to(y.dtype))
        return y

    return Function(apply, operands, paired)
