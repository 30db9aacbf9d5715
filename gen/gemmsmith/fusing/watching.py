"""Watches Dynamo at work, through wrappers around a few of its methods.

Dynamo would guard every size, stride and dtype of the inputs, but a saved source holds for all of them unless Python
asked. So tensors are traced at plain sizes, and the wrappers see the questions: a size becomes a symbol, and any other
answer a check in the graph. They also refuse what Dynamo would do outside its graph.
"""

import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Callable
from types import CodeType, MethodDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dynamo import side_effects, symbolic_convert, utils, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ConstantSource, DictGetItemSource, GlobalSource
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.misc import NullVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.nn import functional
from torch.utils._sympy.printers import PythonPrinter

from gemmsmith.errors import InputError
from gemmsmith.fusing.attention import ATTENTION
from gemmsmith.fusing.examples import example_of, opaque_twin
from gemmsmith.fusing.nodes import META, call_layer, name_of, require, store
from gemmsmith.fusing.skeleton import is_literal
from gemmsmith.fusing.writing import function_name

TORCH, CALLER = os.path.dirname(torch.__file__) + os.sep, "<gemmsmith>"  # noqa: PTH120
ATTRIBUTES = ("ndim", "dtype", "layout", "is_cuda", "is_sparse", "is_nested", "requires_grad", "grad_fn")
OF_GRADIENTS = {"grad_fn", "grad", "is_leaf", "register_hook", "retain_grad", "backward"}
SPELLED_OTHERWISE = ("sym_sqrt", "get_data_attr", "log_api_usage_once")
OF_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
LIBRARIES = ("<frozen", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
EFFECT = "changes a Python object, which a saved source would not: return the value, or copy_ it"
ADVICE = "Move that out of what is fused"


class Watcher:
    """Each wrapper takes the method that it wraps, and then that method's arguments."""

    def __init__(self, device: torch.device, with_grad: bool, symbolic: bool) -> None:
        self.device, self.with_grad, self.symbolic = device, with_grad, symbolic
        self.codes: set[CodeType] = set()  # all that was traced through
        self.inlined: list[str] = []  # Dynamo's names for the layers that were traced through
        self.asks_identity = self.asks_gradients = False
        self.refusal = ""
        self.tx: Any = None  # Dynamo's interpreter of the innermost frame
        self.sizes: dict[str, fx.Node] = {}  # by symbol
        self.devices: dict[int, tuple[torch.device, fx.Node]] = {}  # by id, the answers to x.device
        self.guards_seen = self.storing = 0
        self.mode = ""  # Dynamo's name for `training` of the MultiheadAttention that is being traced through

    def wrappers(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        return [
            (symbolic_convert.InstructionTranslatorBase, "step", self.step),
            (symbolic_convert.InliningInstructionTranslator, "get_globals_source_and_value", self.global_of),
            (utils, "run_node", self.run_node),
            (side_effects.SideEffects, "check_allowed_side_effect", self.side_effect),
            (VariableBuilder, "_wrap", self.wrap_value),
            (variables.UnspecializedNNModuleVariable, "call_function", self.call_module),
            (variables.TorchInGraphFunctionVariable, "call_function", self.call_torch),
            (variables.NumpyVariable, "call_function", self.call_numpy),
            (variables.AutogradFunctionVariable, "call_apply", self.call_apply),
            (TensorVariable, "call_method", self.call_method),
            (TensorVariable, "unpack_var_sequence", self.unpack),
            (TensorVariable, "method_attr_shape", lambda _, x, tx: x.call_method(tx, "size", [], {})),
            (TensorVariable, "method_attr_device", self.device_of),
            *((TensorVariable, f"method_attr_{name}", functools.partial(self.attribute, name)) for name in ATTRIBUTES),
        ]

    def where(self) -> str:
        """The innermost line of the user's own code, or else of a library other than torch."""
        frames, tx = list[tuple[str, int]](), self.tx
        while tx:
            frames, tx = [*frames, (tx.f_code.co_filename, tx.lineno)], tx.parent
        file, line = min(frames, key=lambda x: (x[0] == CALLER, x[0].startswith(TORCH), x[0].startswith(LIBRARIES)))
        text = linecache.getline(file, line).strip()[:120]
        return "" if file == CALLER else f"{file}, line {line}" + f", in `{text}`" * bool(text)

    def refuse(self, what: str) -> InputError:
        """It is kept, since Dynamo or the function may catch it."""
        self.refusal = self.refusal or what + f" ({self.where() if self.tx else ''})".removesuffix(" ()")
        return InputError(self.refusal)

    @property
    def in_torch(self) -> bool:
        return bool(self.tx.f_code.co_filename.startswith((TORCH, CALLER)))

    @property
    def in_functional(self) -> bool:
        return bool(self.tx.f_code.co_filename == functional.__file__)

    @property
    def in_attention(self) -> bool:
        return self.tx.f_code is torch.nn.MultiheadAttention.forward.__code__

    def proxy(self, node: fx.Node) -> Any:
        return fx.Proxy(node, self.tx.output.current_tracer)

    def node(self, kind: str, target: Any, *args: Any, example: Any = None, **kwargs: Any) -> fx.Node:
        args, kwargs = fx.map_arg((args, kwargs), self.proxy)
        node: fx.Node = self.tx.output.create_proxy(kind, target, args, kwargs).node
        node.meta["val"] = example
        return node

    def checked(self, answer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        """If Dynamo has answered a question with a constant, the graph asks it again."""
        if answer is not None and not answer.is_tensor() and answer.is_python_constant():
            value = answer.as_python_constant()
            question = self.node(kind, target, *args, example=value, **kwargs)
            self.asks_gradients |= name_of(question) in ("requires_grad", "is_grad_enabled")
            if name_of(question) == "requires_grad" and value != torch.is_grad_enabled():
                raise self.refuse(f"uses requires_grad, which may be another in each call. {ADVICE}")
            if value is not None:
                self.node("call_function", require, "{0} == {1}", question, value)
        return answer

    def step(self, original: Any, tx: Any) -> Any:
        """One instruction."""
        self.tx, nodes = tx, len(tx.output.graph.nodes)
        self.codes.add(tx.f_code)
        instruction = tx.instructions[tx.instruction_pointer or 0]
        name = instruction.opname
        top = [x for x in tx.stack[-3:] if type(x) is not NullVariable][-2:]  # Pythons differ in where a call has it
        if what := unguarded(instruction, top, tx.f_code):
            raise self.refuse(what)
        if name == "IS_OP":
            self.check_identity(*(x.realize() for x in top))
        if name == "LOAD_ATTR" and instruction.argval == "training" and self.defers_mode(top[-1]):
            return True
        if name == "LOAD_ATTR":
            self.check_attribute(top[-1], instruction.argval)
        spelled = name == "CALL" and len(top) == 2 and peek(top[0]) is str
        if spelled or name.startswith(("LOAD_ATTR", "COMPARE_OP", "FORMAT_", "CONTAINS_OP")):
            known = [x[1] for y in top[-1 if name == "LOAD_ATTR" else 0 :] if (x := self.devices.get(id(peek(y))))]
            if known:
                condition = "{0} == {1}" if len(known) > 1 else f"{{0}}.type == {self.device.type!r}"
                self.node("call_function", require, condition, *known)
        stores = name == "STORE_ATTR" and self.store(top[1].realize(), instruction.argval, top[0].realize())
        self.storing += stores
        going_on = original(tx)
        self.tx, self.storing = tx, self.storing - stores
        if tx.output.random_calls:
            raise self.refuse("draws Python's random numbers, which a saved source would not: draw them with torch")
        guards = tx.output.shape_env.guards
        for guard in guards[self.guards_seen :]:
            text = re.sub(r"(\d\.\d+?)0+\b", r"\1", PythonPrinter().doprint(guard.expr))
            symbols = list(dict.fromkeys(re.findall(r"\bs\d+\b", text)))
            text = re.sub(r"\bs\d+\b", lambda x: f"{{{symbols.index(x[0])}}}", text)  # noqa: B023
            if text != "torch.sym_float({0}) >= 0.0":  # what a root asks of a size
                self.node("call_function", require, text, *map(self.sizes.get, symbols))
        self.guards_seen = len(guards)
        for node, _ in zip(reversed(tx.output.graph.nodes), range(len(tx.output.graph.nodes) - nodes), strict=False):
            self.check_spelling(node)
        return going_on

    def defers_mode(self, layer: Any) -> bool:
        """A MultiheadAttention is traced as if it trained. Its mode only switches its dropout, so a call reads it."""
        tx = self.tx
        if not (self.in_attention and layer.source) or peek(tx.symbolic_locals["need_weights"]) is not False:
            return False
        self.mode, tx.stack[-1] = f"{layer.realize().source.name}.training", variables.ConstantVariable.create(True)
        tx.instruction_pointer += 1
        return True

    def check_identity(self, one: Any, other: Any) -> None:
        """Dynamo guards that two layers are one, but not that they are two."""
        if one.is_tensor() and other.is_tensor():
            same = one.as_proxy().node.meta["example_value"] is other.as_proxy().node.meta["example_value"]
            if (self.in_functional or self.in_attention) and (not same or one.as_proxy().node is other.as_proxy().node):
                return  # it asks only to project several at once
            self.asks_identity = True
            condition = "{0} is {1}" if same else "{0} is not {1}"
            self.node("call_function", require, condition, one.as_proxy(), other.as_proxy())
        elif all(x.source and isinstance(peek(x), torch.nn.Module) for x in (one, other)) and not self.in_torch:
            install_guard(one.source.make_guard(functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=other.source)))

    def check_attribute(self, x: Any, name: str) -> None:
        """A flag of torch.backends, or a class's attribute, which some releases do not guard."""
        owner = peek(x)
        path = owner.__name__ if isinstance(owner, ModuleType) else ""
        path = "torch.backends.cuda.matmul" if owner is torch.backends.cuda.matmul else path
        if path.startswith("torch.backends") and not self.in_torch and is_literal(flag := getattr(owner, name, ...)):
            self.node("call_function", require, f"{path}.{name} == {{0}}", flag)
        elif isinstance(owner, type) and (source := x.realize().source) and is_literal(getattr(owner, name, ...)):
            install_guard(AttrSource(source, name).make_guard(GuardBuilder.EQUALS_MATCH))

    def store(self, owner: Any, name: str, x: Any) -> bool:
        """The one effect that is kept: a module's tensor is replaced by another, as a recurrent state is."""
        if owner.is_tensor():
            raise self.refuse(EFFECT)
        if not (x.is_tensor() and isinstance(owner, variables.UnspecializedNNModuleVariable) and owner.source):
            return False
        if kept := name.isidentifier() and torch.is_tensor(getattr(owner.value, name, None)):
            self.node("call_function", store, x.as_proxy()).meta["source"] = f"{owner.source.name}.{name}"
        return kept

    def check_spelling(self, node: fx.Node) -> None:
        """Now, while the user's line is known."""
        name = name_of(node)
        if "autocast" in name and name.startswith(("enter", "exit")):
            raise self.refuse("uses autocast: give it tensors of the dtype to compute in")
        if name in OF_GRADIENTS and not self.in_torch:
            raise self.refuse(f"uses {name}, and a saved source cannot depend on autograd's graph. {ADVICE}")
        if re.search("functorch|higher_order", str(getattr(node.target, "__module__", ""))):
            raise self.refuse(f"uses checkpointing, torch.func or torch.cond, which have graphs of their own. {ADVICE}")
        ours = node.target in (require, store, call_layer, torch._C._set_grad_enabled)
        try:
            if node.op == "call_function" and not ours and name not in SPELLED_OTHERWISE:
                function_name(node.target)
        except InputError as error:
            raise self.refuse(str(error)) from None

    def run_node(self, original: Any, tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        if node.op not in ("call_function", "call_method"):
            return original(tracer, node, args, kwargs, module)
        self.check_spelling(node)
        if self.mode and name_of(node) == ATTENTION:
            node.meta["mode"], self.mode = self.mode, ""
        try:
            result = example_of(node, args, kwargs, self.device)
        except OF_DATA:
            raise self.refuse(f"uses {name_of(node)}, whose result cannot be told without its data. {ADVICE}") from None
        except Exception as error:
            raise self.refuse(f"fails on its examples: {type(error).__name__}: {first_line(error)}") from None
        # Such as x.is_cpu, or a size that is rounded. Only arithmetic that saw the symbols has no "val".
        if type(result) in (bool, int, float, torch.Size) and "val" in node.meta and node.all_input_nodes:
            answer = tuple(result) if isinstance(result, torch.Size) else result
            self.node("call_function", require, "{0} == {1}", node, answer)
        return result

    def global_of(self, original: Any, tx: Any, name: str) -> Any:
        """Dynamo would import the function's module by its name, which may give another module or none."""
        if self.in_torch:
            return original(tx, name)
        source = GlobalSource(tx.output.install_global_by_id("___globals", tx.f_globals))
        return tx.f_globals, VariableBuilder(tx, source)(tx.f_globals), DictGetItemSource(source, name)

    def side_effect(self, original: Any, effects: Any, item: Any) -> Any:
        cached = self.tx.f_globals.get("__package__") == "einops"  # it notes its backends
        if "Existing" in type(item.mutation_type).__name__ and not (self.storing or cached):
            raise self.refuse(EFFECT)
        return original(effects, item)

    def wrap_value(self, original: Any, builder: Any, value: Any) -> Any:
        if isinstance(value, MethodDescriptorType) and value.__objclass__ is torch._C.TensorBase:  # act = Tensor.relu
            install_guard(builder.source.make_guard(GuardBuilder.ID_MATCH))
        if not isinstance(value, np.number | np.bool_):
            return original(builder, value)
        install_guard(builder.source.make_guard(GuardBuilder.EQUALS_MATCH))
        return variables.ConstantVariable.create(value.item())

    def call_numpy(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Of numbers alone, such as np.sqrt(width)."""
        if not isinstance(function.value, np.ufunc) or kwargs or any(x.is_tensor() for x in args):
            raise self.refuse("uses NumPy on more than numbers: use torch")
        numbers = (x.evaluate_expr() if isinstance(x, SymNodeVariable) else x.as_python_constant() for x in args)
        return variables.ConstantVariable.create(function.value(*numbers).item())

    def call_apply(self, *arguments: Any) -> Any:
        raise self.refuse(f"uses an autograd.Function, whose backward a saved source would lack. {ADVICE}")

    def call_module(self, original: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        layer = module.value
        if any(map(torch.nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise self.refuse("has a lazy layer, whose sizes are unknown until it runs: give them, or call it once")
        if not module.source:
            return original(module, tx, args, kwargs)
        asked = [*args[4:5], *(x for name, x in kwargs.items() if name == "need_weights")]  # of a MultiheadAttention
        if args and (twin := opaque_twin(layer, all(peek(x) is not False for x in asked))) is not None:
            proxy = tx.output.create_proxy("call_function", call_layer, *utils.proxy_args_kwargs(args, kwargs))
            proxy.node.meta.update(twin=twin, source=module.source.name)
            return wrap_fx_proxy(tx, proxy)
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise self.refuse(f"calls a {type(layer).__name__} with a backward hook, which would not run: remove it")
        self.inlined.append(module.source.name)
        return original(module, tx, args, kwargs)

    def call_torch(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function.value, "__name__", "")
        if name in ("is_compiling", "is_dynamo_compiling") and not self.in_torch:
            return variables.ConstantVariable.create(False)  # the original is the function as it runs eagerly
        if name == "_check_with" and self.in_functional:  # Dynamo refuses a message that holds sizes
            if not utils.guard_if_dyn(args[1]):
                raise self.refuse("fails on its examples: a mask has the wrong shape")
            return variables.ConstantVariable.create(None)
        if self.looks_inside(str(getattr(function.value, "__module__", "")), name, kwargs):
            return variables.UserFunctionVariable(function.value, source=function.source).call_function(
                tx, args, kwargs
            )
        answer = original(function, tx, args, kwargs)
        of_tensors = any(x.is_tensor() for x in args) and not name.lstrip("_").startswith(("has_torch", "is_tensor"))
        of_settings = not self.in_torch and re.match("(is|get|are)_(?!scripting|tracing|exporting|tensor)", name)
        if not (of_tensors or of_settings) or not answer.is_python_constant():
            return answer
        args, kwargs = utils.proxy_args_kwargs(args, kwargs)
        return self.checked(answer, "call_function", function.value, *args, **kwargs)

    def looks_inside(self, module: str, name: str, kwargs: Any) -> bool:
        """Where Dynamo may not: einops, and MultiheadAttention's work without weights with all that it calls."""
        if module != functional.__name__:
            return module.startswith("einops")
        if name == "multi_head_attention_forward":
            return "need_weights" in kwargs and peek(kwargs["need_weights"]) is False
        return name.startswith("_") and self.in_functional

    def call_method(self, original: Any, x: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        x.device = self.device
        if name in OF_GRADIENTS or name in ("item", "tolist", "numpy", "data_ptr"):
            what = "hooks or gradients" if name in OF_GRADIENTS else "a tensor's values or address"
            raise self.refuse(f"uses {name}, and a saved source cannot depend on {what}. {ADVICE}")
        if name in ("size", "numel", "nelement") and self.symbolic:
            dims = [utils.guard_if_dyn(dim) for dim in (*args, *kwargs.values())]
            if dims and dims[0] is not None:
                return self.size(x, dims[0])
            self.checked(variables.ConstantVariable.create(x.ndim), "call_function", getattr, x.as_proxy(), "ndim")
            shape = SizeVariable([self.size(x, dim) for dim in range(x.ndim)])
            return shape if name == "size" else shape.numel(tx)
        answer = original(x, tx, name, args, kwargs)
        if answer.is_tensor() or not answer.is_python_constant() or answer.as_python_constant() is None:
            return answer
        args, kwargs = utils.proxy_args_kwargs(args, kwargs)
        return self.checked(answer, "call_method", name, x.as_proxy(), *args, **kwargs)

    def size(self, x: Any, dim: int) -> Any:
        """A symbol of its own, so a size of 1, or one that happens to equal another, is as free as any."""
        size, environment = x.as_proxy().node.meta["example_value"].size(dim), self.tx.output.shape_env
        source = ConstantSource(f"size_{len(self.sizes)}")
        symbol = environment.create_unspecified_symint_and_symbol(size, source, DimDynamic.DYNAMIC)
        environment.constrain_symbol_range(symbol.node.expr, 0, 2**62)
        self.sizes[str(symbol)] = node = self.node("call_method", "size", x.as_proxy(), dim, example=size)
        return SymNodeVariable.create(self.tx, self.proxy(node), symbol)

    def unpack(self, original: Any, x: Any, tx: Any, *others: Any, **named: Any) -> Any:
        self.checked(variables.ConstantVariable.create(x.size[0]), "call_method", "size", x.as_proxy(), 0)
        return original(x, tx, *others, **named)

    def attribute(self, name: str, original: Any, x: Any, tx: Any) -> Any:
        answer = variables.ConstantVariable.create(self.device.type == "cuda") if name == "is_cuda" else original(x, tx)
        unasked = "grad" in name and self.in_torch
        return answer if unasked else self.checked(answer, "call_function", getattr, x.as_proxy(), name)

    def device_of(self, original: Any, x: Any, tx: Any) -> Any:
        """An object of its own, to be known again among the arguments of a call."""
        device = torch.device(str(self.device))
        self.devices[id(device)] = device, self.node("call_function", getattr, x.as_proxy(), "device", example=META)
        return variables.ConstantVariable.create(device)


def peek(x: Any) -> Any:
    """The Python object behind one of Dynamo's variables, if it has one. Asking adds no guard."""
    if not x.is_realized():
        return x.peek_value()
    return vars(x.realize()).get("fn" if isinstance(x.realize(), variables.BuiltinVariable) else "value")


def unguarded(instruction: Any, top: list[Any], code: CodeType) -> str | None:
    """The few choices that Dynamo makes once, with no guard. `top` is the top of its stack."""
    if code is type(os.environ).__getitem__.__code__:
        return "reads the environment, which a saved source cannot check: read it once, outside"
    if code.co_filename.startswith((TORCH, *LIBRARIES)):
        return None
    name = instruction.opname
    if name == "PUSH_EXC_INFO" and issubclass(getattr(top[-1], "exc_type", object), LookupError):
        return "catches the error of a missing item, which a saved source cannot check: ask with `in`"
    kind: Any = peek(top[1]) if len(top) == 2 and name in ("CALL", "IS_OP", "COMPARE_OP") else None
    exact = kind is torch.Tensor and name != "CALL"
    if exact or kind is torch.nn.Parameter or type(kind) is type(torch.FloatTensor):
        return f"asks whether a tensor is a {kind.__name__}, which a saved source does not check. {ADVICE}"
    if name == "CALL" and len(top) == 2 and peek(top[0]) is id:
        return "uses id, which a saved source cannot check: ask with `is`"
    return EFFECT if name == "STORE_GLOBAL" else None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
