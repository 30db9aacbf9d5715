// Sums a tile whose left operand arrives as float32, and is split in registers.
#pragma once
#include "promotion.cuh"
#include "splitter.cuh"
#include "wgmma_block.cuh"

namespace gemmsmith {

template <typename B>
struct Summer<B, Route::kSplitInRegisters> {
  using P = typename B::P;
  using Right = typename B::Right;
  using Sums = typename B::Sums;
  Splitter<Feed<typename B::Left>::kKMajor> scales;

  __device__ explicit Summer(int warp) : scales(warp) {}

  // While one warpgroup splits a k-block, the tensor cores work for the other. The pace is set by the length of a
  // warp's own chain of instructions. So it tests the next stage's barrier early, and waits only if that test failed.
  template <typename... Unused>
  __device__ __forceinline__ void sum(const P& p, int blocks, typename B::Shared& shared, typename B::Place& place,
                                      Sums& total, Unused...) {
    auto& splitter = scales;
    const int every = B::promote_every(p.k());
    Sums run, correction;
    int previous = 0;
    bool arrived = false;
    // Left unset, they would hold registers that these kernels' stores need.
    if constexpr (P::kActivation || B::kAnyShape || B::kSwapped || P::kStreamK) clear(run), clear(correction);
    else begin_unset(run), begin_unset(correction);
    clear(total), pin(run), pin(correction);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const int stage = place.stage;
      const bool fresh = (block & (every - 1)) == 0;
      if (!arrived) shared.full[stage].wait(place.parity);
      splitter.fetch(shared.left[stage]);
      place.advance();
      wgmma_wait<0>(), pin(run), pin(correction);
      if (splitter.survey()) {
        const float factors[] = {splitter.shrink(0), splitter.shrink(1)};
        if (block > 0) {
#pragma unroll
          for (int i = 0; i < B::kBlockN / 2; ++i)
            total[i] *= factors[i / 2 % 2], run[i] *= factors[i / 2 % 2], correction[i] *= factors[i / 2 % 2];
        }
      }
      if (fresh && block > 0) promote(total, run);
      arrived = shared.full[place.stage].test(place.parity);
      Fragment hi[2], lo[2];
      splitter.split(0, hi[0], lo[0]), splitter.split(1, hi[1], lo[1]);
      pin(run), pin(correction);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        B::wgmma(run, hi[step], descriptor<Right>(shared.right[stage], step), step > 0 || !fresh);
        B::wgmma(correction, lo[step], descriptor<Right>(shared.right[stage], step), step > 0 || block > 0);
        if (Right::kSplit) B::wgmma(correction, hi[step], descriptor<Right>(shared.right[stage], step + 2), true);
      }
      wgmma_commit();
      if (block > 0) release<B::kCluster>(shared.empty[previous]);
      previous = stage;
    }
    wgmma_wait<0>(), pin(run), pin(correction);
    release<B::kCluster>(shared.empty[previous]);
#pragma unroll
    for (int i = 0; i < B::kBlockN / 2; ++i) total[i] = corrected(total[i] + run[i], correction[i]);
  }
};

}  // namespace gemmsmith
