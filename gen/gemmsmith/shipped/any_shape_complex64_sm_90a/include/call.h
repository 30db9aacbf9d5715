// What the caller hands over. On a GPU, every address is a multiple of 16 bytes.
#pragma once
#include <stdint.h>

constexpr int kConvention = 5;
// A failure says this if C is the addend, and some of it has been written.
[[maybe_unused]] constexpr char kOverwritten[] = "an input is partly overwritten";

struct Call {
  void *workspace;  // as many bytes as gemmsmith_workspace_bytes asks for
  const void *a, *b, *bias;  // bias may be null
  void *c, *sums;  // dense, but see extras; sums may be null, and receives C before the activation
  void *stream;  // a cudaStream_t
  int64_t device, threads;  // the GPU's index, or how many of the CPU's threads to use
  int64_t batch, m, n, k;  // batch products of (m, k) @ (k, n)
  int64_t transpose_a, transpose_b;  // A is stored (k, m); B is stored (n, k)
  int64_t shared_a, shared_b;  // one matrix serves the whole batch
  int64_t activate;  // whether to apply the activation, or to keep only a triangle
  int64_t lda, ldb;  // elements from one stored row to the next (this and all below: since version 2)
  int64_t a_step, b_step;  // and from one matrix to the next: 0 where there is only one
  int64_t symmetric;  // B is A's transpose and there is no bias, so C must equal its own transpose
  void* const *operands;  // the addresses of the epilogue's operands, in the host's memory (since version 3)
  int64_t conjugate_a, conjugate_b;  // of complex operands (this and all below: since version 4)
  void *packed_a, *packed_b;  // null, or gemmsmith_packed_bytes in which that operand stays packed
  int64_t reuse_a, reuse_b;  // an earlier call has packed it there in this layout: look for changes
  const void *b_odd;  // null, or a gated pair's odd columns, and then b has the even ones (since version 5)
  int64_t extras;  // whether all below count. They may only where gemmsmith_takes_extras is exported
  double alpha, beta;  // C = rectifier(alpha * A @ B + beta * addend + bias)
  int64_t rectifier;  // 0 for none, 1 for ReLU, 2 for GELU: its tanh approximation on a GPU, else exact
  const void *addend;  // may be null, or C itself. It and C may start at any element
  int64_t addend_step, addend_row, addend_column;  // its strides, which are 0 where it is broadcast
  int64_t c_step, ldc;  // C's strides
};
