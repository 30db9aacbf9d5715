"""Puts a constructor and recorded calls together as a Program's two sources."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gemmsmith.artifact.model import Method
from gemmsmith.artifact.program import Program
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import REAL_FORMATS, check_choice
from gemmsmith.ops.matmul.spec import PRECISIONS
from gemmsmith.tracing.calls import CHECK, LAYER, PRODUCT, RANK, Call, values_in
from gemmsmith.tracing.constructor import Name, lists_of, statements
from gemmsmith.tracing.fusion import Fusion
from gemmsmith.tracing.meta import storage_of
from gemmsmith.tracing.runs import Modes, Subject
from gemmsmith.tracing.terms import member
from gemmsmith.tracing.weights import Step, weights_of
from gemmsmith.tracing.writing import Writer, needed

REGROUPINGS = {"reshape", "reshape_as", "flatten", "unflatten", "contiguous", "Flatten", "Unflatten"}


@dataclass(frozen=True)
class Construction:
    steps: list[Step]
    method: Method
    values: str = "[]"  # its arguments
    cast: str | None = None  # the dtype that the model is then given


def assemble(
    origin: str, subject: Subject, modes: Modes, made: Construction, precision: str, dynamic_rows: bool
) -> Program:
    check_choice("precision", precision, PRECISIONS)
    if not any(call.name == PRODUCT for run in modes.runs for call in run):
        raise no_product(subject, modes)
    fusion = Fusion(precision, dynamic_rows)
    runs = [needed(fusion.fused(run)) for run in modes.runs]
    parts = tuple(fusion.parts.values())
    if precision != "full" and all(part.problem.precision == "full" for part in parts):
        raise InputError(f"precision {precision} is for float32 operands, not {parts[0].problem.dtype}")
    plain = subject.modes(restate=False)
    unchecked = [[call for call in run if call.name not in (RANK, CHECK)] for run in plain.runs]

    inputs, lists = subject.inputs, lists_of(subject.owner)
    linears = [member(step.target, lists) for step in made.steps if step.kind is nn.Linear]
    read = {value.text for run in runs for call in run for value in call.reads}
    shared = {
        "constructor": made.method,
        "setup": statements(made.steps, lists),
        "forward": Method(inputs.signature(), inputs.lengths | inputs.others()),
        "exceptions": {mode: lines for mode in (True, False) if (lines := subject.exceptions(mode))},
        "arguments": inputs.passed_on(),
    }
    lines = body(subject, runs, modes.switches)
    stateful = any(text.startswith(("self", "getattr(")) for text in read) or bool(subject.layers or modes.switches)
    code = render(
        "module/traced.py.j2",
        **shared,
        body=lines,
        stateful=stateful or any("self.training" in line for line in lines),
        linears=[layer for layer in linears if f"{layer}.weight" in read],
    )
    reference = render(
        "module/reference.py.j2",
        **shared,
        body=body(subject, unchecked, plain.switches),
        made=made,
        inputs=inputs.spelled_values({name: Name(example(x)) for name, x in inputs.tensors.items()}),
    )
    return Program(origin, parts, operators(runs), code, reference)


def no_product(subject: Subject, modes: Modes) -> InputError:
    if subject.odd_dtypes:
        kinds = ", ".join(REAL_FORMATS) + ", or complex64 in one product alone" * ("complex64" in subject.odd_dtypes)
        return InputError(f"{subject.name} multiplies {subject.odd_dtypes[0]} matrices, and the kernels take {kinds}")
    seen = ", ".join(operators(modes.runs)[:12]) or "no operator"
    return InputError(f"{subject.name} holds no matrix product to generate: it runs {seen}")


def operators(runs: "list[list[Call]] | tuple[list[Call], ...]") -> tuple[str, ...]:
    """Those that torch computes."""
    names = []
    for call in itertools.chain(*runs):
        if call.name == LAYER:
            names.append(call.args[0].example)
        elif call.function and (call.written or call.kwargs.get("training") is not None or not is_view(call)):
            names.append(call.operator)
    return tuple(name for name in dict.fromkeys(names) if name not in REGROUPINGS)


def is_view(call: Call) -> bool:
    memory = {storage_of(value.example) for value in call.reads if isinstance(value.example, Tensor)}
    return "dropout" not in call.operator and all(storage_of(x.example) in memory for x in values_in(call.result))


def body(subject: Subject, runs: list[list[Call]], switches: tuple[str, ...]) -> list[str]:
    weights = {member(key, subject.lists): x for key, x in weights_of(subject.owner).items()}
    tensors = subject.inputs.tensors | weights
    device = f"{max(tensors, key=lambda name: tensors[name].ndim > 0)}.device" if tensors else "None"
    taken = [parameter.name for parameter in subject.inputs.parameters]
    resting, *training = (Writer(run, taken, device).lines() for run in runs)
    if not training:
        return resting
    agreed = [f"_require({' == '.join(switches)}, {' == '.join(switches)!r})"] * (len(switches) > 1)
    return [*agreed, f"if {switches[0]}:", *(f"    {line}" for line in training[0]), *resting]


def example(x: Tensor) -> str:
    """Random values in its layout. Integers are zeros, which any table has as an index."""
    if x.dtype.is_floating_point or x.dtype.is_complex:
        maker, option = "torch.randn({})", f", dtype={x.dtype}" * (x.dtype != torch.float32)
    else:
        maker, option = "torch.randint(2, {})" if x.dtype is torch.bool else "torch.zeros({})", f", dtype={x.dtype}"
    if x.is_contiguous():
        return maker.format(f"{tuple(x.shape)}{option}")
    if x.ndim > 1 and x.mT.is_contiguous():
        return maker.format(f"{tuple(x.mT.shape)}{option}") + ".mT"
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return maker.format(f"({span},){option}") + f".as_strided({tuple(x.shape)}, {x.stride()})"
