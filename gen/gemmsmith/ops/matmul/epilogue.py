"""What follows the whole sum, inside the kernel."""

from dataclasses import dataclass, field

from gemmsmith.ops.matmul.graph import Chain, EpilogueInput, Graph, Step
from gemmsmith.ops.matmul.pointwise import OPERATORS


@dataclass(frozen=True)
class ActivationSource:
    """A graph of one step, which the command line can name."""

    function: str  # in torch.nn.functional
    cpp: str  # as in OPERATORS
    options: dict[str, str | float] = field(default_factory=dict)  # the function's keywords
    backward: str = ""  # a call in torch.ops.aten, of grad and x. Without one, autograd runs the function again
    from_result: bool = False  # its slope is the same at its result as at x, so the kernel need not write x too

    @property
    def python(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"torch.nn.functional.{self.function}(x{keywords})"


ACTIVATIONS = {
    "relu": ActivationSource("relu", OPERATORS["relu"], backward="threshold_backward(grad, x, 0)", from_result=True),
    "gelu": ActivationSource("gelu", OPERATORS["gelu"], backward="gelu_backward(grad, x)"),
    "gelu-tanh": ActivationSource(
        "gelu",
        "0.5f * {0} * (1.f + tanhf(0.79788456f * fmaf(0.044715f * {0} * {0}, {0}, {0})))",
        {"approximate": "tanh"},
        "gelu_backward(grad, x, approximate='tanh')",
    ),
    "silu": ActivationSource("silu", OPERATORS["silu"], backward="silu_backward(grad, x)"),
}


@dataclass(frozen=True)
class Epilogue:
    """graph(sum + bias). A call may leave either out. The empty epilogue is false."""

    bias: bool = False
    activation: str | None = None  # a key of ACTIVATIONS
    chain: Chain | None = None  # in its place

    def __bool__(self) -> bool:
        return self.bias or self.graph is not None

    @property
    def graph(self) -> Graph | None:
        if self.activation:
            return Graph((Step("y", self.activation.replace("-", "_"), ("x",)),), ("y",))
        return self.chain.forward if self.chain else None

    @property
    def operands(self) -> tuple[EpilogueInput, ...]:
        return self.chain.operands if self.chain else ()

    @property
    def paired(self) -> bool:
        return self.chain is not None and self.chain.paired
