"""Attention as a part of a fused function, and in exported files."""

import ast
import functools
import itertools
import json
import os
import re
import sys

import ninja
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from traced import assert_like_file, loaded

import gemmsmith
from attention_support import leaves, step
from gemmsmith.artifact.export import export
from gemmsmith.artifact.fusion import read_fusion
from gemmsmith.campaigns import prebuilding
from gemmsmith.fusing.attention import ON_TORCH
from gemmsmith.fusing.functions import read_function
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.reports.page import write_report
from gemmsmith.tuning import making
from gemmsmith.tuning.program_request import ProgramRequest
from problem_files import write
from support import REJECTED, arch_of, in_process

Q, K = (2, 4, 24, 16), (2, 2, 40, 16)
ONE_STEP = {"forward": 1, "gradients": 1}


def emitted(out, arch, function, *examples, **options):
    program = read_function(function, examples)
    request = ProgramRequest(program.parts[0].problem, out=out, program=program, **options)
    return making.emit(request, arch, write_report)


def assert_same_step(ours, theirs, tensors):
    """From one seed, and with the same state of the generator afterwards."""
    found = []
    for function in (ours, theirs):
        torch.manual_seed(5)
        found.append([*step(function, *tensors), torch.rand(1, device=tensors[0].device)])
    torch.testing.assert_close(*found)


def grouped(q, k, v):
    return sdpa(q, k, v, is_causal=True, scale=q.size(-1) ** -0.25, enable_gqa=True)


def padded(q, k, v):
    return sdpa(query=q, key=k, value=v, attn_mask=(k[:, :1, :, :1] > -1).mT)


def biased(q, k, v, attention_mask):
    return sdpa(q, k, v, attention_mask)


def viewed(q, k, v):
    return sdpa(q, k, v).view(-1, q.size(-1))


def changed(q, k, v):
    y = sdpa(q, k, v)
    y.view(-1).mul_(2)
    return y


CALLS = {
    grouped: ([Q, K, K], "causal attention of 2x4x24x16 on 2x2x40x16"),
    padded: ([Q] * 3, "attention of 2x4x24x16 with a padding mask"),
    biased: ([Q, Q, Q, (4, 24, 24)], "attention of 2x4x24x16 with a bias mask"),
    viewed: ([Q[1:]] * 3, "attention of 1x4x24x16"),
    changed: ([Q[1:]] * 3, "attention of 1x4x24x16"),
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_a_call_becomes_a_part_with_torchs_meaning(function, device, tmp_path):
    shapes, problem = CALLS[function]
    tensors = leaves(device, *shapes)
    folder = emitted(tmp_path, arch_of(device), function, *tensors)
    assert [str(part.problem) for part in read_fusion(folder).program.parts] == [problem]
    module = gemmsmith.load(folder)
    assert_same_step(module.fused, function, tensors)
    assert module.launches == ONE_STEP and folder.name.isidentifier()
    with torch.autocast(device), pytest.raises(ValueError, match="autocast"):
        module.fused(*tensors)


class SelfAttention(nn.Module):
    def __init__(self, need_weights=False):
        super().__init__()
        self.heads, self.need_weights = nn.MultiheadAttention(32, 2, dropout=0.25, batch_first=True), need_weights

    def forward(self, x, padding):
        return self.heads(x, x, x, key_padding_mask=padding, need_weights=self.need_weights)[0]


@pytest.mark.filterwarnings("ignore:.*general kernel")
def test_multihead_attention_in_both_modes(device, tmp_path):
    layer, (x,) = SelfAttention().to(device), leaves(device, (3, 24, 32))
    padding = torch.arange(24, device=device) >= torch.tensor([[24], [9], [17]], device=device)
    folder = emitted(tmp_path, arch_of(device), layer, x, padding)
    module, program = gemmsmith.load(folder), read_fusion(folder).program
    fused = module.bind(layer)
    module.keep_packed(layer)
    for training in (False, True):
        layer.train(training)
        module.launches.clear()
        found = []
        for function in (fused, layer):
            torch.manual_seed(5)
            y = function(x, padding)
            found.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
        torch.testing.assert_close(*found)
        assert module.launches["gradients"] == (device == "cuda" or not training)
    assert ("no dropout" in " ".join(program.all_left)) == (device == "cpu")
    with pytest.raises(ValueError, match=r"size\(0\)"):
        fused(x, padding.T.contiguous())


def test_each_multihead_attention_follows_its_own_mode(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True) for _ in range(2)))
    (x,) = leaves("cpu", (3, 24, 16))
    module = gemmsmith.load(emitted(tmp_path, "cpu", model, x))
    fused = module.bind(model)
    for modes in itertools.product((False, True), repeat=2):
        for layer, training in zip(model, modes, strict=True):
            layer.eval().self_attn.train(training)
        module.launches.clear()
        assert_same_step(fused, model, [x])
        assert module.launches["gradients"] == modes.count(False)  # the CPU's kernels have no dropout


