from dataclasses import replace

import pytest

from gemmsmith.campaigns import table
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem

CLEAN = "name,a,b,transpose_b,dtype,note\nup,64x32,48x32,1,float32,x\n,8x4x16,16x2,0,bfloat16,\n"
EXPECTED = [
    ("up", Problem((64, 32), (48, 32), transpose_b=True)),
    (None, Problem((8, 4, 16), (16, 2), dtype="bfloat16")),
]


def table_of(tmp_path, content, *flags):
    path = tmp_path / "shapes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.read_table(path, *flags)


def read(tmp_path, content):
    return [(row.name, row.problem) for row in table_of(tmp_path, content).rows]


def meanings(tmp_path, content, *flags):
    rows = table_of(tmp_path, content, *flags).rows
    bare = [row.problem and replace(row.problem, bias=False) for row in rows]
    pairs = zip(rows, bare, strict=True)
    return [" ".join([str(row.problem), *one.kind_flags()]) if one else row.obstacle for row, one in pairs]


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
        CLEAN.replace("transpose_b", "trans_b").replace(",1,", ",T,").replace(",0,", ",N,"),
        CLEAN.replace("transpose_b", "B transposed").replace("bfloat16", "bf16"),
        CLEAN.replace("64x32,48x32", "(64,32),[48, 32]").replace("8x4x16", "torch.Size([8, 4, 16])"),
        CLEAN + "\ufeff" + CLEAN,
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
        ("a,b,note,owner\n64,64,64,32\n", "row 2: a is 64, maybe cut at a comma"),
        ("a,b,note\n8x4,4,16\n", "row 2: b is 4, maybe cut at a comma"),
        ("a,b\n4x4,(4\n", "row 2: .* its brackets do not match"),
        ("a,b,activation\n4x4,4x4,mish\n", "row 2: unknown activation 'mish'"),
        ("a,b,trans_b,transpose_b\n4x4,4x4,1,0\n", "row 1: there are two columns transpose_b"),
        (b"PK\3\4\xff", "is a workbook"),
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


def test_a_layer_is_read_with_its_bias_and_activation(tmp_path):
    content = (
        "a,b,transpose_b,bias,activation,dynamic rows\n8x32,48x32,1,1,gelu,\n8x4,4x2,0,no,GELU_tanh,1\n4,4,,,none,"
    )
    assert [problem for _, problem in read(tmp_path, content)] == [
        Problem((8, 32), (48, 32), transpose_b=True, bias=True, activation="gelu"),
        Problem((8, 4), (4, 2), activation="gelu-tanh", dynamic="m"),
        Problem((4,), (4,)),
    ]


def test_columns_that_are_not_understood_are_named(tmp_path):
    found = table_of(tmp_path, "a,b,flipped,owner,\n(64,64),(64,32),1,,x")
    assert [row.problem for row in found.rows] == [Problem((64, 64), (64, 32))]
    assert found.notes == ["columns that were not understood, and are ignored: 'flipped', 'owner', number 5"]


TUNABLEOP = """Validator,PT_VERSION,2.9.1
GemmTunableOp_float_TN,tn_5_3_7_ld_7_7_5,Gemm_Rocblas_1,0.01,BLAS_PARAMS: - { function: matmul, M: 5, N: 3 }
GemmTunableOp_tf32_NT,nt_7_5_3_ld_7_5_7
GemmAndBiasTunableOp_Half_TN,tn_6_2_4_ld_4_6_6,Default
GemmStridedBatchedTunableOp_BFloat16_NN,nn_4_2_6_B_3_ld_4_6_4
GemmTunableOp_float_TT,tt_7_3_5,Default,inf
GemmTunableOp_float_TN,tn_5_3_7_ld_7_7_5
GemmTunableOp_c10::complex<float>_NN,nn_2_2_2_ld_2_2_2
GemmTunableOp_c10::complex<double>_NN,nn_2_2_2_ld_2_2_2
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_16_16_16_ld_16_16_16_rw_0_bias_None
GemmTunableOp_float_NN,nn_7_3"""


def test_tunableop_rows_are_column_major(tmp_path):
    assert meanings(tmp_path, TUNABLEOP) == [
        "3x7 @ (5x7).T",
        "(3x5).T @ 3x7 --precision tf32",
        "2x4 @ (6x4).T + bias --dtype float16",
        "3x2x6 @ 3x6x4 --dtype bfloat16",
        "(5x3).T @ (7x5).T",
        "2x2 @ 2x2 --dtype complex64",
        "there are no kernels for complex128",
        "there are no kernels for scaled FP8 products",
        "it is not a whole row for mm, addmm or bmm",
    ]
    assert meanings(tmp_path, TUNABLEOP.replace(",", ";")) == meanings(tmp_path, TUNABLEOP)
    (padded,) = table_of(tmp_path, TUNABLEOP).notes  # 6 is one of the sizes, but not A's row length
    assert padded.startswith("row 4: A is a padded view, with a row stride of 6 for 4")


