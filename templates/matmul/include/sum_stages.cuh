// Sums a tile whose operands both arrive as float32, and are split in their stages by a further warpgroup.
#pragma once
#include "promotion.cuh"
#include "stage_splitter.cuh"
#include "wgmma_block.cuh"

namespace gemmsmith {

template <typename B>
struct Summer<B, Route::kSplitInStages> {
  using P = typename B::P;
  using Left = typename B::Left;
  using Right = typename B::Right;
  using Shared = typename B::Shared;
  using Sums = typename B::Sums;
  const int group;

  __device__ explicit Summer(int warp) : group(warp / 4) {}

  // The splitting role: one warp's whole work.
  __device__ __forceinline__ static void split_tiles(const P& p, const Workspace& w, Shared& shared, int warp) {
    const bool has_left = B::kBlockM == 128 || 32 * warp < B::kBlockM;
    const bool has_right = B::kBlockN == 128 || 32 * warp < B::kBlockN;
    typename B::Place place;
    for (int index = blockIdx.x / B::kCluster; index < p.tiles(); index += gridDim.x / B::kCluster) {
      StageSplitter<Left> left;
      StageSplitter<Right> right;
#pragma unroll 1
      for (int blocks_left = p.steps();;) {
        auto& shrinking = shared.notes.shrinking[place.stage];
        shared.full[place.stage].wait(place.parity);
        if (has_left)
          shrinking.rows[in_place(threadIdx.x) % 128] = left.split(shared.left[place.stage] + warp * 32 * 128);
        if (has_right)
          shrinking.columns[in_place(threadIdx.x) % 128] = right.split(shared.right[place.stage] + warp * 32 * 128);
        const int line = in_place(threadIdx.x) % 128;
        const bool shrinks = (has_left && shrinking.rows[line] != 1.f) | (has_right && shrinking.columns[line] != 1.f);
        if (const bool any = __any_sync(~0u, shrinks); line % 32 == 0) shrinking.by_warp[warp] = any;
        show_to_tma();
        if (--blocks_left == 0) break;
        shared.notes.split[place.stage].arrive(), place.advance();
      }
      const Tile tile = B::my_tile(p, in_place(index));
      const int line = in_place(threadIdx.x) % 128;
      if (has_left) left.note(p, w, tile, tile.row + line);
      if (has_right) right.note(p, w, tile, tile.column + line);
      shared.notes.split[place.stage].arrive(), place.advance();
    }
  }

  template <typename... Unused>
  __device__ __forceinline__ void sum(const P& p, int blocks, Shared& shared, typename B::Place& place, Sums& total,
                                      Unused...) const {
    const int every = B::promote_every(p.k());
    Sums run, correction;
    clear(run), clear(correction), clear(total);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, place.advance()) {
      const auto& shrinking = shared.notes.shrinking[place.stage];
      shared.notes.split[place.stage].wait(place.parity);
      if (block > 0 && __any_sync(~0u, reinterpret_cast<const uint32_t&>(shrinking.by_warp))) {
        const int thread = in_place(threadIdx.x);
#pragma unroll
        for (int i = 0; i < B::kBlockN / 2; ++i) {
          const volatile float* rows = shrinking.rows + thread / 32 * 16 + thread % 32 / 4;
          const volatile float* columns = shrinking.columns + thread % 4 * 2;
          const float factor = fmaxf(0x1p-149f, rows[i / 2 % 2 * 8] * columns[i / 4 * 8 + i % 2]);
          total[i] *= factor, run[i] *= factor, correction[i] *= factor;
        }
      }
      const uint8_t *a = shared.left[place.stage] + group * kPanelBytes, *b = shared.right[place.stage];
      pin(run), pin(correction);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        B::wgmma(run, descriptor<Left>(a, step), descriptor<Right>(b, step), step > 0 || (block & (every - 1)));
        B::wgmma(correction, descriptor<Left>(a, step + 2), descriptor<Right>(b, step), true);
        B::wgmma(correction, descriptor<Left>(a, step), descriptor<Right>(b, step + 2), true);
      }
      wgmma_commit();
      wgmma_wait<0>(), pin(run), pin(correction);
      release<B::kCluster>(shared.empty[place.stage]);
      shared.full[place.stage].arrive();  // this thread has read `shrinking`, which the next split overwrites
      if ((~block & (every - 1)) == 0 || block == blocks - 1) promote(total, run);
    }
    correct(total, correction);
  }
};

}  // namespace gemmsmith
