"""What a function did, as a list of its calls to torch, in its own spelling."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gemmsmith.tracing.meta import META, storage_of

# Calls that are not torch's
PRODUCT = "product"  # a @ b, for a kernel to compute
LAYER = "layer"  # of one of torch.nn's layers, which is its first argument
SIZE = "size"  # a tensor and a dimension
RANK = "rank"  # checks that a tensor has as many dimensions as it had
CHECK = "check"  # that a Formula is true
RETURN = "return"


@dataclass(eq=False)
class Value:
    """A tensor or a size. A change in place gives a new Value of the same memory."""

    example: Any  # a meta tensor, or an int
    text: str = ""  # of an input or a weight, such as "self.fc.bias"
    call: "Call | None" = None  # that made any other
    follows_inputs: bool = False


@dataclass(frozen=True)
class Formula:
    """An argument that only a run can tell, such as "{0} // 2" of a size."""

    template: str
    values: tuple[Value, ...] = ()
    example: Any = None


DEVICE = Formula("device", example=META)  # of the inputs


@dataclass(eq=False)
class Call:
    name: str  # such as "torch.softmax", "torch.Tensor.view" or "torch.Tensor.mT.__get__"
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None  # a Value, or several in a tuple
    function: Any = None
    with_grad: bool = True
    written: tuple[Value, ...] = ()  # the arguments that it changes in place

    def __post_init__(self) -> None:
        for value in values_in(self.result):
            value.call = self
            value.follows_inputs = any(read.follows_inputs for read in self.reads)

    @property
    def operator(self) -> str:
        """Such as "softmax", "mT" or "rsub"."""
        words = self.name.removesuffix(".__get__").split(".")
        return words[3] if self.name.startswith("torch.ops.") else words[-1].strip("_")

    @functools.cached_property
    def reads(self) -> list[Value]:
        return values_in((self.args, self.kwargs))


def escaped(text: str) -> str:
    """As a Formula's template."""
    return text.replace("{", "{{").replace("}", "}}")


def mapped(visit: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with each leaf replaced. Unlike torch's pytrees, it looks into slices."""
    if isinstance(tree, tuple):
        return tuple(mapped(visit, item) for item in tree)
    if isinstance(tree, list):
        return [mapped(visit, item) for item in tree]
    if isinstance(tree, dict):
        return {key: mapped(visit, item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(visit, (tree.start, tree.stop, tree.step)))
    return visit(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def values_in(tree: Any) -> list[Value]:
    found = (leaf.values if isinstance(leaf, Formula) else [leaf] for leaf in leaves(tree))
    return list(dict.fromkeys(value for some in found for value in some if isinstance(value, Value)))


def is_transpose(call: Call) -> bool:
    return call.operator in ("T", "mT", "t") and call.name.startswith("torch.Tensor.") and not call.written


def users(calls: Iterable[Call], value: Value) -> list[Call]:
    return [call for call in calls if value in call.reads]


def may_overlap(one: Value, other: Value) -> bool:
    """Whether two tensors may share memory. Any two that the caller gave may."""
    if not (isinstance(one.example, Tensor) and isinstance(other.example, Tensor)):
        return False
    return storage_of(one.example) is storage_of(other.example) or (is_given(one) and is_given(other))


def is_given(value: Value) -> bool:
    """Whether it is an input or a weight, or a view of one."""
    return any(alias.call is None for alias in aliases(value))


def aliases(value: Value) -> Iterator[Value]:
    """Itself, and the earlier values whose memory it has."""
    yield value
    for read in value.call.reads if value.call else ():
        if isinstance(read.example, Tensor) and storage_of(read.example) is storage_of(value.example):
            yield from aliases(read)