def test_a_table_of_sizes_is_read_as_linear_layers(tmp_path):
    assert meanings(tmp_path, "B,M,N,K\n3, 2, 4, 6\n1, 2, 4, 6.0", "bfloat16") == [
        "3x2x6 @ (3x4x6).T --dtype bfloat16",
        "2x6 @ (4x6).T --dtype bfloat16",
    ]
    assert meanings(tmp_path, "k;n;m;transA;transB\n6;4;2;T;N") == ["(6x2).T @ 6x4"]
    rows = [
        "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,us",
        "2,4,6,True,torch.bfloat16,torch.bfloat16,False,False,1.5",
        "2,4,6,False,torch.bfloat16,torch.float32,False,False,1.5",
        "2,4,6,False,torch.float16,torch.float16,False,True,1.5",
        "2,4,4.096,False,torch.float16,torch.float16,False,False,1.5",
    ]
    assert meanings(tmp_path, "\n".join(rows)) == [
        "2x6 @ (4x6).T + bias --dtype bfloat16",
        "2x6 @ (4x6).T --dtype bfloat16 --out-dtype float32",
        "there are no kernels for quantised or shuffled operands (bpreshuffle)",
        "K is '4.096', which is not a whole number",
    ]
    assert "B is N x K" in table_of(tmp_path, "M,N,K\n2,4,6").notes[0]


def test_each_operand_and_the_result_may_have_a_dtype_of_its_own(tmp_path):
    rows = "a,b,dtype,dtype-a,dtype_b,out_dtype\n2x6,6x4,,,bf16\n2x6,6x4,fp16,,,fp32\n2x6,6x4,fp16,tf32,,fp16"
    assert meanings(tmp_path, rows) == [
        "2x6 @ 6x4 --dtype-a float32 --dtype-b bfloat16",
        "2x6 @ 6x4 --dtype float16 --out-dtype float32",
        "2x6 @ 6x4 --dtype-a float32 --dtype-b float16 --out-dtype float16 --precision tf32",
    ]
    with pytest.raises(InputError, match="row 5: there are no kernels for float16 x bfloat16"):
        table_of(tmp_path, rows + "\n2x6,6x4,,fp16,bf16")


def test_the_cutlass_profilers_products_are_read_once(tmp_path):
    rows = [
        "Provider,OperationKind,Operation,m,n,k,A,B,C,beta,batch_count",
        "CUTLASS,gemm,one,2,4,6,f32:row,f32:column,f32:column,0,1",
        "CUTLASS,gemm,two,2,4,6,f32:row,f32:column,f32:column,0,1",
        "CUTLASS,gemm,one,2,4,6,bf16:column,bf16:row,bf16:row,0,3",
        "CUTLASS,gemm,one,2,4,6,tf32:row,tf32:row,f32:row,0,1",
        "CUTLASS,gemm,one,2,4,6,f32:row,f32:row,f32:row,1,1",
        "CUTLASS,gemm,one,2,4,6,s8:row,s8:column,s32:row,0,1",
        "CUTLASS,gemm,one,2,4,6,f16:row,f16:row,f32:row,0,1",
        "CUTLASS,gemm,one,2,4,6,cf32:row,cf32:row,cf32:row,0,1",
        "CUTLASS,gemm,one,2,4,6,f16:row,s8:row,f16:row,0,1",
        "CUTLASS,spgemm,one,2,4,6,f16:row,f16:row,f16:row,0,1",
    ]
    assert meanings(tmp_path, "\n".join(rows)) == [
        "2x6 @ (4x6).T",
        "(3x6x2).T @ 3x6x4 --dtype bfloat16",
        "2x6 @ 6x4 --precision tf32",
        "beta is 1, which adds a whole matrix",
        "there are no kernels for s8",
        "2x6 @ 6x4 --dtype float16 --out-dtype float32",
        "2x6 @ 6x4 --dtype complex64",
        "there are no kernels for s8",
        "it is a spgemm, not a gemm",
    ]


ROCBLAS = """Query device success: there are 1 devices
transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us
T,N,5,3,7,1,7,0,7,5, 1.5, 4.2
N,T,7,5,3,1,128,0,5,7, 1.5, 4.2
N,N,7,5,3,1,7,1,3,7, 1.5, 4.2
N,N,7,5,3,1,3,0,5,5, 1.5, 4.2
maxGridDimX 2147483647, sharedMemPerBlock 65.5 KB, warpSize 64
transA,transB,M,N,K,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,batch_count,rocblas-Gflops,us
C,T,4,2,6,(1,0),6,24,(0: 0),2,12,4,8,3, 1.5, 4.2
transA,M,N,alpha,lda,incx,beta,incy,rocblas-Gflops,rocblas-GB/s,us
N,9,9,1,9,1,0,1, 1.5, 2.5, 4.2
"""


