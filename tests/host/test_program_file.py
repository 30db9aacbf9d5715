"""Problem files that hold more than one product, bias and activation."""

import re

import pytest
import torch
from torch import nn
from traced import assert_like_file, assert_same, loaded, reference_of, seeded

from gemmsmith.errors import InputError
from gemmsmith.fusing.problem_file import read_problem_file
from problem_files import write
from support import ROOT


def read_program_file(path, **options):
    return read_problem_file(path, **options)[1]


LINEAR = "self.fc = nn.Linear(k, n); "
SIZES = {"constructor": "self, k, n", "settings": "7, 6"}


@pytest.mark.parametrize(
    ("setup", "body", "left"),
    [
        (
            LINEAR + "self.norm = nn.BatchNorm1d(n, momentum=0.3)",
            "self.norm(self.fc(A) * 2).relu()",
            "BatchNorm1d relu",
        ),
        ("self.norm = nn.LayerNorm(k); " + LINEAR + "self.norm.eval()", "self.fc(self.norm(A))", "LayerNorm"),
        (LINEAR + "self.norm = nn.GroupNorm(2, n)", "self.norm(self.fc(A)).max(1).values", "GroupNorm max"),
        (LINEAR + "self.pool = nn.MaxPool1d(2)", "self.pool(self.fc(A)[:, None]).squeeze(1)", "MaxPool1d"),
        (LINEAR + "self.top = nn.Parameter(torch.tensor(0.1))", "torch.min(self.fc(A), self.top)", ""),
        (LINEAR + "self.gain = torch.rand(n)", "self.fc(A) * self.gain", ""),
        (LINEAR + "self.register_buffer('c', torch.ones(n), False)", "self.c += 1; self.fc(A) / self.c", "add"),
        (
            "self.net = nn.Sequential(nn.Linear(k, n), nn.ReLU(True), nn.Dropout(0.4), nn.Linear(n, n), nn.RReLU())",
            "self.net(A)",
            "Dropout rrelu",
        ),
        (LINEAR[:-2], "y = self.fc(A); y + torch.rand_like(y) if self.training else y.tanh()", "rand_like add"),
    ],
)
def test_models_are_alike_at_any_size(tmp_path, setup, body, left):
    path = write(tmp_path, body, "5x7", setup=setup, **SIZES)
    program = read_program_file(path)
    assert program.left == tuple(left.split())
    assert_like_file(program, path)
    assert_like_file(program, path, [3, 10], [torch.randn(2, 3)])


@pytest.mark.parametrize(
    "setup",
    [
        "nn.init.orthogonal_(self.fc.weight)",
        "nn.init.trunc_normal_(self.fc.weight, std=0.5)",
        "nn.init.trunc_normal_(self.fc.weight[1:], std=2)",
        "self.fc.weight = nn.Parameter(torch.rand(k, n).abs().T)",
        "self.fc.weight.data[0].zero_(); self.fc.bias.data.copy_(torch.linspace(0, 1, n))",
        "self.other = nn.Linear(k, n); self.fc.weight = self.other.weight",
        "self.norm = copy.deepcopy(nn.BatchNorm1d(n)); self.register_buffer('few', torch.tensor([1.0, math.inf]))",
        "x, _ = torch.rand(2, n).sort().values.unbind(); self.fc.bias = nn.Parameter(x * (torch.rand(n) > x), False)",
    ],
)
def test_any_constructor_gives_the_same_weights(tmp_path, setup):
    path = write(tmp_path, "self.fc(A).tanh()", "5x7", setup=LINEAR + setup, prelude="import copy", **SIZES)
    assert_like_file(read_program_file(path), path)


def test_arguments_that_forward_reads_are_held_to_their_values(tmp_path):
    setup = "self.fc = nn.Linear(*sizes); self.scale = scale; self.act = nn.ELU(alpha); self.drop = nn.Dropout(p)"
    parts = {"constructor": "self, sizes, scale, alpha=2.0, p=0.25", "settings": "[7, 6], 3"}
    path = write(tmp_path, "self.drop(self.act(self.fc(A) * self.scale))", "5x7", setup=setup, **parts)
    program = read_program_file(path)
    assert_like_file(program, path, [[7, 2], 3, 2.0, 0.5])
    for name, settings in {"scale=3": ([7, 6], 4), "alpha=2.0": ([7, 6], 3, 1.0)}.items():
        with pytest.raises(ValueError, match=name):
            loaded(program)["ModelNew"](*settings)


