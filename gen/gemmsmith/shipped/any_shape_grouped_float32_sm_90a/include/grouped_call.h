// What the caller of a grouped product hands over. On a GPU, stored rows start on 16-byte boundaries.
//
// Groups of rows:  C[rows of g] = A[rows of g] @ B[g], and C's rows past the last group are zeros. A is stored (m, k).
// Groups of terms: C[g] = A[:, terms of g] @ B[terms of g]. A is stored (k, m), and B (k, n).
//
// A group ends at its offset, and begins where the one before has ended. An offset that would go backwards makes an
// empty group, and one that is too great counts as the end of the operand.
#pragma once
#include <stdint.h>

struct GroupedCall {
  void *workspace, *stream;
  const float *a, *b;
  const int32_t* offsets;
  float* c;
  int64_t device, threads;  // the GPU's index, or how many of the CPU's threads to use
  int64_t groups, m, n, k;
  int64_t lda, ldb, b_step;  // elements from one stored row to the next, and from one group's B to the next
  int64_t c_down, c_across;  // from one row of C to the next, and from one column. Its matrices are m rows apart
};
