"""The benchmark problems. Each stands for a class of shapes, and has a speed-up over torch that it should reach."""

from dataclasses import dataclass
from typing import Any

from gemmsmith.ops.matmul.problem import Problem, parse_shape


@dataclass(frozen=True)
class Entry:
    problem: Problem
    goal: float | None
    family: str | None = None
    device: str = "cuda"


def problem(a: str, b: str, **kind: Any) -> Problem:
    """A trailing T marks an operand that is used transposed."""
    return Problem(parse_shape(a.rstrip("T")), parse_shape(b.rstrip("T")), a.endswith("T"), b.endswith("T"), **kind)


SQUARE, IRREGULAR = ("4096x4096", "4096x4096"), ("8205x2949", "2949x5921")
GRAM = ("4096x8192", "4096x8192T")
HEADLINE = ("square", "irregular", "transposed", "folded")

SHAPES = {
    "square": Entry(problem(*SQUARE), 4.0),
    "irregular": Entry(problem(*IRREGULAR), 4.6),
    "transposed": Entry(problem("2048x8192", "4096x8192T"), 3.85),
    "folded": Entry(problem("16x1024x2048", "2048x768"), 3.85),
    "both_transposed": Entry(problem("8192x2048T", "4096x8192T"), 3.85),
    "batched": Entry(problem("128x512x1024", "128x1024x2048"), 3.1),
    "four_d": Entry(problem("8x256x512x256", "256x768"), 3.95),
    "short_k": Entry(problem("32768x64", "64x32768"), 2.5),
    "long_k": Entry(problem("256x524288", "524288x256"), 2.2),
    "matvec": Entry(problem("2048x1048576", "1048576x1"), 1.0),
    "few_rows": Entry(problem("16x4096", "14336x4096T"), 1.65),
    "some_rows": Entry(problem("128x4096", "4096x4096T"), 2.25),
    "medium": Entry(problem("1024x1024", "1024x1024"), 1.8),
    "small": Entry(problem("512x512", "512x512"), 1.25),
    "square_tf32": Entry(problem(*SQUARE, precision="tf32"), 1.17),
    "irregular_tf32": Entry(problem(*IRREGULAR, precision="tf32"), 4.05),
    "square_bf16": Entry(problem(*SQUARE, dtype="bfloat16"), 1.03),
    "irregular_bf16": Entry(problem(*IRREGULAR, dtype="bfloat16"), 4.3),
    "vocabulary_bf16": Entry(problem("4096x768", "50257x768T", dtype="bfloat16"), 6.0),
    "decode_bf16": Entry(problem("1x4096", "14336x4096T", dtype="bfloat16"), 1.08),
    "few_rows_fp16": Entry(problem("16x4096", "4096x4096T", dtype="float16"), 1.0),
}

# These run only when they are named.
EXTRAS = {
    "linear_gelu": Entry(problem("1024x8192", "8192x8192T", bias=True, activation="gelu"), 3.0),
    "static_rows": Entry(problem("8192x2048", "2048x2048T"), None),
    "dynamic_rows": Entry(problem("8192x2048", "2048x2048T", dynamic="m"), None),
    "square_mma": Entry(problem(*SQUARE), 2.7, "mma"),
    "square_simt": Entry(problem(*SQUARE), 0.8, "simt"),
    "irregular_simt": Entry(problem(*IRREGULAR), 0.8, "simt"),
    "symmetric": Entry(problem(*GRAM, result="symmetric"), 6.5),
    "symmetric_bf16": Entry(problem(*GRAM, dtype="bfloat16", result="symmetric"), 1.4),
    "upper": Entry(problem(*SQUARE, result="upper"), 6.5),
    "mixed": Entry(problem(*SQUARE, dtype_b="bfloat16"), 5.3),
    "logits": Entry(problem("4096x4096", "4096x32000", dtype="bfloat16", out_dtype="float32"), 0.97),
    "complex": Entry(problem(*SQUARE, dtype="complex64"), 4.0),
    "cube_cpu": Entry(problem("1024x1024", "1024x1024"), 0.5, device="cpu"),
    "ragged_cpu": Entry(problem("1001x513", "513x777"), 0.5, device="cpu"),
}
ENTRIES = SHAPES | EXTRAS