def test_the_constructor_is_carried_over_with_what_it_needs(tmp_path):
    (tmp_path / "carried_parts.py").write_text(
        "from torch.nn import *\nGAIN = 3\nclass Part(Linear):\n    'pass'\n"
        "    def forward(self, x):\n        return super().forward(x) * 2"
    )
    prelude = "from carried_parts import Part, GAIN; import carried_parts as parts, functools\n"
    prelude += "RATES = []\nfor i in range(2): RATES.append(i + parts.GAIN)\nx = HUGE = torch.rand(10**6, 10**6)\n"
    prelude += "def more(): RATES.append(0)\nmore(); torch.manual_seed(5)\n"
    setup = "torch.manual_seed(1); self.fc = Part(k, n); self.scale = 0.1 if depth > 18 else RATES[-2] * GAIN; "
    setup += "self.rates = [x.item() for x in torch.linspace(0, 1, 3)]; self.act = kind(); self.f = lambda x: -x"
    parts = {"constructor": "self, k, n, depth, kind=nn.Tanh", "settings": "[7], {'n': 6, 'depth': 12}"}
    body = "self.f(self.act(self.fc(A) * self.scale * self.rates[1]) + shift)"
    inputs = {"call": "self, A, *, shift", "inputs": "[torch.rand(5, 7)], {'shift': torch.rand(6)}"}
    path = write(tmp_path, body, setup=setup, prelude=prelude, **parts, **inputs)
    program = read_program_file(path)
    assert not re.search("HUGE|functools|seed.5|pass|carried_parts", program.code)
    kinds, x, shift = (loaded(program)["ModelNew"], reference_of(program)["Model"]), torch.rand(2, 3), torch.rand(4)
    ours, theirs = seeded(*kinds, settings=[3, 4, 18])
    torch.testing.assert_close(ours(x, shift=shift), theirs(x, shift=shift))
    for changed, cause in {(24, nn.Tanh): "self.scale=12, and it is now 0.1", (12, nn.ReLU): "self.act=Tanh"}.items():
        with pytest.raises(ValueError, match=cause):
            kinds[0](3, 4, *changed)


def test_a_long_recurrence_is_read_as_quickly_as_a_short_one(tmp_path, monkeypatch):
    steps, forward = [], nn.LSTM.forward
    monkeypatch.setattr(nn.LSTM, "forward", lambda self, x, *h: steps.append(x.size(1)) or forward(self, x, *h))
    setup = "self.lstm = nn.LSTM(7, 4, 2, batch_first=True, bidirectional=True); self.fc = nn.Linear(8, 3)"
    path = write(tmp_path, "self.fc(self.lstm(A)[0][:, -1])", "2x512x7", setup=setup)
    program = read_program_file(path)
    assert steps == [1]
    assert_like_file(program, path, inputs=[torch.randn(3, 5, 7)])


def test_a_norm_that_train_keeps_frozen_stays_frozen(tmp_path):
    path = write(tmp_path, "self.norm(self.fc(A))", "5x7", setup=LINEAR + "self.norm = nn.BatchNorm1d(n)", **SIZES)
    train = "def train(self, mode=True):\n        super().train(mode).norm.eval()\n        return self\n    def forward"
    path.write_text(path.read_text().replace("def forward", train))
    assert_like_file(read_program_file(path), path)


def test_the_example_is_two_kernels():
    program = read_program_file(ROOT / "docs" / "examples" / "gated_block.py")
    assert [part.fused for part in program.parts] == [("matmul", "matmul", "silu", "mul"), ("matmul", "add", "add")]
    assert program.left == ("LayerNorm",)


def test_a_cast_is_the_evaluators(tmp_path):
    path = write(tmp_path, "self.fc(A).sigmoid() * self.fc.bias", "5x7", setup=LINEAR, **SIZES)
    program = read_program_file(path, dtype="bfloat16")
    assert (program.parts[0].problem.dtype, program.parts[0].problem.chain.operands[0].dtype) == ("bfloat16",) * 2
    exec(path.read_text(), file := {})
    ours, theirs = (x.bfloat16() for x in seeded(loaded(program)["ModelNew"], file["Model"], settings=[7, 6]))
    reference = reference_of(program)
    assert reference["Model"](7, 6)(*reference["get_inputs"]()).dtype == torch.bfloat16
    assert_same(ours, theirs, reference["get_inputs"](), rtol=0.02, atol=0.02)
    with pytest.raises(InputError, match="--dtype float16 contradicts"):
        read_program_file(
            write(tmp_path, "A @ A", call="self, A", inputs="torch.rand(2, 2).bfloat16()"), dtype="float16"
        )


def test_huge_models_need_no_memory_and_equal_layers_share_a_part(tmp_path):
    setup = "self.layers = nn.ModuleList(nn.Linear(k, n) for _ in range(3)).cuda()"
    body = "for layer in self.layers: A = A + layer(A); A"
    path = write(tmp_path, body, "1000000x1000000", setup=setup, constructor="self, k, n", settings="10**6, 10**6")
    program = read_program_file(path)
    assert [(part.problem.b, part.calls) for part in program.parts] == [((10**6, 10**6), 3)]
    assert not re.search(r"\b(try|except|pass|global)\b", program.code)


@pytest.mark.parametrize(
    ("body", "parts", "cause"),
    [
        ("A * 2", {}, "problem.py: Model.forward holds no matrix product"),
        ("A @ B", {"shapes": "5x7 6x3"}, "(line 12, in `return A @ B`)"),
        ("A @ B * KEPT", {"prelude": "KEPT = torch.rand(3)"}, "no input, parameter or buffer"),
        ("A @ B * KEPT.add_(1)", {"prelude": "KEPT = torch.tensor(0.0)"}, "no input, parameter or buffer"),
        ("self.fc(A @ B)", {"setup": "self.fc = nn.LazyLinear(3)"}, "lazy layer"),
        ("A @ B", {"setup": "self.scale = torch.rand(1).item()"}, "line 9: RuntimeError"),
        ("A @ B * self.s", {"setup": "self.s = random.random()", "prelude": "import random"}, "self.s another value"),
    ],
)
def test_refusals_name_the_cause(tmp_path, body, parts, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read_program_file(write(tmp_path, body, **parts))
