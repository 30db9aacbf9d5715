import pytest

from gemmsmith.campaigns import table
from gemmsmith.errors import InputError
from gemmsmith.spec.problem import Problem

CLEAN = "name,a,b,transpose_b,dtype,note\nup,64x32,48x32,1,float32,x\n,8x4x16,16x2,0,bfloat16,\n"
EXPECTED = [
    ("up", Problem((64, 32), (48, 32), transpose_b=True)),
    (None, Problem((8, 4, 16), (16, 2), dtype="bfloat16")),
]


def read(tmp_path, content):
    path = tmp_path / "shapes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.read_table(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";").replace("64x32", "64,32"),
        "Shapes, of our model,,,\n\n" + CLEAN.replace("\n", "\n,,,,,\n"),
        CLEAN.replace("name,a,b,transpose_b,dtype", "Name,A,B,Transpose B,DTYPE").replace("float32", "Float32"),
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,"),
        CLEAN.replace(",1,", ",1.0,").replace(",0,", ",0E+00,"),
        "\n".join('"' + line.replace(",", '";"') + '"' for line in CLEAN.splitlines()),
        CLEAN.replace("64x32", '"64,32"').replace("48x32", "48×32"),
        CLEAN.replace("\n", ",,\n") + "up,64x32,48x32,1,float32,again",
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row names the columns a and b"),
        ("a,b\n", "no rows below"),
        ("title\n\na,b\n4x4,4x4\n4x5,4x4\n", "row 5: inner sizes differ"),
        ("a,b\n4x4\n", "row 2: the column b is empty"),
        ("a,b\n4,4,4,4\n", "row 2: it has more cells"),
        ("a,b,transpose_a\n4x4,4x4,WAHR\n", "row 2: transpose_a is 'WAHR'"),
        ("a,b,dtype\n4x4,4x4,int8\n", "row 2: unknown dtype"),
        ("a,b,name\n4x4,4x4,../up\n", "row 2: the name '../up' is a path"),
        ("a,b,name\n4x4,4x4,x\n8x8,8x8,x\n", "row 3: the name x is taken by row 2"),
        ("a,b,A\n4x4,4x4,8x4\n", "row 1: there are two columns a"),
        ('a,b,note\n4x4,4x4,"big\n8x8,8x8,\n', "row 2 has a stray quotation mark"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        (CLEAN.replace("8x4", "8×4").encode("cp1252"), "line 3: this is not UTF-8"),
        pytest.param("a,b\n" + "4x4,4x4\n" * 200_000, "larger than the limit", id="large"),
    ],
)
def test_a_bad_file_gets_the_row_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)