def test_rocblas_bench_rows_are_column_major(tmp_path):
    assert meanings(tmp_path, ROCBLAS, "bfloat16") == [
        "3x7 @ (5x7).T --dtype bfloat16",
        "(3x5).T @ 3x7 --dtype bfloat16",
        "beta is 1, which adds a whole matrix",
        "lda is 3, and a column-major call needs 7. If the sizes are row-major, remove lda, ldb and ldc",
        "(3x6x2).T @ (3x4x6).T --dtype bfloat16",
        "it is no gemm, or lacks one of the columns transA, transB, M, N and K",
    ]
    notes = table_of(tmp_path, ROCBLAS).notes
    assert "column-major" in notes[0] and "float32 is assumed" in notes[1]
    assert notes[2].startswith("row 4: B is a padded view, with a row stride of 128 for 7")


def hipblaslt(types="f32_r,f32_r,f32_r,f32_r,f32_r", epilogue="0,none,0", start="[0]:"):
    header = "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,beta,ldb,ldc,ldd"
    header += ",a_type,b_type,c_type,d_type,compute_type,scaleA,activation_type,bias_vector,hipblaslt-Gflops,us"
    row = f"    T,N,0,1,5,3,7,1,7,0,7,5,5,{types},{epilogue},1.5,4.2"
    return f"Is supported 1 / Total solutions: 1\n{start}{header}\n{row}\n    --Solution index: 31\n"


def test_hipblaslt_bench_gives_types_and_epilogues(tmp_path):
    runs = {
        hipblaslt(): "3x7 @ (5x7).T",
        hipblaslt("f32_r,f32_r,f32_r,f32_r,xf32_r", start="[1]"): "3x7 @ (5x7).T --precision tf32",
        hipblaslt("bf16_r,f32_r,f32_r,f32_r,f32_r"): "3x7 @ (5x7).T --dtype-a float32 --dtype-b bfloat16",
        hipblaslt("f16_r,f16_r,f16_r,f32_r,f32_r"): "3x7 @ (5x7).T --dtype float16 --out-dtype float32",
        hipblaslt("f32_c,f32_c,f32_c,f32_c,f32_c"): "3x7 @ (5x7).T --dtype complex64",
        hipblaslt(epilogue="0,gelu,1"): "gelu-tanh(3x7 @ (5x7).T + bias) --activation gelu-tanh",
        hipblaslt(epilogue="1,none,0"): "there are no kernels for scaleA=1",
    }
    assert meanings(tmp_path, "".join(runs)) == list(runs.values())
    assert len(table_of(tmp_path, "".join(runs)).notes) == 1


@pytest.mark.parametrize(
    ("content", "meaning"),
    [
        (hipblaslt("f64_r,f64_r,f64_r,f64_r,f64_r"), "there are no kernels for float64"),
        (hipblaslt("f8_r,f8_r,f16_r,f16_r,f32_r"), "there are no kernels for f8_r"),
        (hipblaslt("f32_r,f32_r,f32_r,f32_r,f32_bf16_r"), "there are no kernels that round float32 operands"),
        (hipblaslt().partition(",f32_r")[0], "it has 13 cells, and its header has 23"),
        ("TRANSA;TRANSB;m;n;k;LDA;LDB;d_type\nn;t;5;3;7;5;3;fp16_r", "(7x3).T @ 7x5 --dtype float16"),
        ("M,N,K,dtype\n3,5,7,CUDA_R_16BF", "3x7 @ (5x7).T --dtype bfloat16"),
        ("M,N,K,alpha\n3,5,7,0.5", "alpha is 0.5"),
    ],
)
def test_other_spellings_and_what_no_kernel_takes(tmp_path, content, meaning):
    (found,) = meanings(tmp_path, content)
    assert found.startswith(meaning)


def test_each_row_of_joined_files_goes_by_its_own_header(tmp_path):
    assert meanings(tmp_path, "M,N,K\n2,4,6\nK,N,M\n3,5,7\nM,N,K\n1,2,3") == [
        "2x6 @ (4x6).T",
        "7x3 @ (5x3).T",
        "1x3 @ (2x3).T",
    ]


def test_tunableop_rows_below_another_tools_are_not_lost(tmp_path):
    bench = "transA,transB,m,n,k,a_type,compute_type\nT,N,40,24,56,f32_r,f32_r\n"
    assert meanings(tmp_path, bench + "GemmTunableOp_float_NN,nn_4_2_6") == ["24x56 @ (40x56).T", "2x6 @ 6x4"]
