// Does the epilogue of a staged float32 tile while the next one is summed, on warps that would otherwise idle.
//
// The summing warps hand over their sums as they would to TMA. A warp then takes whichever panel of 16 x 32 is next.
#pragma once
#include "bulk_store.cuh"
#include "wgmma_block.cuh"

namespace gemmsmith {

template <typename B>
struct Finisher {
  using P = typename B::P;
  static constexpr int kWarps = 4 * B::kGroups, kEach = B::Bulk::kPanels, kPanels = kWarps * kEach;
  static constexpr int kOutputs = 4 >> P::kPaired, kTurns = P::kInputs > 2 ? 1 : 4 / (P::kInputs + !P::kInputs);
  static constexpr int kNoRow = -1;
  const P& p;
  typename B::Shared& shared;

  __device__ static bool has_work(const P& p) { return p.activate && p.slices() == 1 && B::Bulk::suits(p); }

  // One thread, before any other call.
  __device__ void init() const {
    shared.notes.staged.init(32 * kWarps), shared.notes.finished.init(96);
    shared.notes.taken = kPanels, shared.notes.ended = false;
    for (int& parity : shared.notes.parities) parity = 1;
  }

  // A summing warp's calls: one to wait until its staging is free, and one when it is filled, or will not be.
  __device__ __forceinline__ void await(int warp) const { shared.notes.finished.wait(shared.notes.parities[warp]); }
  __device__ __forceinline__ void hand_over(Tile tile, bool is_staged, int warp) const {
    if (!is_staged) tile.row = kNoRow;
    __syncwarp();  // all have read the parity
    if (in_place(threadIdx.x) % 32 == 0) shared.notes.tiles[warp] = tile, shared.notes.parities[warp] ^= 1;
    if (threadIdx.x == 0) shared.notes.taken = 0;
    __syncwarp();  // and will read the new one
    shared.notes.staged.arrive();
  }

  // A summing warp has no next tile, so it helps with the last.
  __device__ __forceinline__ void end(int warp) const {
    shared.notes.staged.wait(shared.notes.parities[warp]);
    finish_panels(), await(warp);
    if (threadIdx.x == 0) shared.notes.ended = true;
    shared.notes.staged.arrive();
  }

  // A finishing warp's whole work.
  __device__ __forceinline__ void finish_tiles() const {
    for (int parity = 0;; parity ^= 1) {
      shared.notes.staged.wait(parity);
      if (shared.notes.ended) return;
      finish_panels();
      shared.notes.finished.arrive();
    }
  }

 private:
  __device__ __forceinline__ void finish_panels() const {
    const unsigned lane = in_place(threadIdx.x) % 32;
    for (unsigned next; (next = __shfl_sync(~0u, lane ? 0 : atomicAdd(&shared.notes.taken, 1), 0)) < kPanels;) {
      const Tile tile = shared.notes.tiles[next / kEach];
      const int column = tile.column + next % kEach * 32 + lane % 8 * 4;
      if (tile.row == kNoRow || column >= p.n()) continue;
#pragma unroll 1
      for (int first = lane / 8; first < 16; first += 4 * kTurns)
        finish_rows(shared.staging[next / kEach].panels[next % kEach], tile, first, column, lane % 8);
    }
  }

  // Every fourth row from `first` on. Their operands are all asked for before the first is needed.
  __device__ __forceinline__ void finish_rows(const uint8_t* panel, const Tile& tile, int first, int column,
                                              unsigned quad) const {
    InputValues<P, kOutputs> operands[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      operands[i].load_all(p, tile.batch, min(tile.row + first + 4 * i, p.m() - 1), column >> P::kPaired);
    int64_t index = tile.batch * p.c_step() + (tile.row + first) * p.ldc() + column;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, index += 4 * p.ldc()) {
      const unsigned row = first + 4 * i;
      if (tile.row + int(row) >= p.m()) break;
      float x[4];
      Float32::widen(reinterpret_cast<const float4*>(panel)[row * 8 + (quad ^ row % 8)], x);
      if constexpr (P::kTakesHalves) exchange_pairs(x, p.exchanged);
      if (p.sums) store_quad(p.sums + index, Float32::narrow(x));
#pragma unroll
      for (int j = 0; j < kOutputs; ++j) x[j] = P::activation(x + (j << P::kPaired), operands[i].values[j]);
      if constexpr (P::kPaired) reinterpret_cast<float2&>(p.c[index / 2]) = {x[0], x[1]};
      else store_quad(p.c + index, Float32::narrow(x));
    }
  }
};

}  // namespace gemmsmith
