// Sums a block's share of a tile straight from float32 operands. Every warp does all the jobs: it loads a panel, splits
// 16 rows of A in registers, splits 16 columns of B into shared memory, and multiplies.
#pragma once
#include "direct_block.cuh"
#include "promotion.cuh"
#include "ring.cuh"
#include "splitter.cuh"

namespace gemmsmith {

// A splitter's lanes hold neighbouring lines, and the tensor cores want them eight apart. So each 16 lines of A and B
// go in as the even ones and then the odd ones. That leaves a thread with two rows of four neighbouring columns.
__device__ constexpr int sum_at(int row, int sixteen, int column) {
  return 8 * sixteen + column % 2 * 4 + 2 * row + column / 2;
}

// Of the two rows and the two columns that a thread has helped to split.
struct Trusts {
  Trust rows[2], columns[2];
};

template <typename B>
class DirectSummer {
  using Sums = typename B::Sums;
  using Right = typename B::Right;

 public:
  __device__ DirectSummer(typename B::Shared& shared, int warp)
      : shared_(shared), warp_(warp), rows_(warp), columns_(warp) {
    const unsigned lane = threadIdx.x % 32;
    own_halves_ = in_place((16 * warp + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16);
    if (Feed<typename B::Left>::kKMajor == Feed<Right>::kKMajor) columns_.origin = rows_.origin;  // saves registers
  }

  // Leaves the scaled sums in `total`. Each step multiplies one k-block, and splits B for the next. The warps' own
  // instructions add to the tensor cores' time, so B is split as if no scale had to shrink, and again if one had to.
  template <typename Loader>
  __device__ __forceinline__ Trusts sum(const typename B::P& p, const Loader& loader, Sums& total) {
    const int steps = p.block_steps, every = B::promote_every(p.k());
#pragma unroll
    for (int step = 0; step < B::kStages; ++step)
      if (step < steps) loader.load(shared_, step, step);
    Sums run, correction;
    clear(total), clear(run), clear(correction), pin(run), pin(correction);
    Fragment hi[2], lo[2];
    RingPlace<B::kStages> place;
    RingPlace<B::kSplitBuffers> buffer;
    const auto drain = [&] { wgmma_wait<0>(), pin(run), pin(correction); };
    bool overflows = true;  // as if B's first values had been split, and had overflowed
    shared_.full[0].wait(0);
    fetch_rows(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint8_t* halves = shared_.operands.halves[buffer.stage];
      const bool fresh = (step & (every - 1)) == 0;
      const auto multiply = [&](int half) {
        wgmma_fence();
        B::wgmma(run, hi[half], descriptor<Right>(halves, half), half > 0 || !fresh);
        B::wgmma(correction, lo[half], descriptor<Right>(halves, half), true);
        B::wgmma(correction, hi[half], descriptor<Right>(halves, half + 2), true);
        wgmma_commit();
      };
      const int stage = place.stage;
      if (step + 1 < steps) place.advance();  // the last stage is split once more, which changes nothing
      const bool arrived = shared_.full[place.stage].test(place.parity);
      overflows |= rows_.survey_own();
      show_to_tma();
      // B is split, the stage has been read, and the tensor cores are done with the buffer that is written next.
      if (__syncthreads_or(overflows)) {
        drain(), shrink_columns(stage, buffer.stage);
        fetch_rows(stage);  // again, since there were no registers to keep them in
        const float factors[] = {rows_.shrink(0), rows_.shrink(1)};
        if (step > 0) shrink_sums(factors, total, run, correction);
        __syncthreads();
      }
      if (!arrived) shared_.full[place.stage].wait(place.parity);
      wgmma_wait<1>(), rows_.split(0, hi[0], lo[0]);
      if (fresh && step > 0) drain(), promote(total, run), pin(run);
      buffer.advance();
      if (has_columns()) fetch_columns(place.stage);
      multiply(0);
      wgmma_wait<1>(), rows_.split(1, hi[1], lo[1]);
      multiply(1);
      overflows = has_columns() && columns_.survey_own();
      if (has_columns()) split_columns(buffer.stage, 0);
      wgmma_wait<1>(), fetch_rows(place.stage);  // into the first half's registers
      if (has_columns()) split_columns(buffer.stage, 1);
      if (step + B::kStages < steps) loader.load(shared_, step + B::kStages, stage);
    }
    Trusts trusts;
    rows_.trust(steps, p.side, trusts.rows);
    if (has_columns()) columns_.trust(steps, p.side, trusts.columns);
    else trusts.columns[0] = trusts.columns[1] = trusts.rows[0];
    drain();
#pragma unroll
    for (int i = 0; i < B::kBlockN / 2; ++i) total[i] = corrected(total[i] + run[i], correction[i]);
    return trusts;
  }

 private:
  __device__ bool has_columns() const { return B::kBlockN == B::kBlockM || 16 * warp_ < B::kBlockN; }

  __device__ __forceinline__ void fetch_rows(int stage) { rows_.fetch(shared_.operands.stages[stage][0]); }
  __device__ __forceinline__ void fetch_columns(int stage) {
    columns_.fetch(shared_.operands.stages[stage][B::kBlockM]);
  }

  __device__ __forceinline__ void split_columns(int buffer, int half) const {
    Fragment hi, lo;
    columns_.split(half, hi, lo);
    store_matrices(shared_.operands.halves[buffer] + (own_halves_ ^ 32 * half), hi);
    store_matrices(shared_.operands.halves[buffer] + (own_halves_ ^ 32 * (half + 2)), lo);
  }

  __device__ __forceinline__ void shrink_columns(int stage, int buffer) {
    if (!has_columns()) return;
    fetch_columns(stage), columns_.survey_own();
    const float2 factors = {columns_.shrink(0), columns_.shrink(1)};
    if (const unsigned thread = in_place(threadIdx.x); thread % 4 == 0)
      reinterpret_cast<float2*>(shared_.factors)[thread / 4] = factors;
    split_columns(buffer, 0), split_columns(buffer, 1), show_to_tma();
  }

  __device__ __forceinline__ void shrink_sums(const float (&row_factors)[2], Sums& total, Sums& run,
                                              Sums& correction) const {
    __syncthreads();  // the factors are there
    const volatile float* column_factors = shared_.factors + in_place(threadIdx.x) % 4 * 4;
#pragma unroll
    for (int j = 0; j < B::kBlockN / 4; ++j) {
      const float column_factor = column_factors[j / 4 * 16 + j % 4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int i = sum_at(row, j / 4, j % 4);
        const float factor = fmaxf(0x1p-149f, row_factors[row] * column_factor);
        total[i] *= factor, run[i] *= factor, correction[i] *= factor;
      }
    }
    pin(run), pin(correction);
  }

  typename B::Shared& shared_;
  const int warp_;
  Splitter<Feed<typename B::Left>::kKMajor> rows_;
  Splitter<Feed<Right>::kKMajor> columns_;
  uint32_t own_halves_;  // where in a buffer this lane's row of the first matrix goes
};

}  // namespace gemmsmith
