"""What follows the whole sum, inside the kernel."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Activation:
    function: str  # in torch.nn.functional
    cpp: str  # the same of a float x, with torch's behaviour at Inf and NaN
    options: dict[str, str] = field(default_factory=dict)  # the function's keywords


ACTIVATIONS = {
    "relu": Activation("relu", "x < 0.f ? 0.f : x"),
    "gelu": Activation("gelu", "0.5f * x * (1.f + erff(x * 0.70710678f))"),
    "gelu-tanh": Activation(
        "gelu", "0.5f * x * (1.f + tanhf(0.79788456f * fmaf(0.044715f * x * x, x, x)))", {"approximate": "tanh"}
    ),
    "silu": Activation("silu", "x / (1.f + expf(-x))"),
}


@dataclass(frozen=True)
class Epilogue:
    """activation(sum + bias). A call may leave either out. The empty epilogue is false."""

    bias: bool = False
    activation: str | None = None  # a key of ACTIVATIONS

    def __bool__(self) -> bool:
        return self.bias or self.activation is not None