def test_multihead_attention_whose_dropout_no_kernel_takes_is_a_part_in_eval_mode():
    layer, (x,) = nn.MultiheadAttention(12, 2, dropout=0.5), leaves("cpu", (5, 3, 12))
    program = read_function(lambda x: layer(x, x, x, need_weights=False)[0], [x])
    assert [part.problem.dropout for part in program.parts if part.noun == "attention"] == [0.0]
    assert "no multiple of 4" in " ".join(program.left)
    assert f"({ON_TORCH} if layer.training else attention_1.attention)(" in program.code


def test_multihead_attention_takes_any_tensors_whichever_examples_were_one():
    layer, (x, y) = nn.MultiheadAttention(32, 2), leaves("cpu", (5, 3, 32), (7, 3, 32))
    fused = loaded(read_function(layer, [x, x, x], {"need_weights": False}))["bind"](layer)
    for inputs in ((x, x, x), (x, y, y), (x, y, -y)):
        torch.testing.assert_close(fused(*inputs, need_weights=False), layer(*inputs, need_weights=False))


def test_multihead_attention_that_gives_weights_is_called_as_it_is():
    layer = SelfAttention(need_weights=True)
    program = read_function(lambda x, w: layer(x @ w, None), leaves("cpu", (3, 24, 32), (32, 32)))
    assert program.left == ("MultiheadAttention",)


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "cause"),
    [
        ([(1, 2, 200, 132)] * 2, torch.float32, {}, "at most 128, not 132"),
        ([Q, Q], torch.bfloat16, {}, "query is torch.bfloat16"),
        ([Q, K], torch.float32, {"dropout_p": 0.1, "enable_gqa": True}, "with grouped heads"),
        ([Q[1:]] * 2, torch.float32, {"dropout_p": 0.1}, "not 4-D"),
    ],
)
def test_what_no_kernel_takes_stays_on_torch_and_says_why(shapes, dtype, options, cause):
    q, k = (x.to(dtype) for x in leaves("cpu", *shapes))
    program = read_function(lambda q, k: sdpa(q, k, k, **options) @ q.mT, [q, k])
    (left,) = program.left
    assert [part.name for part in program.parts] == ["product_1"]
    assert left.startswith("scaled_dot_product_attention (") and cause in left
    with pytest.raises(gemmsmith.InputError, match=cause):
        read_function(lambda q, k: sdpa(q, k, k, **options), [q, k])


def test_wide_heads_alone_become_products(tmp_path):
    path = write(tmp_path, "F.scaled_dot_product_attention(A, B, C)", "2x2x8x132 2x2x9x132 2x2x9x132")
    _, program = read_problem_file(path)
    assert [part.name for part in program.parts] == ["product_1", "product_2"]
    assert_like_file(program, path)


