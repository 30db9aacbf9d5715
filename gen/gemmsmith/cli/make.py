"""`tune` and `emit`: the commands that make a folder."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.model import Model
from gemmsmith.errors import InputError
from gemmsmith.problem import Problem, parse_shape
from gemmsmith.reports import console
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request

Operands = Annotated[
    list[str],
    Argument(
        metavar="A B | PROBLEM.py",
        help="The operands' shapes as stored, such as 512x384 384x640. Or a KernelBench-style file with Model, "
        "get_inputs and get_init_inputs. The file is executed, so give only one that you trust.",
    ),
]
TransposeA = Annotated[bool, Option("--transpose-a", help="Multiply by A's transpose.")]
TransposeB = Annotated[bool, Option("--transpose-b", help="Multiply by B's transpose, as nn.Linear does.")]
Dtype = Annotated[str | None, Option(help="float32 (the default), float16 or bfloat16.")]
Precision = Annotated[str, Option(help="full, or tf32 to round float32 operands to 11 bits.")]
Backward = Annotated[bool, Option(help="Make kernels for the two gradients too.")]
DynamicRows = Annotated[bool, Option("--dynamic-rows", help="Take A's leading sizes at run time.")]
Bias = Annotated[bool, Option("--bias", help="Add a bias in the kernel.")]
Activation = Annotated[str | None, Option(help="Apply relu, gelu, gelu-tanh or silu in the kernel.")]
Family = Annotated[str | None, Option(help="Use only this kernel family: wgmma, mma, simt, gemv or cpu.")]
Out = Annotated[Path, Option(help="Where the folder goes.")]
Name = Annotated[str | None, Option(help="The folder's name. By default it spells out the problem and the target.")]
Force = Annotated[bool, Option("--force", help="Replace a folder for another problem or device, or an edited one.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value in place of the table.")]


def problem_of(
    operands: list[str],
    transpose_a: bool,
    transpose_b: bool,
    dtype: str | None,
    precision: str,
    dynamic_rows: bool,
    bias: bool,
    activation: str | None,
) -> tuple[Problem, Model | None]:
    if unknown := [word for word in operands if word.startswith("-") and not word[1:2].isdigit()]:
        raise InputError(f"no such option: {unknown[0][:80]}")
    if not any(word.endswith(".py") for word in operands):
        if len(operands) != 2:
            raise InputError(f"expected two shapes, such as 512x384 384x640, or one .py file, but got {len(operands)}")
        a, b = map(parse_shape, operands)
        dtype = "float32" if dtype is None else dtype
        return Problem(a, b, transpose_a, transpose_b, dtype, precision, dynamic_rows, bias, activation), None
    if len(operands) != 1:
        raise InputError(f"a problem file comes alone, without shapes or other files, but got {len(operands)} operands")

    from gemmsmith.workloads.problem_file import read_problem_file  # imports torch, which two shapes do not need

    problem, model = read_problem_file(Path(operands[0]))
    flags = {
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "dtype": dtype,
        "bias": bias,
        "activation": activation,
    }
    for field, asked in flags.items():
        if asked and asked != getattr(problem, field):
            flag = f"--{field.replace('_', '-')}" + ("" if asked is True else f" {asked}")
            raise InputError(f"{flag} contradicts {operands[0]}, which computes {problem} in {problem.dtype}")
    return replace(problem, precision=precision, dynamic_rows=dynamic_rows), model


def print_result(folder: Path, as_json: bool) -> None:
    manifest = read_manifest(folder)
    if as_json:
        print(json.dumps(console.summary_json(manifest, folder)))
    else:
        console.print_summary(manifest, folder)


def tune(
    operands: Operands,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    dtype: Dtype = None,
    precision: Precision = "full",
    backward: Backward = True,
    dynamic_rows: DynamicRows = False,
    bias: Bias = False,
    activation: Activation = None,
    device: Annotated[str | None, Option(help="cuda, cuda:N or cpu. By default a GPU, if there is one.")] = None,
    trials: Annotated[int | None, Option(help="Trials a kernel. By default 32 on a GPU and 12 on a CPU.")] = None,
    seconds: Annotated[float | None, Option(help="Stop searching so as to end after about this long.")] = None,
    seed: Annotated[int, Option(help="Seeds the search and the test inputs.")] = 0,
    jobs: Annotated[int | None, Option(help="Compilers to run at once. By default one a core.")] = None,
    family: Family = None,
    out: Out = Path("tuned"),
    name: Name = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Search for the fastest kernels on this device, and save them as a module."""
    problem, model = problem_of(operands, transpose_a, transpose_b, dtype, precision, dynamic_rows, bias, activation)
    request = Request(problem, name, out, backward, family, force, device, trials, seconds, seed, jobs, model)
    try:
        with console.progress() as watch:
            folder = tuner.tune(request, watch)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are kept: run the same command again to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    print_result(folder, as_json)


def emit(
    operands: Operands,
    arch: Annotated[str, Option(help="cpu, sm_75, sm_80, sm_86, sm_89, sm_90a, sm_100 or sm_120.")] = "sm_90a",
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    dtype: Dtype = None,
    precision: Precision = "full",
    backward: Backward = True,
    dynamic_rows: DynamicRows = False,
    bias: Bias = False,
    activation: Activation = None,
    family: Family = None,
    out: Out = Path("tuned"),
    name: Name = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write an unmeasured module from the cost model's picks. Needs no GPU and no compiler."""
    problem, model = problem_of(operands, transpose_a, transpose_b, dtype, precision, dynamic_rows, bias, activation)
    print_result(tuner.emit(Request(problem, name, out, backward, family, force, model=model), arch), as_json)
