"""`tune` and `emit`: the commands that make a folder."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gemmsmith.campaigns.jobs import label_of
from gemmsmith.cli import many
from gemmsmith.cli.operands import check_flags_for_many, files_among, other_operator, problem_flags, problem_of, spelled
from gemmsmith.errors import InputError
from gemmsmith.library.request import DEFAULT_SECONDS, LibraryRequest
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.protocol.operator import BaseProblem
from gemmsmith.reports import console
from gemmsmith.reports.library import library_progress
from gemmsmith.reports.page import write_report
from gemmsmith.reports.views import print_made, summary_of
from gemmsmith.targets.device import NOMINAL
from gemmsmith.tuning import making
from gemmsmith.tuning.program_request import coming_from
from gemmsmith.tuning.request import Request

OPERANDS_HELP = (
    "The operands' shapes as stored, such as 512x384 384x640. Or a KernelBench-style file with Model, "
    "get_inputs and get_init_inputs. The file is executed, so give only one that you trust."
)
MANY_HELP = "Or many problems: .json files from `record`, .csv lists of shapes, or several problem files."
ANY_SHAPE_HELP = f"Make a library of kernels for every shape, in {DEFAULT_SECONDS / 60:g} minutes or --seconds."
ATTENTION_HELP = (
    "Make float32 attention. The shapes are Q's, K's if that differs, and then V's if its size does, each as "
    "BATCHxHEADSxLENGTHxSIZE. With --any-shape, give none."
)
Operands = Annotated[list[str], Argument(metavar="A B | PROBLEM.py...", help=OPERANDS_HELP)]
TuneOperands = Annotated[list[str] | None, Argument(metavar="A B | FILE...", help=f"{OPERANDS_HELP} {MANY_HELP}")]
TransposeA = Annotated[bool, Option("--transpose-a", help="Multiply by A's transpose.")]
TransposeB = Annotated[bool, Option("--transpose-b", help="Multiply by B's transpose, as nn.Linear does.")]
Dtype = Annotated[str | None, Option(help="float32 (the default), float16, bfloat16 or complex64.")]
DtypeA = Annotated[str | None, Option(help="A's dtype, in place of --dtype. Mixed products need a GPU.")]
DtypeB = Annotated[str | None, Option(help="B's dtype, in place of --dtype.")]
OutDtype = Annotated[str | None, Option(help="The result's dtype. By default that of the wider operand.")]
Precision = Annotated[str, Option(help="full, or tf32 to round float32 operands to 11 bits.")]
Backward = Annotated[bool, Option(help="Make kernels for the two gradients too.")]
Dynamic = Annotated[str | None, Option(help="Take these sizes at run time: any of batch, m, n and k, as in batch,n.")]
DynamicRows = Annotated[bool, Option("--dynamic-rows", help="Take A's leading sizes at run time.")]
DynamicInner = Annotated[bool, Option("--dynamic-inner", help="Take the inner size at run time.")]
Bias = Annotated[bool, Option("--bias", help="Add a bias in the kernel.")]
Activation = Annotated[str | None, Option(help=f"Apply one of these in the kernel: {', '.join(ACTIVATIONS)}.")]
Result = Annotated[str, Option(help="full; symmetric for x @ x.T; upper or lower for triu or tril of the product.")]
Attention = Annotated[bool, Option("--attention", help=ATTENTION_HELP)]
Causal = Annotated[bool, Option("--causal", help="With --attention: no query sees a later key.")]
Mask = Annotated[str | None, Option(help="With --attention: padding for one row a sequence, or bias for any other.")]
Dropout = Annotated[float | None, Option(help="With --attention: the probability of dropping a weight.")]
Grouped = Annotated[bool, Option("--grouped", help="Make F.grouped_mm in float32, for a matrix and a stack.")]
Groups = Annotated[int | None, Option(help="With --grouped and two matrices: how many groups the inner size has.")]
Family = Annotated[str | None, Option(help=f"Use only this kernel family: {', '.join(FAMILIES)}.")]
Out = Annotated[Path, Option(help="Where the folder goes.")]
Name = Annotated[str | None, Option(help="The folder's name. By default it spells out the problem and the target.")]
Force = Annotated[bool, Option("--force", help="Replace a folder for another problem or device, or an edited one.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value in place of the table.")]


def print_result(folder: Path, as_json: bool) -> None:
    print(json.dumps(summary_of(folder))) if as_json else print_made(folder)


def tune_library(request: LibraryRequest, as_json: bool) -> None:
    from gemmsmith.library.search import tune  # Optuna is slow to import

    with library_progress() as watch:
        folder = tune(request, watch, write_report)
    print_result(folder, as_json)


def tune(
    operands: TuneOperands = None,
    any_shape: Annotated[bool, Option("--any-shape", help=ANY_SHAPE_HELP)] = False,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    dtype: Dtype = None,
    dtype_a: DtypeA = None,
    dtype_b: DtypeB = None,
    out_dtype: OutDtype = None,
    precision: Precision = "full",
    backward: Backward = True,
    dynamic: Dynamic = None,
    dynamic_rows: DynamicRows = False,
    dynamic_inner: DynamicInner = False,
    bias: Bias = False,
    activation: Activation = None,
    result: Result = "full",
    attention: Attention = False,
    causal: Causal = False,
    mask: Mask = None,
    dropout: Dropout = None,
    grouped: Grouped = False,
    groups: Groups = None,
    device: Annotated[str | None, Option(help="cuda, cuda:N or cpu; for many problems also cuda:0,cuda:1.")] = None,
    trials: Annotated[int | None, Option(help="Trials a kernel. By default 32 on a GPU and 12 on a CPU.")] = None,
    seconds: Annotated[float | None, Option(help="Stop searching so as to end after about this long.")] = None,
    seed: Annotated[int, Option(help="Seeds the search and the test inputs.")] = 0,
    jobs: Annotated[int | None, Option(help="Compilers to run at once. By default two more than cores.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Spread a workload over a Dask cluster.")] = None,
    family: Family = None,
    out: Out = Path("tuned"),
    name: Name = None,
    force: Force = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be tuned, and about how long it takes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Search for the fastest kernels on this device, and save them as a module."""
    flags = problem_flags(locals())
    other = None if any_shape else other_operator(operands or [], flags, locals())

    def request_for(problem: BaseProblem, gradients: bool) -> Request:
        return Request(problem, name, out, backward and gradients, family, force, device, trials, seconds, seed, jobs)

    options = many.Options(request_for, scheduler, dry_run, as_json)
    try:
        if any_shape:
            others = {"--no-backward": not backward, "--trials": trials is not None, "--scheduler": scheduler}
            others |= {"--family": family, "--dry-run": dry_run}
            others |= {"--causal": causal, "--mask": mask, "--dropout": dropout is not None}
            others |= {"--groups": groups is not None, "--grouped with --attention": grouped and attention}
            if given := [*(operands or ()), *spelled(flags, but=["dtype", "precision"]), *filter(others.get, others)]:
                raise InputError(f"{given[0][:80]} does not go with --any-shape, which covers all shapes of one dtype")
            budget = DEFAULT_SECONDS if seconds is None else seconds
            dtype = "float32" if dtype is None else dtype
            op = "attention" if attention else "grouped" if grouped else "matmul"
            tune_library(LibraryRequest(dtype, device, budget, out, name, seed, jobs, force, op, precision), as_json)
        elif not operands:
            raise InputError("expected two shapes, such as 512x384 384x640, a file, or --any-shape")
        elif len(paths := files_among(operands)) > 1 or any(path.suffix != ".py" for path in paths):
            check_flags_for_many(paths, flags, name)
            many.tune_files(paths, flags, options)
        elif scheduler or "," in (device or ""):
            flag = "--scheduler" if scheduler else "a list of devices"
            raise InputError(f"{flag} needs a workload or a table of shapes: one problem is tuned on one device")
        else:
            problem, source = (other, None) if other else problem_of(operands, flags)
            request = coming_from(source, request_for(problem, True))
            if dry_run:
                return many.plan_one(request, label_of(problem, source), as_json)
            with console.progress() as watch:
                folder = making.tune(request, watch, write_report)
            print_result(folder, as_json)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are kept: run the same command again to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


