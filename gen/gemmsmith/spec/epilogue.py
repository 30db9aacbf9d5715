"""What follows the whole sum, inside the kernel."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Activation:
    function: str  # in torch.nn.functional
    cpp: str  # the same of a float x, with torch's behaviour at Inf and NaN
    options: dict[str, str | float] = field(default_factory=dict)  # the function's keywords
    backward: str = ""  # a call in torch.ops.aten, of grad and x. Without one, autograd runs the function again
    from_result: bool = False  # its slope is the same at its result as at x, so the kernel need not write x too

    @property
    def python(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"torch.nn.functional.{self.function}(x{keywords})"


ACTIVATIONS = {
    "relu": Activation("relu", "x < 0.f ? 0.f : x", backward="threshold_backward(grad, x, 0)", from_result=True),
    "gelu": Activation("gelu", "0.5f * x * (1.f + erff(x * 0.70710678f))", backward="gelu_backward(grad, x)"),
    "gelu-tanh": Activation(
        "gelu",
        "0.5f * x * (1.f + tanhf(0.79788456f * fmaf(0.044715f * x * x, x, x)))",
        {"approximate": "tanh"},
        "gelu_backward(grad, x, approximate='tanh')",
    ),
    "silu": Activation("silu", "x / (1.f + expf(-x))", backward="silu_backward(grad, x)"),
}


@dataclass(frozen=True)
class Epilogue:
    """activation(sum + bias). A call may leave either out. The empty epilogue is false."""

    bias: bool = False
    activation: str | None = None  # a key of ACTIVATIONS

    def __bool__(self) -> bool:
        return self.bias or self.activation is not None


def activated(activation: str | None, x: "Tensor") -> "Tensor":
    """By torch."""
    from torch.nn import functional  # here, since the command line reads the table and does not need torch

    if activation is None:
        return x
    result: Tensor = getattr(functional, ACTIVATIONS[activation].function)(x, **ACTIVATIONS[activation].options)
    return result
