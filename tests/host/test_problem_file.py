"""Problem files: what is read from them, and that ModelNew is the same function as Model."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.ops.matmul.problem import Problem
from problem_files import assert_alike, both, write
from support import ROOT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("square", Problem((4096, 4096), (4096, 4096))),
        ("irregular", Problem((8205, 2949), (2949, 5921))),
        ("transposed", Problem((2048, 8192), (4096, 8192), transpose_b=True)),
        ("folded", Problem((16, 1024, 2048), (2048, 768))),
        ("linear_gelu", Problem((1024, 8192), (8192, 8192), transpose_b=True, bias=True, activation="gelu")),
    ],
)
def test_examples(name, expected):
    assert read_problem_file(ROOT / "docs" / "examples" / f"{name}.py")[0] == expected


@pytest.mark.parametrize(
    ("body", "shapes", "expected"),
    [
        ("A.matmul(B)", "5x7 7x3", "5x7 @ 7x3"),
        ("torch.linalg.matmul(B, A)", "7x3 5x7", "5x7 @ 7x3"),
        ("B @ A", "4x4 4x4", "4x4 @ 4x4"),
        ("A.T @ B", "4x4 4x4", "(4x4).T @ 4x4"),
        ("A.T.T @ B.t().contiguous()", "5x7 3x7", "5x7 @ (3x7).T"),
        ("torch.mm(A.transpose(0, 1), B.permute(1, 0))", "7x5 3x7", "(7x5).T @ (3x7).T"),
        ("(B @ A).T.contiguous()", "7x3 5x7", "5x7 @ 7x3"),
        ("A @ A.mT", "5x7", "5x7 @ (5x7).T"),
        ("torch.bmm(A, B.swapaxes(-1, -2))", "2x5x7 2x3x7", "2x5x7 @ (2x3x7).T"),
        ("torch.bmm(A, B.unsqueeze(0).expand(2, -1, -1))", "2x5x7 7x3", "2x5x7 @ 1x7x3"),
        ("A.movedim(1, 2) @ B", "2x5x4x7 4x7x3", "2x4x5x7 @ 4x7x3"),
        ("A @ B", "2x1x5x7 4x7x3", "2x1x5x7 @ 4x7x3"),
        ("torch.mv(A, B)", "5x7 7", "5x7 @ 7"),
        ("torch.dot(A, B)", "7 7", "7 @ 7"),
        ("(A @ B.unsqueeze(1)).squeeze(1)", "5x7 7", "5x7 @ 7x1"),
        ("torch.outer(A, B)", "5 3", "5x1 @ 1x3"),
        ("torch.inner(A, B)", "5x7 3x7", "5x7 @ (3x7).T"),
        ("torch.tensordot(A, B, dims=2)", "5x2x7 2x7x3", "5x14 @ 14x3"),
        ("torch.einsum('bijl,lk->bijk', A, B)", "2x4x5x7 7x3", "2x4x5x7 @ 7x3"),
        ("torch.einsum('nk,mk->mn', A, B)", "3x7 5x7", "5x7 @ (3x7).T"),
        ("torch.einsum('... i k, ... j k', A, B)", "2x4x5x7 4x3x7", "4x10x7 @ (4x3x7).T"),
        ("torch.einsum(A, [0, 1], B, [1, 2])", "5x7 7x3", "5x7 @ 7x3"),
        ("(A.view(-1, A.size(-1)) @ B).view(*A.shape[:2], -1)", "2x5x7 7x3", "10x7 @ 7x3"),
        ("A.flatten(1).float() @ B.to(A.device).clone()", "5x2x7 14x3", "5x14 @ 14x3"),
        ("torch.addmm(C, A, B)", "5x7 7x3 3", "5x7 @ 7x3 + bias"),
        ("(C + A @ B).relu_()", "5x7 7x3 1x3", "relu(5x7 @ 7x3 + bias)"),
        ("y = A @ B; y += C; y * torch.sigmoid(y)", "5x7 7x3 3", "silu(5x7 @ 7x3 + bias)"),
        ("F.gelu(F.linear(A, B, C), approximate='tanh')", "2x5x7 3x7 3", "gelu-tanh(2x5x7 @ (3x7).T + bias)"),
    ],
)
def test_spellings(tmp_path, body, shapes, expected):
    problem, reference, model_new = both(write(tmp_path, body, shapes))
    assert str(problem) == expected
    assert_alike(reference, model_new)


@st.composite
def equations(draw):
    """Each letter is in both operands and perhaps the result, or in one operand and the result."""
    places = [*draw(st.lists(st.sampled_from(["ab", "abc", "ac", "bc"]), max_size=5)), "ab"]
    sizes = {letter: draw(st.integers(1, 3)) for letter in "ijklmn"}
    a, b, c = (
        "".join(draw(st.permutations([x for x, at in zip(sizes, places, strict=False) if side in at])))
        for side in "abc"
    )
    return f"{a},{b}->{c}", " ".join("x".join(str(sizes[x]) for x in side) for side in (a, b))


@settings(max_examples=40)
@given(equations())
def test_any_einsum_of_two_holds_at_other_sizes_too(tmp_path_factory, case):
    equation, shapes = case
    _, reference, model_new = both(write(tmp_path_factory.getbasetemp(), f"torch.einsum({equation!r}, A, B)", shapes))
    assert_alike(reference, model_new)
    assert_alike(
        reference, model_new, inputs=[torch.randn([n + 1 for n in x.shape]) for x in reference["get_inputs"]()]
    )


def test_reshapes_hold_at_other_sizes(tmp_path):
    _, reference, model_new = both(write(tmp_path, "(A.reshape(-1, 7) @ B).reshape(*A.shape[:2], -1)", "1x5x7 7x3"))
    assert_alike(reference, model_new, inputs=[torch.randn(4, 2, 7), torch.randn(7, 6)])


@pytest.mark.parametrize(
    ("setup", "body", "expected"),
    [
        ("self.fc = nn.Linear(k, n)", "self.fc(A)", "5x7 @ (3x7).T + bias"),
        ("self.fc = nn.Linear(k, n, bias=False)", "self.fc(A)", "5x7 @ (3x7).T"),
        ("self.net = nn.Sequential(nn.Linear(k, n), nn.SiLU(True))", "self.net(A)", "silu(5x7 @ (3x7).T + bias)"),
        ("self.spare = nn.Linear(n, n); self.fc = nn.Linear(k, n)", "self.fc(A).relu()", "relu(5x7 @ (3x7).T + bias)"),
        (
            "self.b = nn.Parameter(torch.rand(n)); self.fc = nn.Linear(k, n, False); nn.init.normal_(self.fc.weight)",
            "F.gelu(self.fc(A) + self.b)",
            "gelu(5x7 @ (3x7).T + bias)",
        ),
        ("self.w = nn.Parameter(torch.randn(k, n) * 0.02 + 1)", "A @ self.w", "5x7 @ 7x3"),
        ("self.w = nn.Parameter(torch.Tensor(k, n)); nn.init.uniform_(self.w, -1, 1)", "A @ self.w", "5x7 @ 7x3"),
        ("self.w = nn.Parameter(torch.ones(n, k), requires_grad=False)", "self.w @ A.T", "3x7 @ (5x7).T"),
        ("self.register_buffer('a b', torch.full((n, k), 0.5))", "F.linear(A, getattr(self, 'a b'))", "5x7 @ (3x7).T"),
    ],
)
def test_weights(tmp_path, setup, body, expected):
    path = write(tmp_path, body, "5x7", setup=setup, constructor="self, k, n", settings="7, 3")
    problem, reference, model_new = both(path)
    assert str(problem) == expected
    assert_alike(reference, model_new)
    assert_alike(reference, model_new, settings=[4, 6], inputs=[torch.randn(2, 4)])


def test_equal_sizes_are_told_apart(tmp_path):
    path = write(
        tmp_path, "self.fc(A)", "5x7", setup="self.fc = nn.Linear(k, n)", constructor="self, n, k", settings="7, 7"
    )
    _, reference, model_new = both(path)
    assert_alike(reference, model_new, settings=[2, 4], inputs=[torch.randn(3, 4)])


def test_arguments_that_change_the_function_are_held_to_their_values(tmp_path):
    path = write(
        tmp_path,
        "y = (A.T if flip else A) @ self.w; y.relu() if self.clip else y",
        call="self, A, *, flip=False",
        inputs="torch.randn(5, 7)",
        constructor='self, k: int, unused, /, clip=1, *rest, note=\'a"""\\n#\'',
        settings="7, 2",
        setup="self.clip = clip; self.w = nn.Parameter(torch.randn(k, 3) / math.sqrt(k))",
    )
    _, reference, model_new = both(path)
    assert_alike(reference, model_new, settings=[7, 99])
    assert_alike(reference, model_new, settings=[8, 2], inputs=[torch.randn(2, 8)])
    for name, call in {
        "clip=1": lambda: model_new(7, 2, clip=0),
        "flip=False": lambda: model_new(7, 2)(torch.randn(7, 7), flip=True),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()
    assert inspect.signature(model_new).parameters["note"].default == 'a"""\n#'


def test_inputs_in_a_list_and_in_another_layout(tmp_path):
    path = write(tmp_path, "xs[1] @ xs[0]", call="self, *xs", inputs="torch.randn(3, 7).T, torch.randn(5, 7)")
    problem, reference, model_new = both(path)
    assert str(problem) == "5x7 @ (3x7).T"
    assert_alike(reference, model_new)


@pytest.mark.parametrize(
    "made",
    [
        "torch.randn(N, N).cuda()",
        "torch.rand(N, N).to('cuda:1')",
        "torch.rand(N, N).to(torch.device('cuda'), non_blocking=True)",
        "torch.ones(N, N, device='cuda').triu()",
        "torch.empty(N, N, device=0).normal_().cpu().pin_memory()",
        "KEPT + KEPT.T",
    ],
)
def test_huge_inputs_need_no_memory_and_no_gpu(tmp_path, made):
    path = write(tmp_path, "A.cuda() @ B", inputs=f"{made}, {made}", prelude="N = 10**6; KEPT = torch.rand(N, N)")
    assert read_problem_file(path)[0] == Problem((10**6, 10**6), (10**6, 10**6))


@pytest.mark.parametrize(
    "layer", ["nn.Linear(7, 3, device='cuda').half()", "nn.Linear(7, 3, dtype=torch.half).to('cuda')"]
)
def test_weights_are_drawn_where_and_as_model_draws_them(tmp_path, layer):
    path = write(tmp_path, "self.fc(A)", "5x7", inputs="torch.rand(5, 7).half()", setup=f"self.fc = {layer}")
    problem, model = read_problem_file(path)
    assert problem.dtype == "float16" and layer in model.code


def test_a_choice_by_size_and_a_hook_are_noticed(tmp_path):
    path = write(tmp_path, "self.fc(A) if A.size(0) > 4 else A", "5x7", setup="self.fc = nn.Linear(7, 3)")
    model = both(path)[2]()
    with pytest.raises(ValueError, match=r"A.size\(0\) > 4"):
        model(torch.randn(2, 7))
    model.fc.register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match=r"self.fc=Linear, and it is now .*hook"):
        model(torch.randn(5, 7))
