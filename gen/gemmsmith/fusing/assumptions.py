"""Dynamo's guards as Python that needs no Dynamo: what the function read, where to read it again, and what it was."""

import ast
import inspect
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.errors import InputError
from gemmsmith.fusing.capture import Capture
from gemmsmith.fusing.skeleton import is_literal, member
from gemmsmith.fusing.watching import CALLER, TORCH
from gemmsmith.runtime.guards import Guards

LIBRARIES = ("torch", "numpy", "einops")  # whose globals say nothing about a user's function
TABLES = ("_modules", "_parameters", "_buffers")
# By kind of guard, what is compared. Of any other kind, the value itself.
FORMS = dict.fromkeys(("TYPE_MATCH", "TENSOR_MATCH", "NOT_NONE_MATCH", "NN_MODULE"), "type({0})")
FORMS |= dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), "tuple({0})")
FORMS |= {f"{kind}_{word}CONTAINS": "{key!r} in {0}" for kind in ("DICT", "SET") for word in ("", "NOT_")}
FORMS |= {"SEQUENCE_LENGTH": "len({0})", "HASATTR": "hasattr({0}, {attr!r})", "DUPLICATE_INPUT": "{0} is {other}"}
FORMS |= {"NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in vars({0})"}
VALUE_FORMS: dict[type, str] = {list: "tuple({0})", dict: "tuple({0}.items())", set: "frozenset({0})"}


class Unwatched(Exception):
    """It belongs to torch or to Python."""


@dataclass(frozen=True)
class Place:
    text: str  # an expression of `self`, the original, or of an argument
    label: str  # the same for a reader. Of a weight or a layer it is Python too, given the aliases
    value: Any
    own: str | None = None  # where ModelNew has it, if only modules lead there
    of_argument: bool = False
    base: Any = None  # the Place that it is read from