def emit(
    operands: Operands,
    arch: Annotated[str, Option(help=f"cpu, {', '.join(NOMINAL)}.")] = "sm_90a",
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    dtype: Dtype = None,
    dtype_a: DtypeA = None,
    dtype_b: DtypeB = None,
    out_dtype: OutDtype = None,
    precision: Precision = "full",
    backward: Backward = True,
    dynamic: Dynamic = None,
    dynamic_rows: DynamicRows = False,
    dynamic_inner: DynamicInner = False,
    bias: Bias = False,
    activation: Activation = None,
    result: Result = "full",
    attention: Attention = False,
    causal: Causal = False,
    mask: Mask = None,
    dropout: Dropout = None,
    grouped: Grouped = False,
    groups: Groups = None,
    family: Family = None,
    out: Out = Path("tuned"),
    name: Name = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write an unmeasured module from the cost model's picks. Needs no GPU and no compiler."""
    flags = problem_flags(locals())
    other = other_operator(operands, flags, locals())

    def request_of(words: list[str]) -> Request:
        problem, source = (other, None) if other else problem_of(words, flags)
        return coming_from(source, Request(problem, name, out, backward, family, force))

    if len(paths := files_among(operands)) > 1:
        check_flags_for_many(paths, flags, name)
        many.emit_files(paths, lambda path: request_of([re.sub("^-", "./-", str(path))]), arch, as_json)
    print_result(making.emit(request_of(operands), arch, write_report), as_json)
