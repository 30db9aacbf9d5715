"""Has Dynamo trace a call, and stops it before it compiles. Dynamo reads bytecode, so the function never runs."""

import collections
import contextlib
import linecache
import logging
import os
import random
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, convert_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.utils._pytree import tree_map

from gemmsmith.errors import InputError
from gemmsmith.fusing.attention import drop_only_in_training
from gemmsmith.fusing.examples import plain
from gemmsmith.fusing.nodes import name_of, written
from gemmsmith.fusing.watching import ADVICE, CALLER, Watcher, first_line
from gemmsmith.fusing.writing import constant

SETTINGS = {"specialize_int": True, "specialize_float": True, "automatic_dynamic_shapes": False, "disable": False}
SETTINGS |= {"suppress_errors": False, "rewrite_assert_with_torch_assert": False, "skip_nnmodule_hook_guards": False}
SETTINGS |= {"allow_rnn": True}


class Traced(Exception):
    """Ends Dynamo's work."""


class Capture(Watcher):
    """After `run` it has the graph, and Dynamo's guards with the globals that they name."""

    graph: fx.Graph
    guards: Sequence[Any] = ()
    scope: dict[str, Any]

    def run(self, call: str, values: dict[str, Any]) -> "Capture":
        """`call` is an expression in the names of `values`."""

        def finish(context: Any) -> None:
            self.finish(self.tx)
            raise Traced

        names = {"_start": torch.compiler.is_dynamo_compiling, "_comptime": comptime, "_finish": finish, "torch": torch}
        source = f"def caller({', '.join(values)}):\n assert _start()\n _result = {call}\n _comptime(_finish)"
        exec(compile(source, CALLER, "exec"), names)
        linecache.cache[CALLER] = (0, None, [], CALLER)  # some releases wrap a function that has no file in another
        with self.wrapped():
            try:
                torch.compile(names["caller"], backend="eager", fullgraph=True, dynamic=False)(*values.values())  # type: ignore[call-overload]
            except Exception as error:
                if not self.guards and not self.refusal:
                    self.refuse(reason_for(error))
        if self.refusal:
            raise InputError(self.refusal)
        return self

    @contextlib.contextmanager
    def wrapped(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(convert_frame.compile_lock)  # no other thread meets the wrappers
            for owner, name, wrapper in self.wrappers():
                stack.enter_context(mock.patch.object(owner, name, around(getattr(owner, name), wrapper)))
            stack.enter_context(mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"))
            stack.enter_context(mock.patch.object(logging.Logger, "handle"))
            stack.enter_context(plain_attention())
            stack.enter_context(config.patch(SETTINGS))
            stack.enter_context(torch.compiler.set_stance("default"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.with_grad))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.callback(random.setstate, random.getstate())
            yield

    def finish(self, tx: Any) -> None:
        """Copies Dynamo's graph. After a change in place, later calls read the node that made it."""
        copies: dict[fx.Node, Any] = {}

        def copied(x: Any) -> Any:
            x = self.devices[id(x)][1] if id(x) in self.devices else x.node if isinstance(x, fx.Proxy) else x
            return copies[x] if isinstance(x, fx.Node) else x

        self.graph, no_grad = fx.Graph(), False
        for old in tx.output.graph.nodes:
            if old.target is torch._C._set_grad_enabled:
                no_grad = not old.args[0]
                continue
            if name_of(old) == "log_api_usage_once":
                continue
            if old.target is torch.Size:
                copies[old] = tuple(map(copied, old.args[0]))
                continue
            if old.op == "get_attr":
                raise self.refuse(f"makes a layer or a constant that a saved source cannot. {ADVICE}")
            args, kwargs = fx.node.map_aggregate((old.args, old.kwargs), copied)
            node = self.graph.create_node(old.op, old.target, args, kwargs)
            source = old.meta["grapharg"].source.name if old.op == "placeholder" else old.meta.get("source")
            example = old.meta["val"] if "val" in old.meta else tree_map(plain, old.meta.get("example_value"))
            node.meta.update({key: old.meta[key] for key in ("written", "twin") if key in old.meta})
            node.meta.update(val=example, no_grad=no_grad, source=source)
            same = [x for x in written(node) if x.meta["fake"] is old.meta.get("example_value")]
            copies |= {key: node for key, x in copies.items() if x is same[0]} if same else {}
            copies[old] = node
            if "mode" in old.meta:
                drop_only_in_training(node, old.meta["mode"])
            node.meta["fake"] = old.meta.get("example_value")
        self.graph.output(fx.node.map_aggregate(self.returned(tx.symbolic_locals["_result"].realize()), copied))
        self.guards, self.scope = list(tx.output.guards), dict(tx.output.global_scope)

    def returned(self, x: Any) -> Any:
        kind = x.python_type()
        if x.is_tensor() or isinstance(x, SymNodeVariable):
            return x.as_proxy()
        if kind is dict:
            return {key.vt.as_python_constant(): self.returned(item.realize()) for key, item in x.items.items()}
        if kind in (list, tuple, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "__match_args__")):
            items = [self.returned(item.realize()) for item in x.unpack_var_sequence(self.tx)]
            if fields := getattr(kind, "__match_args__", None):
                return collections.namedtuple(kind.__name__, fields)(*items)
            return items if kind is list else tuple(items)
        with contextlib.suppress(InputError, NotImplementedError):
            constant(x.as_python_constant())
            return x.as_python_constant()
        raise self.refuse(f"returns a {kind.__name__}, which a saved source cannot build: return a tuple or a dict")


def plain_attention() -> Any:
    """torch's Transformer layers would ask much about their inputs, only to choose a faster way to the same result."""
    return mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False)


def around(original: Any, wrapper: Any) -> Any:
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def reason_for(error: Exception) -> str:
    if "ata-dependent" in (reason := first_line(error)) or "ata dependent" in reason:
        return f"chooses by a tensor's value or a random number, which a saved source cannot. {ADVICE}"
    if raised := re.search(r"raised exception (.*)", str(error)):
        return f"fails on its examples: {raised[1][:300]}"
    detail = re.search(r"Explanation: (.*?\.)(\s|$)", str(error))
    return f"cannot be traced by torch.compile: {detail[1][:300] if detail else reason.rstrip('.') + '.'} {ADVICE}"
