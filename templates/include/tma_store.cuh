// Stores a warp's 16 x kWidth outputs of a 16-bit format. They wait in registers, already narrowed, so that the tensor
// cores can start on the next tile, and leave by TMA in panels of 64 columns.
#pragma once
#include "hopper.cuh"
#include "tiles.cuh"

namespace gemmsmith {

template <typename P, int kWidth>
struct TmaStore {
  using Format = typename P::Format;
  static constexpr int kPanels = kWidth / 64;
  struct alignas(1024) Staging {
    uint4 rows[16][8];  // under the 128-byte swizzle
  };

  Tile tile;  // with the warp's own first row
  uint32_t pairs[kPanels][16];

  __device__ __forceinline__ void begin(const P& p, const Tile& part, const float (&sums)[kWidth / 2]) {
    tile = part;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      float x = sums[2 * i], y = sums[2 * i + 1];
      const int column = tile.column + i / 2 * 8 + threadIdx.x % 4 * 2;
      if (P::kBias && p.bias && column < p.n())
        x += Format::widen(Format::load(p.bias + column)), y += Format::widen(Format::load(p.bias + column + 1));
      pairs[i / 16][i % 16] = Format::narrow_pair(x, y);
    }
  }

  // Stores the panels from `first` to before `end`.
  __device__ __forceinline__ void store(const CUtensorMap& map, Staging& staging, int first, int end) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel < first || panel >= end) continue;
      if (lane == 0) tma_store_wait();
      __syncwarp();  // the panel before has left
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_matrices(&staging.rows[lane % 16][(2 * i + lane / 16) ^ lane % 8], pairs[panel] + 4 * i);
      show_to_tma();
      __syncwarp();  // this one is staged
      if (lane == 0) tma_store(map, staging.rows, tile.column + 64 * panel, tile.row, tile.batch);
    }
  }
};

}  // namespace gemmsmith
