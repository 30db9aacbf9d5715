// Sixteen rows of float32 values, spread over a warp as the tensor cores spread their sums.
//
// Of each 16 columns, the hardware gives a lane columns 2t, 2t + 1, 2t + 8 and 2t + 9, where t = lane % 4. These
// kernels call them 4t to 4t + 3, in both operands of every product, so that a lane reads and writes 16 bytes at once.
#pragma once
#include "problem.cuh"

namespace gemmsmith {

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int lane_column() { return threadIdx.x % 4 * 4; }

// Which of 16 own rows is this lane's row `r`, 0 or 1.
__device__ inline int own_row(int r) { return lane() / 4 * 2 + r; }
// The same for streamed rows. They become the scores' columns, and so are dealt out as columns are.
__device__ inline int streamed_row(int r) { return lane() / 8 * 4 + lane() / 4 % 2 + 2 * r; }

// Over the four lanes that share a row.
__device__ inline float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}
template <typename Number>
__device__ inline Number row_max(Number x) {
  x = max(x, __shfl_xor_sync(~0u, x, 1));
  return max(x, __shfl_xor_sync(~0u, x, 2));
}

// Of magnitudes, which compare as their bits do.
__device__ inline float warp_greatest(float x) { return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(x))); }

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int kColumns>
struct Fragment {
  static constexpr int kCount = kColumns / 2, kQuads = kColumns / 16;
  float x[kCount];

  // x[i] lies in the lane's row `row(i)`, and in column `column(i) + lane_column()`.
  static __device__ constexpr int row(int i) { return i / 2 % 2; }
  static __device__ constexpr int column(int i) { return i / 8 * 16 + i / 4 % 2 * 2 + i % 2; }

  // The lane's four neighbours among columns 16 * k to 16 * k + 15.
  __device__ float4 quad(int r, int k) const {
    return {x[8 * k + 2 * r], x[8 * k + 2 * r + 1], x[8 * k + 2 * r + 4], x[8 * k + 2 * r + 5]};
  }
  __device__ void set_quad(int r, int k, float4 to) {
    x[8 * k + 2 * r] = to.x, x[8 * k + 2 * r + 1] = to.y, x[8 * k + 2 * r + 4] = to.z, x[8 * k + 2 * r + 5] = to.w;
  }

  // Calls visit(value, r, i) for each x[i].
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(x[i], row(i), i);
  }

  // Combines term(value) over the lane's share of row `r`, in two chains so that neither waits for the other.
  template <typename Term, typename Combine>
  __device__ __forceinline__ float fold(int r, Term term, Combine combine) const {
    float even = term(x[2 * r]), odd = term(x[2 * r + 1]);
#pragma unroll
    for (int i = 4 + 2 * r; i < kCount; i += 4) even = combine(even, term(x[i])), odd = combine(odd, term(x[i + 1]));
    return combine(even, odd);
  }
  __device__ float greatest(int r) const { return row_max(fold(r, same, larger)); }
  __device__ float lane_peak(int r) const { return fold(r, magnitude, larger); }
  __device__ float peak(int r) const { return row_max(lane_peak(r)); }
  __device__ float lane_sum(int r) const { return fold(r, same, plus); }
  __device__ float lane_magnitude(int r) const { return fold(r, magnitude, plus); }
  __device__ float squares(int r) const { return row_sum(fold(r, square, plus)); }
  __device__ float norm(int r) const { return fast_sqrt(squares(r)); }

  // Rows of `size` values: a multiple of 4, within 16 of kColumns. The columns past them read as zeros.
  __device__ __forceinline__ void load_row(int r, const float* from, int size) {
#pragma unroll
    for (int k = 0; k < kQuads; ++k) {
      const int at = 16 * k + lane_column();
      set_quad(r, k, k < kQuads - 1 || at < size ? __ldg(reinterpret_cast<const float4*>(from + at)) : float4{});
    }
  }
  __device__ __forceinline__ void store_row(int r, float* to, int size, float factor) const {
#pragma unroll
    for (int k = 0; k < kQuads; ++k) {
      const int at = 16 * k + lane_column();
      const float4 four = quad(r, k);
      if (at < size)
        *reinterpret_cast<float4*>(to + at) = {four.x * factor, four.y * factor, four.z * factor, four.w * factor};
    }
  }
  // The same values in both rows.
  __device__ __forceinline__ void broadcast(const float* from) {
#pragma unroll
    for (int k = 0; k < kQuads; ++k) {
      const float4 four = *reinterpret_cast<const float4*>(from + 16 * k + lane_column());
      set_quad(0, k, four), set_quad(1, k, four);
    }
  }

 private:
  static __device__ float same(float a) { return a; }
  static __device__ float magnitude(float a) { return fabsf(a); }
  static __device__ float square(float a) { return a * a; }
  static __device__ float plus(float a, float b) { return a + b; }
  static __device__ float larger(float a, float b) { return fmaxf(a, b); }
};

// Rows `first` to `first` + 15 of one head, dealt out by `deal`. The last row stands in for those past the end.
template <int kColumns, typename Deal>
__device__ __forceinline__ Fragment<kColumns> load_rows(const Strided& from, int batch, int head, int first, int rows,
                                                        int size, Deal deal) {
  Fragment<kColumns> values;
#pragma unroll
  for (int r = 0; r < 2; ++r) values.load_row(r, row_of(from, batch, head, min(first + deal(r), rows - 1)), size);
  return values;
}

// Own rows, each times its factor.
template <int kColumns>
__device__ __forceinline__ void store_rows(const Strided& to, int batch, int head, int first, int rows, int size,
                                           const Fragment<kColumns>& values, float factor_0, float factor_1) {
#pragma unroll
  for (int r = 0; r < 2; ++r)
    if (const int row = first + own_row(r); row < rows)
      values.store_row(r, row_of(to, batch, head, row), size, r ? factor_1 : factor_0);
}

}  // namespace gemmsmith
