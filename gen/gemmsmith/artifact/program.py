"""A user's function or Model as products, each with the chain that it takes, and the torch code around them."""

from dataclasses import dataclass

from gemmsmith.ops.matmul.problem import Problem


@dataclass(frozen=True)
class Part:
    """One tuned product. Places that pose the same problem share it."""

    name: str  # of its folder, and of its module in the program's code: product_1
    problem: Problem
    fused: tuple[str, ...]  # the operators that its kernel does, in torch's names
    calls: int = 1  # in one run of the program


@dataclass(frozen=True)
class Program:
    """`code` and `reference` are Python, spelled from what tracing saw. Both may use `torch`."""

    origin: str  # the problem file as the recorded command names it, or the function's name
    parts: tuple[Part, ...]
    left: tuple[str, ...]  # the operators that run on torch, without mere views
    # Defines ModelNew, fused and, where there are weights, bind. It calls product_1.matmul(a, b) or
    # product_1.layer(a, b, bias, *operands).
    code: str
    reference: str  # defines Model, get_init_inputs and get_inputs: the same on torch alone, at the tuned sizes
