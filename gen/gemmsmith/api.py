"""gemmsmith.tune and gemmsmith.fuse: the command line's flags as keywords."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.artifact.loading import import_apart, load
from gemmsmith.asking import problem_asked
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem, as_used, check_cast, parse_shape, without_shorthands
from gemmsmith.reports import console
from gemmsmith.reports.page import write_report
from gemmsmith.reports.views import print_made
from gemmsmith.tuning import making
from gemmsmith.tuning.program_request import ProgramRequest
from gemmsmith.tuning.request import Request

Example = torch.Tensor | Sequence[int] | str

FORMATS = ("dtype_a", "dtype_b", "out_dtype")
OF_ONE_PRODUCT = ("transpose_a", "transpose_b", "bias", "activation", "dynamic", "dynamic_inner", "result", *FORMATS)


def stored_layout(example: Example, transposed: bool | None) -> tuple[tuple[int, ...], bool]:
    """An operand's shape as stored, and whether it is used transposed."""
    if not isinstance(example, torch.Tensor):
        try:
            shape = parse_shape(example) if isinstance(example, str) else tuple(map(operator.index, example))
        except TypeError:
            raise InputError(f"an operand is a tensor or a shape of whole numbers, not {example!r:.80}") from None
        return shape, bool(transposed)
    if (
        transposed is None
        and example.ndim > 1
        and example.stride(-2) == 1 < min(example.stride(-1), *example.shape[-2:])
    ):
        return as_used(tuple(example.shape), True), True
    return tuple(example.shape), bool(transposed)


def spelled(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def common(what: str, values: set[str]) -> str | None:
    if len(values) > 1:
        raise InputError(f"the operands differ in {what}: {' and '.join(sorted(values))}")
    return values.pop() if values else None


def tune(
    a: Example,
    b: Example,
    *,
    transpose_a: bool | None = None,
    transpose_b: bool | None = None,
    dtype: torch.dtype | str | None = None,
    dtype_a: torch.dtype | str | None = None,
    dtype_b: torch.dtype | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: str = "full",
    backward: bool = True,
    no_backward: bool = False,
    dynamic: str | None = None,
    dynamic_rows: bool = False,
    dynamic_inner: bool = False,
    bias: bool = False,
    activation: str | None = None,
    result: str = "full",
    attention: bool = False,
    causal: bool = False,
    mask: str | None = None,
    dropout: float | None = None,
    grouped: bool = False,
    groups: int | None = None,
    device: torch.device | str | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    family: str | None = None,
    out: str | os.PathLike[str] = "tuned",
    name: str | None = None,
    force: bool = False,
    quiet: bool = False,
) -> ModuleType:
    """Tunes `a @ b`, saves the folder under `out`, and returns it imported.

    The operands are example tensors, whose values are not read, or shapes. Tensors also give the dtypes, the device
    and the layout: pass `w.T` as you would to torch.matmul, or `w` with `transpose_b=True`. With `attention`,
    they are Q and K. With `grouped`, they are the operands of F.grouped_mm.
    """
    tensors = [x for x in (a, b) if isinstance(x, torch.Tensor)]
    own = [x.dtype for x in tensors] or [torch.float32]  # a shape beside a tensor is like it
    dtype_a, dtype_b = spelled(dtype_a or dtype or own[0]), spelled(dtype_b or dtype or own[-1])
    device = device or common("device", {str(x.device) for x in tensors if not x.is_meta})
    if attention:  # its kernels take any layout
        a, b = (tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in (a, b))
    (a_shape, transpose_a), (b_shape, transpose_b) = stored_layout(a, transpose_a), stored_layout(b, transpose_b)
    switches = {"dynamic_rows": bool(dynamic_rows), "dynamic_inner": bool(dynamic_inner), "bias": bool(bias)}
    formats = {"dtype": dtype_a, "dtype_b": dtype_b, "out_dtype": None if out_dtype is None else spelled(out_dtype)}
    keywords: dict[str, Any] = {**switches, **formats, "precision": precision, "activation": activation}
    keywords |= {"transpose_a": transpose_a, "transpose_b": transpose_b, "result": result, "dynamic": dynamic}
    flags = {name: value for name, value in keywords.items() if value not in (None, False, "float32", "full")}
    other = problem_asked(lambda: (a_shape, b_shape), flags, locals())
    problem = other or Problem(a_shape, b_shape, **without_shorthands(keywords))
    request = Request(
        problem,
        name=name,
        out=Path(out).expanduser(),
        backward=backward and not no_backward,
        family=family,
        force=force,
        device=None if device is None else str(device),
        trials=trials,
        seconds=seconds,
        seed=seed,
        jobs=jobs,
    )
    return load(made(request, quiet))


def fuse(
    function: Callable[..., Any],
    /,
    *examples: Any,
    dtype: torch.dtype | str | None = None,
    precision: str = "full",
    backward: bool = True,
    no_backward: bool = False,
    dynamic_rows: bool = False,
    device: torch.device | str | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    family: str | None = None,
    out: str | os.PathLike[str] = "tuned",
    name: str | None = None,
    force: bool = False,
    quiet: bool = False,
    **others: object,
) -> ModuleType:
    """Tunes each product of `function` together with the elementwise operators that follow it.

    Saves the folder under `out`, and returns it imported: `module.fused(*tensors)` computes the function. The examples
    give the sizes, dtypes, layouts and device. `dtype` stands in for that of every floating-point one. Any other
    keyword that the function takes is an example too.
    """
    from gemmsmith.fusing.functions import parameters_of, read_function  # it imports Dynamo, which takes seconds

    keywords = {name: others.pop(name) for name in parameters_of(function, len(examples), others)}
    for keyword, value in others.items():
        if keyword not in OF_ONE_PRODUCT:
            raise TypeError(f"fuse() got an unexpected keyword argument {keyword!r}")
        if value is not None and value is not False and (keyword, value) != ("result", "full"):
            raise InputError(f"{keyword} does not go with fuse, whose function describes each product itself")
    tensors = [x for x in tree_leaves((examples, keywords)) if isinstance(x, torch.Tensor)]
    device = device or common("device", {str(x.device) for x in tensors if x.ndim and not x.is_meta})
    if dtype is not None:
        check_cast(spelled(dtype))
        wanted = getattr(torch, spelled(dtype))
        cast = functools.cache(lambda x: x.to(wanted) if x.is_floating_point() else x)
        examples, keywords = tree_map_only(torch.Tensor, cast, (examples, keywords))
    on_gpu = torch.cuda.is_available() and str(device or "cuda").startswith("cuda")
    kind = {"precision": precision, "dynamic_rows": bool(dynamic_rows), "on_gpu": on_gpu}
    program = read_function(function, examples, keywords, **kind)  # type: ignore[arg-type]
    request = ProgramRequest(
        program.parts[0].problem,
        name=name,
        out=Path(out).expanduser(),
        backward=backward and not no_backward,
        family=family,
        force=force,
        device=None if device is None else str(device),
        trials=trials,
        seconds=seconds,
        seed=seed,
        jobs=jobs,
        program=program,
    )
    module = import_apart(made(request, quiet))  # another layer of the same sizes has the same folder
    module.bind(function)
    return module


def made(request: Request, quiet: bool) -> Path:
    try:
        with contextlib.nullcontext(lambda status: None) if quiet else console.progress() as watch:
            folder = making.tune(request, watch, write_report)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Finished trials are kept: make the same call again to resume.")
        raise
    if not quiet:
        print_made(folder)
    return folder
