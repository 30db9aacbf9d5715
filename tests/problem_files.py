"""Writes small problem files, and compares their Model with its ModelNew."""

import textwrap

import torch

from gemmsmith.codegen.render import render
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.ops.matmul.evaluation import activated
from gemmsmith.runtime.guards import Guards
from gemmsmith.targets.device import nominal_device

FILE = """\
import math
import torch
import torch.nn as nn
import torch.nn.functional as F
{prelude}
class Model(nn.Module):
    def __init__({constructor}):
        super().__init__()
{setup}

    def forward({call}):
{body}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [{settings}]
"""


def write(folder, body, shapes="5x7 7x3", *, call=None, inputs=None, setup="", name="problem.py", **parts):
    shapes = shapes.split()
    *statements, result = body.split("; ")
    text = FILE.format(
        body=textwrap.indent("\n".join([*statements, f"return {result}"]), " " * 8),
        setup=textwrap.indent(setup.replace("; ", "\n"), " " * 8),
        call=call or ", ".join(["self", *"ABC"[: len(shapes)]]),
        inputs=inputs or ", ".join(f"torch.randn({shape.replace('x', ', ')})" for shape in shapes),
        **{"prelude": "", "constructor": "self", "settings": ""} | parts,
    )
    (folder / name).write_text(text)
    return folder / name


def both(path):
    """The problem, the file's globals, and its ModelNew with torch in place of the kernels."""
    problem, model = read_problem_file(path)

    class Layer:
        def apply(a, b, bias):
            assert bias is None or bias.shape == b.shape[-1:]
            return activated(problem.epilogue, a @ b if bias is None else a @ b + bias)

    reference, ours = {}, {"torch": torch, "Tensor": torch.Tensor, "_product": torch, "_layer": Layer, "Guards": Guards}
    exec(path.read_text(), reference)
    exec(
        render("module/model.py.j2", problem=problem, model=model, device=nominal_device("cpu"), runtime_name=""), ours
    )
    return problem, reference, ours["ModelNew"]


def assert_alike(reference, model_new, settings=None, inputs=None):
    """The same weights from the same seed, and the same function of them."""
    settings = reference["get_init_inputs"]() if settings is None else settings
    models, states = [], []
    for model in (reference["Model"], model_new):
        torch.manual_seed(7)
        models.append(model(*settings))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    theirs, ours = (model.state_dict(keep_vars=True) for model in models)
    assert {key: x.requires_grad for key, x in ours.items()} == {key: x.requires_grad for key, x in theirs.items()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    inputs = inputs or reference["get_inputs"]()
    torch.testing.assert_close(models[1](*inputs), models[0](*inputs))
