import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks import (
    any_shape,
    arithmetics,
    attention,
    attention_rivals,
    attention_unseen,
    calibration,
    compiled,
    fused,
    grouped,
    hard_inputs,
    kernelbench,
    layers,
    models,
    replay,
    rivals,
    shapes,
    shared_gpu,
    short_of_memory,
    studies,
    survey,
)
from benchmarks.problems import ENTRIES, EXTRAS, SHAPES
from benchmarks.programs import PROGRAMS
from gemmsmith.errors import GemmsmithError, check_choice
from gemmsmith.targets import probe

STUDIES: dict[str, Callable[[Path], None]] = {
    "training": studies.training,
    "hard_inputs": hard_inputs.hard_inputs,
    "repair": hard_inputs.repair,
    "packed_weights": studies.packed_weights,
    "host_time": studies.host_time,
    "attention": attention.attention,
    "attention_unseen": attention_unseen.attention_unseen,
    "compile_attention_rivals": attention_rivals.compile_attention_rivals,
    "attention_rivals": attention_rivals.attention_rivals,
    "grouped": grouped.grouped,
    "rivals": rivals.rivals,
    "untuned": any_shape.untuned,
    **arithmetics.STUDIES,
    "layers": layers.layers,
    "shared_gpu": shared_gpu.shared_gpu,
    "short_of_memory": short_of_memory.short_of_memory,
    "unseen": any_shape.unseen,
    "boundaries": any_shape.boundaries,
    "off_shape": any_shape.off_shape,
    "landscapes": survey.landscapes,
    "search": replay.search,
}
OF_PROGRAMS = {
    "models": models.models,
    "compare": models.compare,
    "compiled": compiled.compiled,
    "model_profiles": models.model_profiles,
}
NAMES = f"By default {', '.join(SHAPES)}. Further problems: {', '.join(EXTRAS)}. Studies: {', '.join(STUDIES)}."
NAMES += " Studies that keep their folders: fused, kernelbench, calibration, calibration_as_a100."
NAMES += f" Of whole programs: {', '.join(OF_PROGRAMS)}."
PROGRAM = f"One to study, if not all of {', '.join(PROGRAMS)}. It may be repeated."


def benchmark(
    names: Annotated[list[str] | None, Argument(help=NAMES)] = None,
    out: Annotated[Path, Option(help="Where the problems' folders go. Those that are there are kept.")] = Path(
        "benchmarked"
    ),
    tuned: Annotated[Path, Option(help="Where the studies find the headline folders.")] = Path("tuned"),
    trials: Annotated[int | None, Option(help="Trials a problem, if not tune's default.")] = None,
    problems: Annotated[Path, Option(help="Where the kernelbench study finds its files.")] = Path("problems"),
    program: Annotated[list[str] | None, Option(help=PROGRAM)] = None,
) -> None:
    """Print the tables of docs/benchmarks.md. The exit status is 1 if a problem fails or misses its goal."""
    names = names or list(SHAPES)
    makers: dict[str, Callable[[Path, int | None], None]] = {
        "fused": fused.fused,
        "calibration": calibration.calibration,
        "calibration_as_a100": calibration.calibration_as_a100,
        "kernelbench": partial(kernelbench.kernelbench, problems),
    }
    try:
        for name in names:
            check_choice("benchmark", name, [*ENTRIES, *STUDIES, *makers, *OF_PROGRAMS])
        for name in program or ():
            check_choice("program", name, list(PROGRAMS))
        reached = shapes.run([name for name in names if name in ENTRIES], out, trials)
        for name in (name for name in names if name in STUDIES):
            if name != "search":
                probe.resolve("cuda")
            STUDIES[name](tuned)
        for name in (name for name in names if name in makers):
            probe.resolve("cuda")
            makers[name](out, trials)
        for name in (name for name in OF_PROGRAMS if name in names):  # the profiler last: it slows later launches
            probe.resolve("cuda")
            OF_PROGRAMS[name](program or list(PROGRAMS))
    except GemmsmithError as error:
        print(f"benchmark: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    raise typer.Exit(0 if reached else 1)


if __name__ == "__main__":
    typer.run(benchmark)
