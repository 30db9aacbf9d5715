// Stores a warp's 16 x kWidth float32 sums by TMA, which sends them while the next tile is summed. It takes the usual
// case: sums that can all stand, under moderate scales, with no addend but a bias. StagedStore takes any other.
#pragma once
#include "hopper.cuh"
#include "store.cuh"
#include "tensor_map.cuh"

namespace gemmsmith {

template <typename P, int kWidth>
struct BulkStore {
  using Staged = StagedStore<P, kWidth>;
  static constexpr int kPanels = kWidth / 32, kPanelBytes = 16 * 128;

  union alignas(1024) Staging {
    uint8_t panels[kPanels][kPanelBytes];  // 32 columns each, under the 128-byte swizzle
    typename Staged::Staging staged;
  };

  Line row_lines[2];
  Line column_lines[kPanels];  // of each panel's column that has this lane's number
  float bias[kPanels];

  HOST_DEVICE static bool suits(const P& p) {
    if constexpr (P::kExtras) return p.slices() > 1 || (p.c_is_orderly && !p.addend);
    else return p.slices() > 1 || p.rows_in_quads();
  }

  static CUtensorMap map(Queue& queue, const P& p, const Workspace& w) {
    const int64_t pitch = partial_index(p, 0, 0, 1, 0);
    if (p.slices() > 1)
      return tensor_map(queue, w.partials, {pitch, p.m(), p.batch() * p.slices(), pitch, p.m() * pitch}, 16);
    return suits(p) ? tensor_map(queue, p.c, {p.n(), p.m(), p.batch(), p.ldc(), p.c_step()}, 16) : CUtensorMap{};
  }

  // Asks for the lines and the bias, and does not wait for them. `tile` has the warp's own first row.
  __device__ __forceinline__ void fetch(const P& p, const Workspace& w, const Tile& tile) {
    const int lane = in_place(threadIdx.x) % 32;
#pragma unroll
    for (int i = 0; i < 2 * !Staged::kSplitsA; ++i)
      row_lines[i] = load_line<SideA<P>>(p, w, tile, tile.row + 8 * i + lane / 4);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int column = min(tile.column + 32 * i + lane, p.n() - 1);
      column_lines[i] = load_line<SideB<P>>(p, w, tile, column);
      bias[i] = P::kBias && p.bias && p.slices() == 1 ? __ldg(p.bias + column) : -0.f;
    }
  }

  // Returns whether it took them. Either way, the tile before has left the staging.
  __device__ __forceinline__ bool store(const P& p, const Workspace& w, const CUtensorMap& map, const Tile& tile,
                                        const Trust (&split)[2], const float (&sums)[kWidth / 2],
                                        Staging& staging) const {
    const unsigned lane = in_place(threadIdx.x) % 32;
    if (lane == 0) tma_store_wait();
    __syncwarp();
    Trust rows[2], columns[kPanels];
    for (int i = 0; i < 2; ++i) rows[i] = Staged::kSplitsA ? split[i] : trust_of<P>(row_lines[i], w.a);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) columns[i] = trust_of<P>(column_lines[i], w.b);
    if (!suits(p) || !all_stand(rows, columns, sums)) return false;

    if (does_extras(p)) stage<P::kExtras>(p, rows, columns, sums, lane, staging);
    else stage<false>(p, rows, columns, sums, lane, staging);
    show_to_tma();
    __syncwarp();  // all are staged
    if (lane == 0) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        tma_store(map, staging.panels[i], tile.column + 32 * i, tile.row, tile.batch * p.slices() + tile.slice);
    }
    return true;
  }

 private:
  template <bool kWithExtras>
  __device__ __forceinline__ void stage(const P& p, const Trust (&rows)[2], const Trust (&columns)[kPanels],
                                        const float (&sums)[kWidth / 2], unsigned lane, Staging& staging) const {
    uint32_t origins[2];
    for (int i = 0; i < 2; ++i) {
      const unsigned row = Staged::kSplitsA ? lane / 4 * 2 + i : lane / 4 + 8 * i;
      origins[i] = row * 128 + (lane % 4 * 8 ^ row % 8 * 16);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      float y[4];  // two of each row
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int from = i % 4 * 8 + lane % 4 * 2 + j;
        const float factor = __shfl_sync(~0u, columns[i / 4].unscale * columns[i / 4].unscale, from);
        const float added = P::kBias ? __shfl_sync(~0u, bias[i / 4], from) : -0.f;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float x = sums[4 * i + 2 * row + j] * (rows[row].unscale * rows[row].unscale);
          if constexpr (kWithExtras) y[2 * row + j] = fmaf(p.alpha, x * factor, added);
          else y[2 * row + j] = fmaf(x, factor, added);
        }
      }
      if constexpr (kWithExtras) rectify(y, p.rectifier);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        reinterpret_cast<float2&>(staging.panels[i / 4][origins[row] ^ i % 4 * 32]) = {y[2 * row], y[2 * row + 1]};
    }
  }

  // Under moderate scales no result overflows, and unscaling by the row and then by the column rounds only once.
  __device__ __forceinline__ static bool all_stand(const Trust (&rows)[2], const Trust (&columns)[kPanels],
                                                   const float (&sums)[kWidth / 2]) {
    const auto is_moderate = [](Trust x) { return (fabsf(x.unscale) >= 0x1p-32f) & (fabsf(x.unscale) <= 0x1p15f); };
    Trust row = worst(rows[0], rows[1]), column = columns[0];
    bool moderate = is_moderate(rows[0]) & is_moderate(rows[1]);
#pragma unroll
    for (const Trust& one : columns) column = worst(column, one), moderate &= is_moderate(one);
    row = worst_in_warp(row), column = worst_in_warp(column);
    if (!__all_sync(~0u, moderate) || are_wide_integers(row, column)) return false;
    if (fmaxf(row.doubt, column.doubt) <= 0.f) return true;
    float least = INFINITY;
#pragma unroll
    for (const float sum : sums) asm("min.NaN.f32 %0, %0, %1;" : "+f"(least) : "f"(fabsf(sum)));
    return __all_sync(~0u, least >= row.doubt + column.doubt);
  }
};

}  // namespace gemmsmith
