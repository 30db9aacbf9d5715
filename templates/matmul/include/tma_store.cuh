// Stores a warp's 16 x kWidth outputs of a 16-bit format. They wait in registers, already narrowed, so that the tensor
// cores can start on the next tile, and leave by TMA in panels of 64 columns.
#pragma once
#include "elementwise.h"
#include "hopper.cuh"
#include "tiles.cuh"

namespace gemmsmith {

// Until the outputs need those registers, they hold the epilogue's operand number kHeld, a 16-bit matrix, if not -1.
template <typename P, int kWidth, int kHeld>
struct TmaStore {
  using Format = typename P::Format;
  static constexpr int kPanels = kWidth / 64;
  static_assert(!P::kExtras);
  struct alignas(1024) Staging {
    uint4 rows[16][8];  // under the 128-byte swizzle
  };

  Tile tile;  // with the warp's own first row
  uint32_t pairs[kPanels][16];
  uint4 bias;  // of the columns' eight that has this lane's number
  bool halved;  // the epilogue made one output of two sums, which leaves half of the panels

  // Asks for what the epilogue of the tile that is being summed will read. The tile before must have been stored.
  __device__ __forceinline__ void fetch(const P& p, const Tile& next, int first_row) {
    const int lane = in_place(threadIdx.x) % 32, top = next.row + first_row;
    const int column = min(next.column + lane * (kWidth / 32), p.n() - 1);
    if (p.bias) bias = __ldg(reinterpret_cast<const uint4*>(p.bias + min(next.column + 8 * lane, p.n() - 8)));
    if constexpr (P::kInputs > 0) {
      if (!p.activate) return;
      P::each_input([&](auto input) {
        using Operand = decltype(input);
        if constexpr (Operand::kNumber == kHeld) {
#pragma unroll
          for (int i = 0; i < 4 * kPanels; ++i) {
            const int row = min(top + i % 4 * 4 + lane / 8, p.m() - 1), left = next.column + i / 4 * 64 + lane % 8 * 8;
            const auto* from = Operand::at(p, next.batch, row, min(left, p.n() - 8));
            const uint4 x = __ldg(reinterpret_cast<const uint4*>(from));
            uint32_t* to = pairs[i / 4] + i % 4 * 4;
            to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
          }
        } else {
#pragma unroll 1
          for (int i = 0; i < (Operand::kByRow ? 16 : 1); ++i)
            prefetch(Operand::at(p, next.batch, min(top + i, p.m() - 1), column >> P::kPaired));
        }
      });
    }
  }

  __device__ __forceinline__ void begin(const P& p, const Tile& part, float (&sums)[kWidth / 2], Staging& staging) {
    tile = part, halved = p.halves();
    if constexpr (P::kBias) {
      if (threadIdx.x % 32 == 0) tma_store_wait();
      if (p.bias) add_bias(sums, staging, p.exchanged);
    }
    if constexpr (P::kActivation) {
      if (p.activate) return activate(p, sums, staging);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) pairs[i / 16][i % 16] = Format::narrow_pair(sums[2 * i], sums[2 * i + 1]);
  }

