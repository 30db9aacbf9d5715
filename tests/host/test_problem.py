import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem, parse_shape
from gemmsmith.ops.matmul.runtime.shapes import lower
from gemmsmith.ops.matmul.spec import KernelSpec


@pytest.mark.parametrize("text", ["512x384", "512X384", "512×384", "512,384", "512, 384", "(512, 384)", " 512 x 384 "])
def test_shapes_are_read_as_people_type_them(text):
    assert parse_shape(text) == (512, 384)


@pytest.mark.parametrize("text", ["", "x", "512x", "4.5x3", "4k", "1,024x512", "512**2", "9" * 5000])
def test_anything_else_is_no_shape(text):
    with pytest.raises(InputError):
        parse_shape(text)


shapes = st.lists(st.integers(1, 3), min_size=1, max_size=5).map(tuple)


@given(shapes, shapes, st.booleans())
def test_lowering_agrees_with_torch(a, b, matched):
    if matched:
        b = (*b[:-2], a[-1], b[-1]) if len(b) > 1 else a[-1:]
    try:
        expected = torch.matmul(torch.empty(a), torch.empty(b)).shape
    except RuntimeError:
        with pytest.raises(ValueError, match="sizes differ"):
            lower(a, b)
    else:
        assert lower(a, b).result == expected


def test_gradients_come_out_in_their_operands_layouts():
    problem = Problem((20, 80), (40, 80), transpose_b=True)
    assert problem.spec("forward") == KernelSpec.of(20, 40, 80, transpose_b=True)
    assert problem.spec("grad_a") == KernelSpec.of(20, 80, 40)
    assert problem.spec("grad_b") == KernelSpec.of(40, 80, 20, transpose_a=True)
    assert problem.swapped_roles == ("grad_b",)


def test_leading_sizes_fold_into_rows():
    problem = Problem((16, 10, 20), (20, 7), dynamic="m")
    assert problem.spec("forward") == KernelSpec.of(160, 7, 20, dynamic="m")
    assert problem.spec("grad_b") == KernelSpec.of(20, 7, 160, transpose_a=True, dynamic="k")


def test_a_broadcast_matrix_is_shared():
    assert Problem((5, 6), (3, 6, 7)).spec("forward") == KernelSpec.of(5, 7, 6, batch=3, shared_a=True)


def test_the_default_name_spells_out_problem_and_target():
    problem = Problem((8, 4), (6, 4), transpose_b=True, bias=True, activation="gelu-tanh")
    assert problem.default_name("sm_90a") == "mm_8x4_6x4t_float32_bias_gelu_tanh_sm_90a"