def is_library(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    standard = name.partition(".")[0] in sys.stdlib_module_names and name in sys.modules and name != "__main__"
    return name.partition(".")[0] in LIBRARIES or (standard and (not file or file.startswith(sys.base_prefix)))


class Assumptions:
    """With `aliased`, a tensor or module that the original does not own gets a name, and a place in ModelNew."""

    def __init__(self, values: dict[str, Any], aliased: bool) -> None:
        self.values, self.aliased = values, aliased
        self.aliases: dict[str, Place] = {}
        self.entries: dict[str, Place] = {}  # by expression. Here `value` is what that gave
        self.functions: dict[int, str] = {}  # by the id of some globals, a function that has them
        self.scope: dict[str, Any] = {}

    def place(self, source: str) -> Place:
        return self.resolve(ast.parse(source, mode="eval").body)

    def resolve(self, node: ast.expr) -> Place:
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                held = name == "self" and isinstance(self.values[name], nn.Module)
                return Place(name, name, self.values[name], name if held else None, name != "self")
            case ast.Subscript(ast.Subscript(ast.Name("G"), ast.Constant(str(key))), ast.Constant(str(name))):
                return self.variable(self.scope[key], name)
            case ast.Subscript(ast.Name("G"), ast.Constant(str(key))) if inspect.ismodule(module := self.scope[key]):
                return self.derived(
                    Place("", "", None), f"__import__('sys').modules[{module.__name__!r}]", module.__name__, ""
                )
            case ast.Call(ast.Name("__import__")):
                raise Unwatched
            case ast.Call(ast.Attribute(inner), []):
                self.resolve(inner)  # which may be of no concern
            case ast.Subscript(ast.Name("G")) | ast.Call(ast.Name("dict"), [ast.Attribute(_, "__dict__")]):
                raise Unwatched
            case ast.Subscript(ast.Call(ast.Name("dict"), [inner]), key):
                return self.resolve(ast.Subscript(inner, key))
            case ast.Attribute(ast.Subscript(ast.Attribute(inner, "__closure__"), ast.Constant(int(at)))):
                name = (base := self.resolve(inner)).value.__code__.co_freevars[at]
                return self.derived(base, f"_guards.closed({base.text}, {name!r})", name, name)
            case ast.Attribute(inner, name) | ast.Call(ast.Name("getattr"), [inner, ast.Constant(str(name))]):
                base = self.resolve(inner)
                return base if name == "__func__" and inspect.isfunction(base.value) else self.attribute(base, name)
            case ast.Call(ast.Attribute(ast.Name("object"), "__getattribute__"), [inner, ast.Constant(str(name))]):
                return self.attribute(self.resolve(inner), name)
            case ast.Subscript(inner, key):
                named = any(isinstance(x, ast.Name) for x in ast.walk(key))
                return self.item(self.resolve(inner), self.resolve(key).value if named else ast.literal_eval(key))
            case ast.Call(function, [inner]) if ast.unparse(function) in ("type", "list", "dict.keys"):
                base, name = self.resolve(inner), ast.unparse(function)
                return self.derived(base, f"{name}({base.text})", f"{name}({base.label})", "")
        raise InputError(f"reads {ast.unparse(node)[:200]}, which a saved source cannot check: pass it as an argument")

    def variable(self, namespace: dict[str, Any], name: str) -> Place:
        """A global. It is found through a function, since its module may have another name in another process."""
        if not namespace or is_library(str(namespace.get("__name__", ""))) or name.startswith("__"):
            raise Unwatched
        if id(namespace) not in self.functions:
            raise LookupError(name)
        return self.derived(Place("", "", None), f"{self.functions[id(namespace)]}.__globals__[{name!r}]", name, name)

    def item(self, base: Place, key: Any) -> Place:
        owner, text = base.base, f"{base.text}[{key!r}]"
        if base.text.endswith("].__dict__") and owner.base.text.endswith("__mro__"):  # from the class itself, if it can
            if owner.value.__module__ == "enum":
                raise Unwatched
            first = owner.base.base
            owner = first if inspect.getattr_static(first.value, key) is base.value[key] else owner
        if base.text.endswith((".__dict__", *TABLES)):
            return self.attribute(owner, key)
        if base.text.endswith("_hooks") or not is_literal(key):  # a hook's key counts all those in the process
            text = f"[*{base.text}.values()][{list(base.value).index(key)}]"
            return self.derived(base, text, f"an item of {base.label}", "")
        if base.text.endswith(".__defaults__"):
            key = owner.value.__code__.co_varnames[owner.value.__code__.co_argcount - len(base.value) + key]
        named = base.text.endswith(("defaults__", ".keywords"))
        return self.derived(base, text, key if named else f"{base.label}[{key!r}]", key if named else "")

    def attribute(self, base: Place, name: str) -> Place:
        listed = type(base.value) in (nn.Sequential, nn.ModuleList) and base.text != "self" and name.isdecimal()
        indexed = listed and list(base.value._modules).index(name) == int(name)
        label = f"{base.label}[{name}]" if indexed else member(base.label, name)
        own = member(base.own, name) if base.own and isinstance(base.value, nn.Module) else None
        return self.derived(base, member(base.text, name), label, name, own)

    def derived(self, base: Place, text: str, label: str, name: str, own: str | None = None) -> Place:
        place = Place(text, label, self.evaluate(text), own, base.of_argument, base)
        if isinstance(place.value, types.ModuleType) and is_library(place.value.__name__):
            raise Unwatched
        if not isinstance(place.value, Tensor | nn.Module) or own or base.of_argument:
            return place
        if not self.aliased:
            return place if "__globals__" in text else replace(place, label=text)
        stem = "tensor" if isinstance(place.value, Tensor) else "layer"
        names = (x for x in (name, *(f"{stem}_{count}" for count in range(1, 999))) if self.is_free(x))
        name = next((one.label for one in self.aliases.values() if one.text == text), None) or next(names)
        return self.aliases.setdefault(name, replace(place, label=name, own=f"self.{name}"))

    def is_free(self, name: str) -> bool:
        root = self.values["self"] if isinstance(self.values["self"], nn.Module) else nn.Module()
        taken = name in self.values or name in self.aliases or hasattr(root, name) or is_reserved(name)
        return member("", name)[0] == "." and not taken

    def evaluate(self, text: str, /, **others: Any) -> Any:
        return eval(text, {"_guards": Guards, "torch": torch}, self.values | others)

    def note(self, place: Place, form: str, **words: Any) -> None:
        text, label = (form.format(x, **words) for x in (place.text, place.label))
        label = place.label if form.startswith(("type", "_guards", "tuple", "frozenset")) else label
        own = form.format(place.own, **words) if place.own and "other" not in words else None
        self.entries.setdefault(text, Place(text, label, self.evaluate(text), own, place.of_argument))
        if inspect.isfunction(place.value) and form == "_guards.code({0})":
            self.functions.setdefault(id(place.value.__globals__), place.text)

    def add(self, capture: Capture) -> dict[str, Place]:
        """Gives the modules whose mode was read, by expression. Those are left to the caller."""
        self.scope, modes = capture.scope, {}
        guards = sorted((x for x in capture.guards if x.name), key=lambda x: (len(x.name), x.name, x.create_fn_name()))
        waiting: list[Any] = [("LAYER", name, {}) for name in ["L['self']", *capture.inlined]]
        for guard in guards:
            kind, source, words = (
                guard.create_fn_name(),
                guard.originating_source,
                getattr(guard.create_fn, "keywords", {}),
            )
            if kind == "HASATTR" and not words:  # as earlier releases of torch say it
                source = source if hasattr(source, "member") else source.base
                source, words = source.base, {"attr": source.member}
            waiting.append((kind, source.name, words))
        while waiting:  # a global waits for a function that has it
            later = []
            for kind, source, words in waiting:
                try:
                    if (place := self.place(source)).text.endswith(".training") and isinstance(
                        place.base.value, nn.Module
                    ):
                        modes[place.text] = place
                    else:
                        self.watch(place, kind, dict(words), capture)
                except Unwatched:
                    continue
                except (SyntaxError, NameError, AttributeError, TypeError):
                    raise InputError(f"reads {source[:200]}, which a saved source cannot check") from None
                except LookupError:
                    later.append((kind, source, words))
            if len(later) == len(waiting):
                raise InputError(
                    f"reads the global {later[0][1].partition(']')[2][:200]}, which a saved source cannot find"
                )
            waiting = later
        return modes

    def watch(self, place: Place, kind: str, words: dict[str, Any], capture: Capture) -> None:
        value, form = place.value, FORMS.get(kind, "{0}")
        if form == "type({0})" or kind == "LAYER" or isinstance(value, type):
            for one in self.methods(place, capture):
                self.note(one, "_guards.code({0})")
        if inspect.ismethod(value) and (kind == "LAYER" or form == "{0}"):
            value = (place := self.attribute(place, "__func__")).value
        if inspect.isfunction(value) and (kind == "LAYER" or form in ("{0}", "type({0})")):
            self.note(place, "_guards.code({0})")
            spelled = value.__defaults__ and is_literal(value.__defaults__) and not is_library(value.__module__ or "")
            form = "{0}.__defaults__" * bool(spelled)
        elif isinstance(value, nn.Module) and (kind == "LAYER" or form == "type({0})"):
            checked = place.text == "self" or f"_guards.layer({place.text})" in self.entries
            form = "" if checked else "_guards.layer({0})" if kind == "LAYER" else form
        elif isinstance(value, nn.Module) and kind == "NOT_PRESENT_IN_GENERIC_DICT":
            form *= not (hasattr(nn.Module, words["attr"]) or is_library(type(value).__module__))
        elif kind == "DUPLICATE_INPUT":
            words["other"] = self.place(words.pop("source_b").name).text
        elif kind == "SEQUENCE_LENGTH" and isinstance(value, list | tuple) and asks_types(place, capture):
            self.note(place, "type({0})")
        elif form == "{0}":
            form = (
                "type({0})" if kind == "LAYER" and not inspect.isbuiltin(value) else VALUE_FORMS.get(type(value), form)
            )
        hooks = re.search(r"_hooks\w*(\)|\)\[\d+\])*$", place.text)  # `layer` counts them
        if form and not hooks and not (form == "type({0})" and place.text.endswith(("__dict__", *TABLES))):
            self.note(place, form, **words)

    def methods(self, place: Place, capture: Capture) -> Iterator[Place]:
        """Dynamo guards an object's class, which says nothing of a class of the same name in another process."""
        kind = place.value if isinstance(place.value, type) else type(place.value)
        text = place.text if kind is place.value else f"type({place.text})"
        for depth, base in enumerate(kind.__mro__):
            for name, x in vars(base).items() if not is_library(base.__module__) or place.text == "self" else ():
                one = x.__func__ if isinstance(x, classmethod | staticmethod) else x
                if inspect.isfunction(one) and one.__code__ in capture.codes and one.__code__.co_filename != CALLER:
                    owner = text if inspect.getattr_static(kind, name) is x else f"{text}.__mro__[{depth}]"
                    yield Place(member(owner, name), f"{place.label}.{name}", one, None, place.of_argument)


def asks_types(place: Place, capture: Capture) -> bool:
    """Whether the function may tell a tuple from a list there."""
    names = {name for code in capture.codes if not code.co_filename.startswith(TORCH) for name in code.co_names}
    return not (place.text.endswith("__defaults__") or names.isdisjoint(("isinstance", "type")))


def is_reserved(name: str) -> bool:
    """Whether the saved source needs the name for itself."""
    needed = "self torch math inf nan operator len type float int bool slice getattr isinstance ModelNew fused bind"
    return name in needed.split() or re.match(r"_|product_|attention_\d+$", name) is not None
