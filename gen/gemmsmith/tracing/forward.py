"""Reads a Model's forward as one product, by following its operators on meta tensors.

Every operator that runs is either restated exactly, as a Term, or refused by name. So the reading is the same
function as forward, and no value has to be computed to know it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS
from gemmsmith.tracing.meta import META, Placeless, Watcher, Weightless, storage_of
from gemmsmith.tracing.terms import Term, as_columns, call, contraction, product, source, subscripts, summed_subscripts

# Views that hold at any size are repeated as they were written.
TRANSPOSES = {"numpy_T": ".T", "mT": ".mT", "matrix_H": ".T", "mH": ".mT", "adjoint": ".mT"}
CONJUGATES = {"_conj", "matrix_H", "mH", "adjoint"}
PERMUTATIONS = {"t", "transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis"}
REGROUPINGS = {"flatten", "squeeze", "unsqueeze"}
RESHAPES = {"reshape", "view", "reshape_as", "view_as", "unflatten"}
COPIES = {"contiguous", "clone", "alias", "to", "_to_copy", "type_as", "resolve_conj"}
EXPANSIONS = {"expand", "expand_as", "broadcast_to"}
MATMULS = {"matmul", "linalg_matmul", "mm", "bmm", "mv", "dot"}
PRODUCTS = MATMULS | {"linear", "addmm", "einsum", "tensordot", "inner", "outer"}
ARITHMETIC = {"add", "add_", "mul", "mul_", "sigmoid"}  # a bias, and silu spelled out
CONSTANTS = {"lift_fresh", "scalar_tensor", "detach_"}  # they get no term, so the operator that uses one is named
VIEWS = {*TRANSPOSES, *CONJUGATES, *PERMUTATIONS, *REGROUPINGS, *RESHAPES, *COPIES}


def is_activation(operator: str) -> bool:
    return any(activation.function == operator.removesuffix("_") for activation in ACTIVATIONS.values())


class Reader(Watcher):
    def __init__(self, sources: dict[Tensor, Term]) -> None:
        super().__init__()
        self.terms = sources
        self.expanded: dict[Tensor, Term] = {}  # along batch dimensions, which the product does by itself
        self.multiplied = False

    def knows(self, operator: str) -> bool:
        return operator in VIEWS | EXPANSIONS | PRODUCTS | ARITHMETIC | CONSTANTS or is_activation(operator)

    def refuse(self, operator: str, detail: str = "") -> InputError:
        return InputError(
            f"Model.forward uses {operator}{' ' * bool(detail)}{detail}, which gemmsmith cannot generate: "
            f"it makes one product, with an optional bias and one of {', '.join(ACTIVATIONS)}"
        )

    def term(self, x: object, operator: str) -> Term:
        if not isinstance(x, Tensor):
            raise self.refuse(operator, "with a number")
        if x in self.expanded:
            raise self.refuse("expand", f"before {operator}")
        if x not in self.terms:
            raise self.refuse(operator, "on a tensor that is no input, parameter or buffer, or was changed in place")
        return self.terms[x]

    def see(self, operator: str, given: dict[str, Any], result: Tensor) -> None:
        if operator in CONSTANTS:
            if result in self.terms or result in self.expanded:
                raise self.refuse(operator)
            return
        if operator in EXPANSIONS:
            term = self.term(given["self"], operator)
            if term.operands or term.tensor.ndim < 2 or term.tensor.shape[-2:] != result.shape[-2:]:
                raise self.refuse(operator, "on other than an operand's batch dimensions")
            self.expanded[result] = term
            return
        read = self.view if operator in VIEWS else self.multiply if operator in PRODUCTS else self.epilogue
        term = read(operator, given, result)
        if term.tensor.dtype != result.dtype:
            raise self.refuse(operator, f"to turn {term.tensor.dtype} into {result.dtype}")
        if term.tensor.shape != result.shape or given.get("out") is not None:
            raise self.refuse(operator, "with out=" if "out" in given else "on operands that it broadcasts")
        if operator.endswith("_"):  # other views of this memory no longer hold what their terms say
            self.terms = {x: known for x, known in self.terms.items() if storage_of(x) is not storage_of(result)}
        self.terms[result] = term

    def view(self, operator: str, given: dict[str, Any], result: Tensor) -> Term:
        term, *arguments = self.term(given["self"], operator), *list(given.values())[1:]
        if operator in CONJUGATES and result.is_complex():
            if term.operands:
                raise self.refuse(operator, "on the product")
            term = replace(term, text=term.text + ".conj()")
        if operator in COPIES or operator == "_conj":  # of an operand, the kernels copy what they must
            if operator == "contiguous" and term.operands and not term.tensor.is_contiguous():
                return replace(term, text=term.text + ".contiguous()", tensor=term.tensor.contiguous())
            return term
        if operator in TRANSPOSES or operator in PERMUTATIONS:
            numbered = torch.empty_strided([2] * result.ndim, tuple(range(result.ndim)), device=META)
            order = getattr(torch.ops.aten, operator)(numbered, *arguments).stride()
            spelling = TRANSPOSES.get(operator) or call(operator, order if operator == "permute" else arguments)
            return term.permuted(order, spelling)
        axes = term.regrouped(result.shape)
        if axes is None:
            raise self.refuse(operator, "to split a dimension")
        return term.reshaped(axes, call(operator, arguments) if operator in REGROUPINGS else None)

    def multiply(self, operator: str, given: dict[str, Any], result: Tensor) -> Term:
        if self.multiplied:
            raise self.refuse(operator, "for a second product")
        self.multiplied = True
        tensors = given.get("tensors") or list(given.values())[operator == "addmm" :][:2]
        if len(tensors) != 2:
            raise self.refuse(operator, f"on {len(tensors)} operand{'s' * (len(tensors) > 1)}")
        a, b = ((operator in MATMULS and self.expanded.get(x)) or self.term(x, operator) for x in tensors)
        ranks = a.tensor.ndim, b.tensor.ndim
        if 0 in ranks:
            raise self.refuse(operator, "on a scalar")
        if a.tensor.dtype != b.tensor.dtype:
            raise self.refuse(operator, f"on {a.tensor.dtype} and {b.tensor.dtype}")

        if operator in MATMULS:
            return product(a, b)
        if operator == "linear":
            term = product(a, b.permuted(range(ranks[1])[::-1]))
            return term if given["bias"] is None else self.biased(term, given["bias"], operator)
        if operator == "addmm":
            if (given["alpha"], given["beta"]) != (1, 1):
                raise self.refuse(operator, "with alpha or beta")
            return self.biased(product(a, b), given["self"], operator)
        if contracted := contraction(a, b, *letters_of(operator, given, ranks)):
            return contracted
        raise self.refuse(operator, "for a diagonal, or a sum over one operand")

    def biased(self, term: Term, x: object, operator: str) -> Term:
        bias, b = self.term(x, operator), term.operands[1]
        if term.activation or len(term.operands) > 2:
            raise self.refuse(operator, "after the bias or the activation")
        along_columns = b.tensor.ndim > 1 and term.axes[-1:] == (as_columns(b.axes[-1]),)
        one_row = bias.tensor.shape[-1:] == b.tensor.shape[-1:] == (bias.tensor.numel(),)
        if bias.operands or not (along_columns and one_row) or bias.tensor.dtype != b.tensor.dtype:
            raise self.refuse(operator, "for other than a bias of one value a column, in the operands' dtype")
        if bias.tensor.ndim > 1:
            bias = bias.reshaped((sum(bias.axes, ()),), ".squeeze(0)" * (bias.tensor.ndim - 1))
        return replace(term, operands=(*term.operands, bias))

    def epilogue(self, operator: str, given: dict[str, Any], result: Tensor) -> Term:
        kind, first = operator.removesuffix("_"), given["self"]
        if kind in ("add", "mul"):
            second = given["other"]
            if kind == operator and not self.term(first, operator).operands:
                first, second = second, first
        term = self.term(first, operator)
        if not term.operands:
            raise self.refuse(operator, "on other than the product")
        if kind == "add":
            if given["alpha"] != 1:
                raise self.refuse(operator, "with alpha")
            return self.biased(term, second, operator)
        if kind == "mul":
            sums = replace(term, activation=None)
            if {term, self.term(second, operator)} != {sums, replace(sums, activation="sigmoid")}:
                raise self.refuse(operator, "for other than x * sigmoid(x)")
            return replace(sums, activation="silu")
        if term.activation:
            raise self.refuse(operator, f"after {term.activation}")
        if not is_activation(kind):  # sigmoid, which may yet become silu
            return replace(term, activation=kind)
        defaults = {x.name: x.default_value for x in getattr(torch.ops.aten, kind).default._schema.arguments[1:]}
        options = {name: given[name] for name in defaults}
        for name, activation in ACTIVATIONS.items():
            if (activation.function, defaults | activation.options) == (kind, options):
                return replace(term, activation=name)
        raise self.refuse(operator, "with " + ", ".join(f"{name}={value!r}" for name, value in options.items()))


def letters_of(operator: str, given: dict[str, Any], ranks: tuple[int, int]) -> tuple[str, str, str]:
    """The subscripts of the einsum that means the same."""
    if operator == "einsum":
        return subscripts(given["equation"], ranks)
    last = [-1] * (operator == "inner")
    return summed_subscripts(ranks, given.get("dims_self", last), given.get("dims_other", last))


def read_forward(run: Callable[[], object], sources: dict[str, Tensor]) -> Term:
    """What `run` returns, in terms of `sources`: distinct tensors, by the expression that names each."""
    reader = Reader({x: source(text, x) for text, x in sources.items()})
    # In inference mode, matmul, einsum and linear arrive whole, not as the operators that they are made of.
    with torch.inference_mode(), Placeless() as placeless, Weightless(), reader:
        result = run()
    if placeless.saw_autocast:
        raise reader.refuse("autocast")
    if not isinstance(result, Tensor):
        raise InputError(f"Model.forward returns {type(result).__name__}, where one tensor is expected")
    term = reader.terms.get(result)
    if term is None or not term.operands:
        raise InputError("Model.forward does not return a matrix product")
    if term.activation and term.activation not in ACTIVATIONS:
        raise reader.refuse(term.activation)
    return term
