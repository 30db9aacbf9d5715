"""The elementwise operators that a kernel can apply. torch's decompositions bring all others down to these."""

MATH = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
CASTS = {
    "to_float32": "float({0})",
    "to_bool": "bool({0})",
    "to_float16": "to_half({0})",
    "to_bfloat16": "to_brain({0})",
}

# By the name in torch.ops.aten: the same in C++, on floats and bools, with torch's behaviour at Inf and NaN.
OPERATORS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (SIGNS | TESTS).items()},
    **{name: f"{name}f({{0}})" for name in (*MATH.split(), "floor", "ceil", "trunc")},
    **{name: f"{name}f({{0}}, {{1}})" for name in ("pow", "atan2", "hypot", "fmod", "fmax", "fmin", "copysign")},
    **CASTS,
    "abs": "fabsf({0})",
    "neg": "-{0}",
    "remainder": "floored_remainder({0}, {1})",
    "round": "rintf({0})",
    "sign": "float(({0} > 0.f) - ({0} < 0.f))",
    "signbit": "copysignf(1.f, {0}) < 0.f",
    "reciprocal": "1.f / {0}",
    "rsqrt": "1.f / sqrtf({0})",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "where": "{0} ? {1} : {2}",
    "isnan": "{0} != {0}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "!{0} != !{1}",
    "logical_not": "!{0}",
    "sigmoid": "1.f / (1.f + expf(-{0}))",
    "silu": "{0} / (1.f + expf(-{0}))",
    "relu": "{0} < 0.f ? 0.f : {0}",
    "gelu": "0.5f * {0} * one_plus_erf({0} * 0.70710678f)",
}

# Where the result has 16 bits, a GPU's own approximations are ample, at a third of the instructions.
APPROXIMATIONS = {"sigmoid": "__fdividef(1.f, 1.f + __expf(-{0}))", "silu": "__fdividef({0}, 1.f + __expf(-{0}))"}

# About how many instructions a GPU takes, where that is more than one.
INSTRUCTIONS = dict.fromkeys((*MATH.split(), "sigmoid", "silu", "gelu", "gelu_tanh", "atan2", "hypot"), 16)
INSTRUCTIONS |= dict.fromkeys(("div", "reciprocal", "rsqrt", "sqrt", "exp", "exp2"), 8)
INSTRUCTIONS |= dict.fromkeys(("pow", "sin", "cos", "tan", "fmod", "remainder"), 40)


def arity(operator: str) -> int:
    return sum(f"{{{index}}}" in OPERATORS[operator] for index in range(3))