def test_a_gpu_that_is_no_hopper_gets_the_products(tmp_path):
    write(tmp_path, "F.scaled_dot_product_attention(A @ B, A, A)", "2x4x64x32 32x32")
    for _ in range(2):  # the folder is known as this file's, and is replaced
        made = in_process("emit", "problem.py", "--arch", "sm_80", "--name", "ampere", "--family", "mma", cwd=tmp_path)
        assert made.returncode == 0, made.stderr
    folder = tmp_path / "tuned" / "ampere"
    for text in (" ".join(made.stdout.split()), (folder / "report.html").read_text()):
        assert "scaled_dot_product_attention (attention has kernels for Hopper" in text
    assert read_fusion(folder).parts == ("product_1",) and "up to date" in in_process("upgrade", folder).stdout
    exec(exported(folder), {})

    hopper = in_process("emit", "problem.py", "--family", "mma", "--json", cwd=tmp_path)
    assert list(json.loads(hopper.stdout)["parts"]) == ["product_1", "attention_1"]
    write(tmp_path, "F.scaled_dot_product_attention(A, A, A)", "2x4x64x32")
    refused = in_process("emit", "problem.py", "--arch", "sm_80", cwd=tmp_path)
    assert (refused.returncode, "Hopper and the CPU" in " ".join(refused.stderr.split())) == (2, True)


def test_fuse_tunes_it_and_the_other_commands_read_the_folder(device, tmp_path, monkeypatch):
    if device == "cpu":  # where inductor takes half a minute
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    tensors = leaves(device, Q, K, K)
    module = gemmsmith.fuse(grouped, *tensors, out=tmp_path, name="heads", trials=1, quiet=True)
    assert_same_step(module.fused, grouped, tensors)
    folder = tmp_path / "heads"
    assert "gradient of input 3" in [one.name for one in read_fusion(folder).agreements]
    assert "attention_1/gradients" in (folder / "report.html").read_text()
    answer = json.loads(in_process("reproduce", folder, "--json", "--tolerance", 0.99).stdout)
    assert [one["same_bits"] for one in answer["parts"]["attention_1"]["kernels"].values()] == [True, True]
    assert answer["measured"]["agreements"] == answer["recorded"]["agreements"]
    needed = {need.origin for need in prebuilding.folder_needs(folder, [])[1]}
    assert needed == set(map(str, folder.glob("attention_1/*.c[pu]*"))) != set()


def exported(folder):
    export(folder, folder.parent / "solution.py")
    return (folder.parent / "solution.py").read_text()


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        patch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
        yield


HEADS = ("--attention", "2x4x24x16", "2x2x40x16", "--causal")
FILE = ("F.scaled_dot_product_attention(A, B @ C, B, is_causal=True, enable_gqa=True)", "2x4x24x16 2x2x40x16 16x16")


@pytest.mark.usefixtures("builds")
def test_an_exported_folder_of_attention(device, tmp_path):
    assert in_process("emit", *HEADS, "--arch", arch_of(device), "--name", "heads", cwd=tmp_path).returncode == 0
    exec(exported(tmp_path / "tuned" / "heads"), names := {})
    theirs = functools.partial(sdpa, is_causal=True, enable_gqa=True)
    assert_same_step(names["ModelNew"](), theirs, leaves(device, Q, K, K))
    assert names["launches"] == ONE_STEP


@pytest.mark.usefixtures("builds")
def test_an_exported_problem_file_after_its_reference_in_one_dict(device, tmp_path):
    path = write(tmp_path, *FILE, prelude="attention, check, read = 1, 2, 3")
    assert in_process("emit", path, "--arch", arch_of(device), "--name", "whole", cwd=tmp_path).returncode == 0
    exec(path.read_text(), names := {})
    before = dict(names)
    exec(exported(tmp_path / "tuned" / "whole"), names)
    assert all(names[name] is value for name, value in before.items())
    q, k, weight = leaves(device, Q, K, (16, 16))
    ours = torch.compile(names["ModelNew"](), backend="aot_eager", fullgraph=True)
    assert_same_step(ours, names["Model"](), [q, k, weight.detach() / 4])
    assert names["launches"] == {"forward": 2, "gradients": 1, "grad_a": 1}


@pytest.mark.parametrize("words", [HEADS, ["problem.py"]], ids=["folder", "file"])
def test_what_the_static_check_wants(words, tmp_path):
    write(tmp_path, *FILE)
    assert in_process("emit", *words, "--name", "hopper", cwd=tmp_path).returncode == 0
    text = exported(tmp_path / "tuned" / "hopper")
    assert re.findall(REJECTED, text) == [] and "__global__" in text and "load_inline(" in text
    tree = ast.parse(text)
    assert "Attention runs only on a Hopper GPU" in ast.get_docstring(tree)
    modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}
    exec(text, {})  # finds every header