  // Stores the panels from `first` to before `end`.
  __device__ __forceinline__ void store(const CUtensorMap& map, Staging& staging, int first, int end) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel < first || panel >= end || (P::kPaired && halved && panel >= kPanels / 2)) continue;
      if (lane == 0) tma_store_wait();
      __syncwarp();  // the panel before has left
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_matrices(&staging.rows[lane % 16][(2 * i + lane / 16) ^ lane % 8], pairs[panel] + 4 * i);
      show_to_tma();
      __syncwarp();  // this one is staged
      if (lane == 0)
        tma_store(map, staging.rows, (tile.column >> (P::kPaired && halved)) + 64 * panel, tile.row, tile.batch);
    }
  }

 private:
  // The lane's two sums number i: in row lane / 4 or the one 8 below, and side by side in the columns' eight i / 2.
  __device__ int row_of(int i) const { return tile.row + i % 2 * 8 + threadIdx.x % 32 / 4; }
  __device__ int column_of(int i) const { return tile.column + i / 2 * 8 + threadIdx.x % 4 * 2; }

  // Past the edge of C it reads the operands at the edge, and TMA drops the outputs.
  __device__ __forceinline__ float2 activated(const P& p, const float (&sums)[kWidth / 2], int i) const {
    float x[2] = {sums[2 * i], sums[2 * i + 1]};
    exchange_pairs(x, p.exchanged);  // in a copy: writing to the sums themselves would serialise wgmma
    InputValues<P, 2 - P::kPaired> operands;
    operands.load_all(p, tile.batch, min(row_of(i), p.m() - 1), min(column_of(i), p.n() - 2) >> P::kPaired, kHeld);
    if constexpr (kHeld >= 0) {
      P::each_input([&](auto input) {
        if constexpr (decltype(input)::kNumber == kHeld) {
          const auto held = same_bits<Run<typename decltype(input)::Value, 2>>(pairs[i / 16][i % 16]);
          operands.values[0][kHeld] = float(held.values[0]), operands.values[1][kHeld] = float(held.values[1]);
        }
      });
    }
    return {P::activation(x, operands.values[0]),
            P::kPaired ? 0.f : P::activation(x + 1, operands.values[!P::kPaired])};
  }

  // ldmatrix hands each lane its two columns of an eight.
  __device__ __forceinline__ void add_bias(float (&sums)[kWidth / 2], Staging& staging, bool exchanged) const {
    const int lane = in_place(threadIdx.x) % 32;
    uint4* eights = staging.rows[0];
    __syncwarp();  // the last panel has left
    eights[lane] = bias;
    __syncwarp();  // the bias is staged
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      uint32_t x[4];
      load_matrices<false>(x, shared_address(eights + 4 * i + lane / 8));
#pragma unroll
      for (int j = 0; j < 16; ++j) sums[16 * i + j] += Format::widen(x[j / 4] >> (j % 2 ^ exchanged) * 16);
    }
  }

  // From the order in which `fetch` loaded it, to that of the sums.
  __device__ __forceinline__ void arrange_held(Staging& staging) {
    const int lane = in_place(threadIdx.x) % 32;
#pragma unroll
    for (auto& panel : pairs) {
      __syncwarp();  // the panel before has left
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + lane / 8;
        staging.rows[row][lane % 8 ^ row % 8] = {panel[4 * i], panel[4 * i + 1], panel[4 * i + 2], panel[4 * i + 3]};
      }
      __syncwarp();  // this one is staged
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t x[4];
        load_matrices<false>(x, shared_address(&staging.rows[lane % 16][(2 * i + lane / 16) ^ lane % 8]));
        for (int j = 0; j < 4; ++j) panel[4 * i + j] = x[j];
      }
    }
  }

  __device__ __forceinline__ void activate(const P& p, const float (&sums)[kWidth / 2], Staging& staging) {
    if constexpr (kHeld >= 0) arrange_held(staging);
    if (p.sums) {
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        auto* to = reinterpret_cast<uint32_t*>(p.sums + tile.batch * p.c_step() + row_of(i) * p.ldc() + column_of(i));
        const uint32_t pair = Format::narrow_pair(sums[2 * i], sums[2 * i + 1]);
        if (row_of(i) < p.m() && column_of(i) < p.n()) *to = p.exchanged ? __byte_perm(pair, 0, 0x1032) : pair;
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth / 4 >> P::kPaired; ++i) {
      if constexpr (P::kPaired) {
        // A row's four lanes hold outputs l and 4 + l of an eight, and must end up with 2l and 2l + 1.
        const int from = i / 2 * 4 + i % 2, lane = threadIdx.x % 4;
        const uint32_t mine = Format::narrow_pair(activated(p, sums, from).x, activated(p, sums, from + 2).x);
        const uint32_t even = __shfl_sync(~0u, mine, lane % 2 * 2, 4);
        const uint32_t odd = __shfl_sync(~0u, mine, lane % 2 * 2 + 1, 4);
        pairs[i / 16][i % 16] = __byte_perm(even, odd, lane < 2 ? 0x5410 : 0x7632);
      } else {
        const float2 y = activated(p, sums, i);
        pairs[i / 16][i % 16] = Format::narrow_pair(y.x, y.y);
      }
    }
  }
};

}  // namespace gemmsmith
