// A tile of C in plain float32.
#pragma once
#include "carrier.cuh"

namespace gemmsmith {

// Equal terms make a long float32 chain drift one way. Where k is not known beforehand, a run of this many terms is
// summed by itself and then promoted into the total. A long k is allowed more error, and needs fewer runs.
__device__ inline int run_terms(int k) { return k < 4096 ? 64 : 128; }

// A block sums kRows x kColumns outputs, each thread kThreadM x kThreadN of them in groups of 4 x 4. Unless
// kPromotes, every output is one chain of fused multiply-adds in the order of k.
template <int kRows, int kColumns, int kTerms, int kThreadM, int kThreadN, int kUnroll, bool kPromotes = false>
struct FfmaTile {
  static constexpr int kDown = kRows / kThreadM, kAcross = kColumns / kThreadN, kThreads = kDown * kAcross;
  static constexpr int kLanesAcross = kAcross < 8 ? kAcross : kDown < 4 ? 32 / kDown : 8;
  using Sums = float[kThreadM][kThreadN];

  struct alignas(16) Shared {
    float a[2][kTerms][kRows + 4], b[2][kTerms][kColumns + 4];  // padded against bank conflicts in deposit()
  };

  // Eight outputs by a warp, with the same bits. Four lanes bring four terms of each.
  struct Chains {
    float total = 0.f;
    __device__ void add(float x, float y) {
#pragma unroll
      for (int i = 0; i < 4; ++i) total = fmaf(__shfl_sync(~0u, x, i, 4), __shfl_sync(~0u, y, i, 4), total);
    }
    __device__ float sum() const { return total; }
  };

  // Where in the tile this thread's sums[i][j] lies.
  __device__ static int row(int i) {
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return (i / 4 * kDown + warp / (kAcross / kLanesAcross) * (32 / kLanesAcross) + lane / kLanesAcross) * 4 + i % 4;
  }
  __device__ static int column(int j) {
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return (j / 4 * kAcross + warp % (kAcross / kLanesAcross) * kLanesAcross + lane % kLanesAcross) * 4 + j % 4;
  }

  template <typename A, typename B>
  __device__ __forceinline__ static void sum(Shared& shared, A a, B b, int top, int left, int first_k, int terms,
                                             Sums& sums, int run_length = 0) {
    Carrier<A, kRows, kTerms, kThreads> a_carrier(a, top, first_k);
    Carrier<B, kColumns, kTerms, kThreads> b_carrier(b, left, first_k);
    a_carrier.fetch(terms), b_carrier.fetch(terms);
    float total[kThreadM][kThreadN] = {};
    const auto promote = [&] {
#pragma unroll
      for (int i = 0; i < kThreadM; ++i)
#pragma unroll
        for (int j = 0; j < kThreadN; ++j) total[i][j] += sums[i][j], sums[i][j] = terms > 0 ? 0.f : total[i][j];
    };
#pragma unroll 1
    for (int side = 0, run = 0; terms > 0; side ^= 1) {
      a_carrier.deposit(shared.a[side]), b_carrier.deposit(shared.b[side]);
      terms -= kTerms;
      a_carrier.fetch(terms), b_carrier.fetch(terms);
      __syncthreads();  // this side is full; and everyone has left the other, which is filled next
#pragma unroll kUnroll
      for (int k = 0; k < kTerms; ++k) {
        alignas(16) float x[kThreadM], y[kThreadN];
#pragma unroll
        for (int i = 0; i < kThreadM; i += 4)
          reinterpret_cast<float4&>(x[i]) = reinterpret_cast<float4&>(shared.a[side][k][row(i)]);
#pragma unroll
        for (int j = 0; j < kThreadN; j += 4)
          reinterpret_cast<float4&>(y[j]) = reinterpret_cast<float4&>(shared.b[side][k][column(j)]);
#pragma unroll
        for (int i = 0; i < kThreadM; ++i)
#pragma unroll
          for (int j = 0; j < kThreadN; ++j) sums[i][j] = fmaf(x[i], y[j], sums[i][j]);
      }
      if (kPromotes && (((run += kTerms) & (run_length - 1)) == 0 || terms <= 0)) promote();
    }
  }
};

}  // namespace gemmsmith
