// Sums a tile whose operands the tensor cores read from the stages as they are: packed, or 16-bit.
#pragma once
#include "join.cuh"
#include "promotion.cuh"
#include "wgmma_block.cuh"

namespace gemmsmith {

template <typename B, Route kRoute>
struct Summer {
  using P = typename B::P;
  using Left = typename B::Left;
  using Right = typename B::Right;
  using Shared = typename B::Shared;
  using Place = typename B::Place;
  using Sums = typename B::Sums;
  const int group;
  CommonScales scales;

  __device__ explicit Summer(int warp) : group(warp / 4) {}

  // Leaves the sums of the next `blocks` stages in `total`. Meanwhile it calls store(i, count), which sends off part i
  // of `count` of the tile before, and fetch(), which asks for what this tile's epilogue reads.
  template <typename StorePart, typename Fetch>
  __device__ __forceinline__ void sum(const P& p, int blocks, Shared& shared, Place& place, Sums& total,
                                      StorePart store, Fetch fetch) const {
    if constexpr (P::kPasses > 1) sum_split(B::promote_every(p.k()), blocks, shared, place, total, store, fetch);
    else if constexpr (P::kScaled) sum_tf32(B::promote_every(p.k()), blocks, shared, place, total), fetch();
    else sum_16_bit(blocks, shared, place, total, store, fetch);
  }

 private:
  // With kOverlap, the tile before is in `total` until the first promotion.
  template <typename StorePart, typename Fetch>
  __device__ __forceinline__ void sum_split(int every, int blocks, Shared& shared, Place& place, Sums& total,
                                            StorePart store, Fetch fetch) const {
    Sums run, correction;
    // Left unset, they would hold the store's registers.
    if constexpr (P::kStreamK || B::kStoresInBulk) clear(run), clear(correction);
    else begin_unset(run), begin_unset(correction);
    if constexpr (!B::kOverlap) clear(total);
#pragma unroll 1
    for (int first = 0; first < blocks; first += every) {
      const int count = min(every, blocks - first);
      const auto issue = [&](auto multiply, int i) {
        if constexpr (Left::kSplit)  // lo * hi
          multiply(correction, 2, 0, first + i > 0), multiply(correction, 3, 1, true);
        if constexpr (Right::kSplit)  // hi * lo
          multiply(correction, 0, 2, Left::kSplit || first + i > 0), multiply(correction, 1, 3, true);
        multiply(run, 0, 0, i > 0), multiply(run, 1, 1, true);  // hi * hi
      };
      pin(run), pin(correction);
      start_blocks(shared, place, 0, count, issue, [&](int i) {
        if (B::kOverlap && first == 0) store(i, min(every, blocks));
      });
      end_run(shared, place), pin(run), pin(correction);
      if (B::kOverlap && first == 0) clear(total), pin(total);  // the pin keeps this a branch
      promote(total, run);
    }
    fetch();
    correct(total, correction);
  }

  __device__ __forceinline__ void sum_tf32(int every, int blocks, Shared& shared, Place& place, Sums& total) const {
    Bank<B::kBlockN / 2> bank;
    // Otherwise what join() or the store wrote would count as part of the wgmma pipeline, which would be serialised.
    if constexpr (P::kStreamK || B::kStoresInBulk) clear(total), pin(total);
#pragma unroll 1
    for (int first = 0; first < blocks; first += every) {
      const auto issue = [&](auto multiply, int i) {
#pragma unroll
        for (int step = 0; step < 4; ++step) multiply(total, step, step, step > 0 || first + i > 0);
      };
      pin(total);
      start_blocks(shared, place, 0, min(every, blocks - first), issue, [](int) {});
      end_run(shared, place), pin(total);
      bank.promote(total, first + every >= blocks);
    }
  }

  template <typename StorePart, typename Fetch>
  __device__ __forceinline__ void sum_16_bit(int blocks, Shared& shared, Place& place, Sums& total, StorePart store,
                                             Fetch fetch) const {
    const auto issue = [&](auto multiply, int i) {
#pragma unroll
      for (int step = 0; step < 4; ++step) multiply(total, step, step, step > 0 || i > 0);
    };
    pin(total);
    if constexpr (B::kFetchesEpilogue) {  // a loop that stores would wait for what is fetched, so another follows it
      const int early = max(min(blocks, B::Store::kPanels), blocks - 6);
      start_blocks(shared, place, 0, early, issue, [&](int i) { store(i, early); });
      fetch();
      start_blocks(shared, place, early, blocks, issue, [](int) {});
    } else {
      start_blocks(shared, place, 0, blocks, issue, [&](int i) { store(i, blocks); });
    }
    end_run(shared, place), pin(total);
  }

  // Starts k-blocks `first` to before `end` of a run. issue(multiply, i) starts number i, and meanwhile(i) is what the
  // warp does while that one runs.
  template <typename Issue, typename Meanwhile>
  __device__ __forceinline__ void start_blocks(Shared& shared, Place& place, int first, int end, Issue issue,
                                               Meanwhile meanwhile) const {
#pragma unroll 1
    for (int i = first; i < end; ++i, place.advance()) {
      const uint8_t *a = shared.left[place.stage] + group * 64 * Left::kBlockBytes, *b = shared.right[place.stage];
      const auto multiply = [&](Sums& sums, int a_step, int b_step, bool accumulate) {
        B::template wgmma<kAcrossLines<Left>, kAcrossLines<Right>>(sums, descriptor<Left>(a, a_step),
                                                                   descriptor<Right>(b, b_step), accumulate);
      };
      shared.full[place.stage].wait(place.parity);
      wgmma_fence();
      issue(multiply, i);
      wgmma_commit();
      wgmma_wait<1>();
      if (i > 0) release<B::kCluster>(shared.empty[place.previous()]);
      meanwhile(i);
    }
  }

  __device__ __forceinline__ static void end_run(Shared& shared, const Place& place) {
    wgmma_wait<0>();
    release<B::kCluster>(shared.empty[place.previous()]);
  }
};

}  // namespace gemmsmith
