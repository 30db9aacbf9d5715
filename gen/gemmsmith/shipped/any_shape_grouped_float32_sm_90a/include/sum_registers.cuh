// Sums a tile whose left operand arrives as float32, and is split in registers. The right one is packed, or has been
// split in its stage.
#pragma once
#include "promotion.cuh"
#include "splitter.cuh"
#include "wgmma_block.cuh"

namespace gemmsmith {

template <typename B>
struct Summer<B, Route::kSplitInRegisters> {
  using P = typename B::P;
  using Right = typename B::Right;
  using Shared = typename B::Shared;
  using Sums = typename B::Sums;
  // Beside a splitting warpgroup, three sets of the widest sums do not fit in registers.
  static constexpr bool kBanks = B::kSplitsInStages && B::kBlockN > 96;
  // Two warpgroups with wide tiles do best in turns: one splits a whole k-block while the tensor cores work for the
  // other. Otherwise each of a k-block's two steps is split while the one before is multiplied.
  static constexpr bool kInTurns = B::kGroups == 2 && B::kBlockN > 64 && !B::kSplitsInStages;
  // With stream-K in a cluster, no register is left to remember the stage before, so it is worked out again.
  static constexpr bool kRemembers = !P::kStreamK || B::kCluster == 1;
  Splitter<Feed<typename B::Left>::kKMajor> scales;
  Bank<B::kBlockN / 2> bank;

  __device__ explicit Summer(int warp) : scales(warp) {}

  // A warp's own chain of instructions can set the pace, so it tests the next stage's barrier early, and waits only if
  // that failed.
  template <typename Unused, typename Fetch>
  __device__ __forceinline__ void sum(const P& p, int blocks, Shared& shared, typename B::Place& place, Sums& total,
                                      Unused, Fetch fetch) {
    auto& splitter = scales;
    const int every = B::promote_every(p.k());
    Sums run, correction;
    int previous = 0;
    bool arrived = false;
    // Left unset, they would hold registers that these kernels' stores need.
    constexpr bool kCrowded = P::kActivation || B::kAnyShape || B::kSwapped || P::kStreamK || B::kStoresInBulk;
    if constexpr (kCrowded || B::kSplitsInStages) clear(run), clear(correction);
    else begin_unset(run), begin_unset(correction);
    if constexpr (!kBanks) clear(total);
    pin(run), pin(correction);
    Fragment hi[2], lo[2];
    const auto drain = [&] { wgmma_wait<0>(), pin(run), pin(correction); };
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const int stage = place.stage;
      if constexpr (!kRemembers) previous = place.previous();
      const bool fresh = (block & (every - 1)) == 0;
      if (!arrived) ready(shared, stage).wait(place.parity);
      splitter.fetch(shared.left[stage]);
      const bool right_shrinks = shrinks(shared, stage);
      place.advance();
      const bool any_shrinks = splitter.survey(right_shrinks);
      const auto split = [&](int step) { splitter.split(step, hi[step], lo[step]); };
      const auto multiply = [&](int step) {
        B::wgmma(run, hi[step], descriptor<Right>(shared.right[stage], step), kBanks || step > 0 || !fresh);
        B::wgmma(correction, lo[step], descriptor<Right>(shared.right[stage], step), step > 0 || block > 0);
        if (Right::kSplit) B::wgmma(correction, hi[step], descriptor<Right>(shared.right[stage], step + 2), true);
      };
      if constexpr (kInTurns) {
        drain();
        if (block > 0) release<B::kCluster>(shared.empty[previous]);
        if (any_shrinks) shrink(shared, stage, block > 0, total, run, correction);
        if (fresh && block > 0) promote(total, run);
        arrived = ready(shared, place.stage).test(place.parity);
        split(0), split(1), pin(run), pin(correction);
        wgmma_fence(), multiply(0), multiply(1), wgmma_commit();
      } else {
        if (any_shrinks) drain(), shrink(shared, stage, block > 0, total, run, correction);
        wgmma_wait<1>(), split(0);
        if (fresh && block > 0) {
          drain();
          if constexpr (kBanks) bank.promote(run, false);
          else promote(total, run);
          pin(run);
        }
        wgmma_fence(), multiply(0), wgmma_commit(), wgmma_wait<1>();
        if (block > 0) release<B::kCluster>(shared.empty[previous]);
        arrived = ready(shared, place.stage).test(place.parity);
        split(1);
        wgmma_fence(), multiply(1), wgmma_commit();
      }
      if (B::kSplitsInStages) shared.full[stage].arrive();  // it has read the notes, which the next split overwrites
      previous = stage;
    }
    fetch(), drain();
    release<B::kCluster>(shared.empty[kRemembers ? previous : place.previous()]);
    if constexpr (kBanks) bank.promote(run, true);
#pragma unroll
    for (int i = 0; i < B::kBlockN / 2; ++i) total[i] = corrected(kBanks ? run[i] : total[i] + run[i], correction[i]);
  }

 private:
  __device__ __forceinline__ static Barrier& ready(Shared& shared, int stage) {
    if constexpr (B::kSplitsInStages) return shared.notes.split[stage];
    else return shared.full[stage];
  }
  __device__ __forceinline__ static bool shrinks(const Shared& shared, int stage) {
    if constexpr (B::kSplitsInStages) return reinterpret_cast<const uint32_t&>(shared.notes.shrinking[stage].by_warp);
    else return false;
  }

  // Some line of either operand needs a smaller scale from this stage on.
  __device__ __forceinline__ void shrink(const Shared& shared, int stage, bool has_sums, Sums& total, Sums& run,
                                         Sums& correction) {
    const float factors[] = {scales.shrink(0), scales.shrink(1)};
    if (!has_sums) return;
    if constexpr (kBanks) bank.promote(run, true);
#pragma unroll
    for (int i = 0; i < B::kBlockN / 2; ++i) {
      float factor = factors[i / 2 % 2];
      if constexpr (B::kSplitsInStages) {
        const volatile uint16_t* right = shared.notes.shrinking[stage].factors + in_place(threadIdx.x) % 4 * 2;
        factor = fmaxf(0x1p-149f, factor * __uint_as_float(right[i / 4 * 8 + i % 2] << 16));
      }
      run[i] *= factor, correction[i] *= factor;
      if constexpr (!kBanks) total[i] *= factor;
    }
    if constexpr (kBanks) bank.promote(run, false);
    pin(run), pin(correction);
  }
};

}  // namespace gemmsmith
