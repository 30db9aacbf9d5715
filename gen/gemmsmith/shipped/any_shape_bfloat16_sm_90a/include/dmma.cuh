// A tile of C on an H100's float64 tensor cores. They have FFMA's peak rate, and come closer to it, since one
// instruction does the work of sixteen.
#pragma once
#include "carrier.cuh"
#include "ptx.cuh"

namespace gemmsmith {

// Four warps sum kRows x kColumns outputs. Each is one chain of float64 additions of exact products, in the order of k.
template <int kRows, int kColumns>
struct DmmaTile {
  static constexpr int kThreads = 128, kTerms = 16;
  static constexpr int kWarpsDown = kRows > kColumns ? 4 : 1, kWarpsAcross = 4 / kWarpsDown;
  static constexpr int kThreadM = kRows / kWarpsDown / 8, kThreadN = kColumns / kWarpsAcross / 4;
  static constexpr int kRowsAtOnce = kThreadM < 4 ? kThreadM : 4;
  using Sums = double[kThreadM][kThreadN];

  // Neither four terms in a row, which a warp reads, nor every fourth, which it deposits, meet in a bank.
  template <int kLines>
  struct Terms {
    float values[kTerms * (kLines + 10)];
    __device__ float* operator[](unsigned term) { return values + term * (kLines + 8) + term / 4 * 8; }
  };
  struct alignas(16) Shared {
    Terms<kRows> a[2];
    Terms<kColumns> b[2];
  };

  // Eight outputs by a warp, with the same bits: the diagonal of an 8 x 8 product. Four lanes bring four terms of each.
  struct Chains {
    double sums[2] = {};
    __device__ void add(float x, float y) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(sums[0]), "+d"(sums[1]) : "d"(double(x)), "d"(double(y)));
    }
    __device__ float sum() const { return __shfl_sync(~0u, float(lane() / 4 % 2 ? sums[1] : sums[0]), lane() / 8, 4); }
  };

  // Where in the tile this thread's sums[i][j] lies. Lines are dealt out so that a lane loads neighbours.
  __device__ static int row(int i) {
    return warp() / kWarpsAcross * 8 * kThreadM + (i / kRowsAtOnce * 8 + lane() / 4) * kRowsAtOnce + i % kRowsAtOnce;
  }
  __device__ static int column(int j) {
    return first_column() + j / 8 * 32 + 4 * quad_of(lane() % 4 * 2 + j / 4 % 2) + j % 4;
  }

  template <typename A, typename B>
  __device__ __forceinline__ static void sum(Shared& shared, A a, B b, int top, int left, int first_k, int terms,
                                             Sums& sums) {
    Carrier<A, kRows, kTerms, kThreads> a_carrier(a, top, first_k);
    Carrier<B, kColumns, kTerms, kThreads> b_carrier(b, left, first_k);
    a_carrier.fetch(terms), b_carrier.fetch(terms);
    const auto fill = [&](int side, int terms_after) {
      a_carrier.deposit(shared.a[side]), b_carrier.deposit(shared.b[side]);
      a_carrier.fetch(terms_after), b_carrier.fetch(terms_after);
    };
    fill(0, terms - kTerms);
    const int term = threadIdx.x % 4, my_row = row(0), my_column = first_column() + 4 * quad_of(lane() / 4);
    // The loop ends with the loads, or the compiler would put them off until just before their use.
#pragma unroll 1
    for (int side = 0; terms > 0; terms -= kTerms) {
      __syncthreads();  // this side is full; and everyone has left the other, which is filled next
#pragma unroll
      for (int k = 0; k < kTerms; k += 4)
        add_four_terms(shared.a[side][k + term] + my_row, shared.b[side][k + term] + my_column, sums);
      fill(side ^= 1, terms - 2 * kTerms);
    }
  }

 private:
  // Worked out afresh, so that no address of the store takes a register while the tile is summed.
  __device__ static unsigned warp() { return in_place(threadIdx.x) / 32; }
  __device__ static unsigned lane() { return in_place(threadIdx.x) % 32; }
  __device__ static int first_column() { return warp() % kWarpsAcross * 4 * kThreadN; }
  // Which four of 32 columns stand behind each of the instruction's eight: loads then meet in no bank, and four lanes
  // store 64 bytes in a row.
  __device__ static unsigned quad_of(unsigned column) { return (column / 2 ^ column % 2) + column % 2 * 4; }

  // A lane brings one of the four terms.
  __device__ __forceinline__ static void add_four_terms(const float* a, const float* b, Sums& sums) {
    using Rows = std::conditional_t<kRowsAtOnce == 4, float4, float2>;
    alignas(16) float x[kThreadM], y[kThreadN / 2];
#pragma unroll
    for (int i = 0; i < kThreadM; i += kRowsAtOnce)
      reinterpret_cast<Rows&>(x[i]) = reinterpret_cast<const Rows&>(a[8 * i]);
#pragma unroll
    for (int j = 0; j < kThreadN / 2; j += 4)
      reinterpret_cast<float4&>(y[j]) = reinterpret_cast<const float4&>(b[8 * j]);
#pragma unroll
    for (int i = 0; i < kThreadM; i += 2)
#pragma unroll
      for (int j = 0; j < kThreadN / 2; ++j) {
        const int at = j / 4 * 8 + j % 4;
        asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+d"(sums[i][at]), "+d"(sums[i][at + 4]), "+d"(sums[i + 1][at]), "+d"(sums[i + 1][at + 4])
            : "d"(double(x[i])), "d"(double(x[i + 1])), "d"(double(y[j])));
      }
  }
};

}  // namespace gemmsmith
