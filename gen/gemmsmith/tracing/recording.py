"""Records the calls that a function makes to torch, while they run on meta tensors."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import REAL_FORMATS
from gemmsmith.tracing import products
from gemmsmith.tracing.calls import (
    CHECK,
    DEVICE,
    LAYER,
    PRODUCT,
    RANK,
    SIZE,
    Call,
    Formula,
    Value,
    escaped,
    leaves,
    mapped,
)
from gemmsmith.tracing.meta import META, dtype_name, stand_in
from gemmsmith.tracing.sizes import SYMBOLIC, Sizes

RANKS = {"dim", "ndim", "ndimension"}
SIZES = {"shape", "size", "numel", "nelement", "len"}
PLACES = {"device", "is_cuda", "is_cpu"}
VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
VALUES |= {"__array__", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
# Questions that have one answer in every call, or that only choose between two ways to the same result
HARMLESS = {
    "dtype",
    "layout",
    "requires_grad",
    "grad_fn",
    "element_size",
    "itemsize",
    "result_type",
    "type",
    "repr",
    "format",
}
GRADIENTS = {"backward", "grad", "register_hook", "retain_grad"}


def name_of(function: Any) -> str | None:
    bare = getattr(function, "__name__", "")
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    if getattr(torch, bare, None) is function:
        return f"torch.{bare}"
    name: str | None = resolve_name(function)
    if getattr(Tensor, bare, None) is function:
        return f"torch.Tensor.{bare}"
    if not name and getattr(nn.functional, bare, None) is function:
        return f"torch.nn.functional.{bare}"
    return name


def plainly(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults that torch's Python functions fill in."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return kwargs
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    plain = {name for name, x in kwargs.items() if x is defaults.get(name, ...) and name != "training"}
    return {name: x for name, x in kwargs.items() if name not in plain and name != "_stacklevel"}


class Recorder(TorchFunctionMode):
    """`text_of` names a tensor that no call made. With `restate`, products are recorded as PRODUCT.

    The function gets the sizes of the `fixed` dimensions as true ints, and all others as symbols.
    """

    def __init__(
        self, subject: str, text_of: Callable[[Tensor], str], device: str, *, restate: bool, fixed: slice
    ) -> None:
        super().__init__()
        self.subject, self.text_of, self.restate, self.fixed = subject, text_of, restate, fixed
        self.device = device
        self.calls: list[Call] = []
        self.known: dict[int, tuple[Any, Any]] = {}  # by id: a tensor and its Value, or a device and its Formula
        self.metas: dict[int, Tensor] = {}  # by id, the stand-ins of inputs and weights
        self.sizes = Sizes()
        self.symbols: dict[tuple[Value, int], Any] = {}
        self.in_layer = False
        self.refusal: InputError | None = None  # kept, in case the function catches it
        self.odd_dtypes: list[str] = []

    def refuse(self, what: str) -> InputError:
        self.refusal = self.refusal or InputError(f"{self.subject} {what}")
        return self.refusal

    def admit(self, x: Tensor, text: str, is_input: bool = False) -> None:
        with torch._C.DisableTorchFunction():
            self.metas[id(x)] = stand_in(text, x)
            self.known[id(x)] = x, Value(self.metas[id(x)].detach(), text, follows_inputs=is_input)

    def traced(self, leaf: Any) -> Any:
        """An argument as a Call holds it."""
        if isinstance(leaf, Tensor) and id(leaf) not in self.known:
            self.admit(leaf, self.text_of(leaf))
        if isinstance(leaf, SYMBOLIC):
            return self.sizes.formula(leaf)
        return self.known[id(leaf)][1] if id(leaf) in self.known else leaf

    def meta(self, leaf: Any) -> Any:
        """An argument as torch gets it."""
        if isinstance(leaf, Tensor):
            if not self.in_layer:
                self.traced(leaf)
            return self.metas.get(id(leaf), stand_in("", leaf) if leaf.device != META else leaf)
        return leaf.node.hint if isinstance(leaf, SYMBOLIC) else leaf

    def example(self, x: Tensor) -> Tensor:
        """For our own questions, which are not recorded."""
        with torch._C.DisableTorchFunction():
            example: Tensor = self.meta(x)
            return example

    def add(self, call: Call) -> None:
        self.calls += [Call(CHECK, (guard,)) for guard in self.sizes.new_guards()]
        self.calls.append(call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.in_layer:
            return func(*mapped(self.meta, args), **mapped(self.meta, kwargs))
        if func is torch._C._set_grad_enabled:
            return func(*args)
        name = name_of(func)
        if name is None:
            raise self.refuse(f"calls {getattr(func, '__name__', 'a function')}, which has no spelling")
        if not torch._C._is_fwd_grad_enabled():
            raise self.refuse("uses an autograd.Function or inference_mode, which cannot be restated")
        if torch._C._are_functorch_transforms_active():
            raise self.refuse("uses vmap or another of torch.func's transforms")
        operator = Call(name, ()).operator
        if operator in GRADIENTS or name.endswith(".__set__"):
            raise self.refuse(f"uses {name.removesuffix('.__get__').removesuffix('.__set__')}, which has no spelling")
        if operator in RANKS | SIZES | PLACES and args and isinstance(args[0], Tensor):
            return self.answer(operator, *args, **kwargs)
        if name.rpartition(".")[2] in VALUES:
            raise self.refuse(f"reads a tensor's value ({operator}): control flow may not depend on data")
        in_place = name.endswith("_") and not name.endswith("__")
        restated = self.restate and operator in products.NAMES and not in_place
        if restated and (result := self.restated(operator, func, args, kwargs)) is not None:
            return result
        return self.record(name, func, args, plainly(func, kwargs))

    def restated(self, operator: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [self.meta(x) for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        function(*mapped(self.meta, args), **mapped(self.meta, kwargs))  # torch's own errors
        if odd := [dtype_name(x.dtype) for x in tensors if dtype_name(x.dtype) not in REAL_FORMATS]:
            self.odd_dtypes += odd
            return None
        if len({x.dtype for x in tensors}) > 1:
            raise self.refuse(f"uses {operator} on {' and '.join(dict.fromkeys(dtype_name(x.dtype) for x in tensors))}")
        spellings = products.Spellings(self.product, self.example)
        method = getattr(spellings, products.SYNONYMS.get(operator, operator))
        kwargs = {name: x for name, x in kwargs.items() if x is not None}
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError:  # such as out=
            return None
        if "out" in kwargs or "out_dtype" in kwargs or not all(x.numel() for x in tensors):
            return None
        with self:
            return method(*args, **kwargs)

    def product(self, a: Tensor, b: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return self.record(PRODUCT, torch.matmul, (a, b), {})

    def record(self, name: str, function: Any, args: Any, kwargs: dict[str, Any], changes_input: bool = False) -> Any:
        given = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        held_args, held_kwargs = mapped(self.traced, (args, kwargs))
        versions = [self.meta(x)._version for x in given]
        operator = Call(name, ()).operator
        try:
            result = function(*mapped(self.meta, args), **mapped(self.meta, kwargs))
        except (NotImplementedError, RuntimeError) as error:
            if isinstance(error, NotImplementedError) or "meta tensor" in str(error).lower():
                raise self.refuse(f"uses {operator}, whose result cannot be told without its data") from None
            raise
        written = [x for x, version in zip(given, versions, strict=True) if self.meta(x)._version != version]
        written = written or given[: changes_input or kwargs.get("inplace") is True]
        if not written and not any(isinstance(x, Tensor) for x in leaves(result)):
            if not given:  # such as torch.sym_float, which must get the symbols
                return function(*args, **kwargs)
            if operator in HARMLESS or operator.startswith("is_"):
                return result
            raise self.refuse(f"reads {operator}, which may be another in each call")

        def kept(x: Any) -> Any:
            """The tensor that the function gets. It is one that it knows only if that was changed in place."""
            if not isinstance(x, Tensor):
                return x
            same = [ours for ours in given if self.meta(ours) is x]
            if same and any(same[0] is ours for ours in written):
                return same[0]
            return x.detach() if same else x if x.device == META else stand_in("", x)

        def made(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            self.known[id(x)] = x, Value(self.metas.get(id(x), x).detach())
            return self.known[id(x)][1]

        changed = tuple(self.traced(x) for x in written)
        result = like(result, mapped(kept, result))
        self.add(Call(name, held_args, held_kwargs, mapped(made, result), function, torch.is_grad_enabled(), changed))
        return result

    def call_layer(self, layer: nn.Module, text: str, /, *args: Any, **kwargs: Any) -> Any:
        """As one call, so that the layer itself sees to its mode and its statistics."""

        def run(_: Any, *args: Any, **kwargs: Any) -> Any:
            training, layer.training, self.in_layer = layer.training, False, True
            try:
                with self:
                    return type(layer).forward(layer, *args, **kwargs)
            finally:
                layer.training, self.in_layer = training, False

        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            named = Formula(escaped(text), example=type(layer).__name__)
            return self.record(LAYER, run, (named, *args), kwargs, vars(layer).get("inplace", False))
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def answer(self, question: str, x: Tensor, dim: int | None = None) -> Any:
        value = self.traced(x)
        if question in PLACES:
            device = torch.device(self.device)  # an object of its own, to be known again among arguments
            self.known[id(device)] = device, DEVICE
            return device if question == "device" else question == f"is_{device.type}"
        dim = 0 if question == "len" else dim
        if dim is not None:
            size = self.size(value, int(dim))
            return int(size) if question == "len" else size
        if not any(call.name == RANK and call.args == (value,) for call in self.calls):
            self.add(Call(RANK, (value,)))
        if question in RANKS:
            return value.example.ndim
        shape = torch.Size([self.size(value, index) for index in range(value.example.ndim)])
        return shape if question in ("shape", "size") else math.prod(shape)

    def size(self, value: Value, dim: int) -> Any:
        if (value, dim) not in self.symbols:
            size = Value(value.example.size(dim))
            self.add(Call(SIZE, (value, dim), result=size))
            symbol = self.sizes.symbol(size)
            dims = range(value.example.ndim)
            self.symbols[value, dim] = int(symbol) if dims[dim] in dims[self.fixed] else symbol
        return self.symbols[value, dim]


def like(original: Any, plain: Any) -> Any:
    """`plain` in the kind of named tuple that torch returned."""
    if not isinstance(original, tuple) or type(original) is tuple:
        return plain
    return type(original)(*plain) if hasattr(original, "_fields") else type(original)(plain)
