// Stores a warp's 16 x kWidth float32 sums by TMA, which sends them while the next tile is summed. It takes the usual
// case: sums that can all stand, under moderate scales, with no addend but a bias. StagedStore takes any other.
//
// The four warps of a warpgroup have the same columns, so each works out a quarter of what all need to know of them.
#pragma once
#include "hopper.cuh"
#include "store.cuh"
#include "tensor_map.cuh"

namespace gemmsmith {

template <typename P, int kWidth>
struct BulkStore {
  using Staged = StagedStore<P, kWidth>;
  using Sums = float[kWidth / 2];
  static constexpr int kPanels = kWidth / 32, kPanelBytes = 16 * 128, kTurns = ceil_div(kPanels, 4);

  // Of one panel's columns. Two neighbours have their factors, and then their biases.
  struct Notes {
    alignas(16) float pairs[16][4];
    alignas(8) Trust trusts[32];
  };

  union alignas(1024) Staging {
    uint8_t panels[kPanels][kPanelBytes];  // 32 columns each, under the 128-byte swizzle
    Notes notes[kTurns];                   // of every fourth panel
    typename Staged::Staging staged;
  };

  Line row_lines[2], column_lines[kTurns];
  float bias[kTurns];

  HOST_DEVICE static bool suits(const P& p) {
    if (P::kActivation && p.sums && !p.activate) return false;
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
    const int thread = in_place(threadIdx.x) % 128;
#pragma unroll
    for (int i = 0; i < 2 * !Staged::kSplitsA; ++i)
      row_lines[i] = load_line<SideA<P>>(p, w, tile, tile.row + 8 * i + thread % 32 / 4);
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int column = min(tile.column + min(128 * i + thread, kWidth - 1), p.n() - 1);
      column_lines[i] = load_line<SideB<P>>(p, w, tile, column);
      bias[i] = P::kBias && p.bias && p.slices() == 1 ? __ldg(p.bias + column) : -0.f;
    }
  }

  // All warps of the warpgroup call it, also those whose sums are not `wanted`. Returns whether it took this warp's.
  // Either way, the tile before has left the staging.
  __device__ __forceinline__ bool store(const P& p, const Workspace& w, const CUtensorMap& map, const Tile& tile,
                                        const Trust (&split)[2], Sums& sums, bool wanted, Staging* stagings,
                                        int warp) const {
    if (!suits(p)) return false;
    const unsigned lane = in_place(threadIdx.x) % 32;
    const Staging* group = stagings + warp / 4 * 4;
    if (lane == 0) tma_store_wait();
    __syncwarp();
    note(p, w, lane, stagings[warp]);
    Trust rows[2];
    for (int i = 0; i < 2; ++i) rows[i] = Staged::kSplitsA ? split[i] : trust_of<P>(row_lines[i], w.a);
    sync_group(warp);  // the notes are there
    const bool taken = wanted && all_stand(rows, group, lane, sums);
    if (taken) unscale(rows, group, lane, sums);
    sync_group(warp);  // and read
    if (!taken) return false;

    if constexpr (P::kExtras) {
      if (does_extras(p)) rectify(sums, p.rectifier);
    }
    if constexpr (P::kActivation) {
      if (p.activate && p.slices() == 1) activate(p, tile, lane, sums);
    }
    stage(sums, lane, stagings[warp]);
    show_to_tma();
    __syncwarp();  // all are staged
    if (lane == 0) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        tma_store(map, stagings[warp].panels[i], tile.column + 32 * i, tile.row, tile.batch * p.slices() + tile.slice);
    }
    return true;
  }

 private:
  __device__ static const Notes& notes_of(const Staging* group, int panel) { return group[panel % 4].notes[panel / 4]; }

  // A factor includes alpha, which costs no bit while both are moderate. Where one is not, the doubt is infinite.
  __device__ __forceinline__ void note(const P& p, const Workspace& w, unsigned lane, Staging& staging) const {
    float alpha = 1.f;
    if constexpr (P::kExtras) alpha = does_extras(p) ? p.alpha : 1.f;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const Trust trust = trust_of<P>(column_lines[i], w.b);
      const bool moderate = is_moderate(trust) & is_moderate({alpha});
      float* pair = staging.notes[i].pairs[lane / 2] + lane % 2;
      pair[0] = trust.unscale * trust.unscale * alpha, pair[2] = bias[i];
      staging.notes[i].trusts[lane] = {trust.unscale, moderate ? trust.doubt : INFINITY};
    }
  }

  __device__ __forceinline__ static bool all_stand(const Trust (&rows)[2], const Staging* group, unsigned lane,
                                                   const Sums& sums) {
    Trust row = worst(rows[0], rows[1]), column = notes_of(group, 0).trusts[lane];
#pragma unroll
    for (int i = 1; i < kPanels; ++i) column = worst(column, notes_of(group, i).trusts[lane]);
    if (!(is_moderate(rows[0]) & is_moderate(rows[1]))) row.doubt = INFINITY;
    row = worst_in_warp(row), column = worst_in_warp(column);
    const float doubt = fmaxf(row.doubt, column.doubt);
    if (doubt == INFINITY || are_wide_integers(row, column)) return false;
    if (doubt <= 0.f) return true;
    return __all_sync(~0u, least_magnitude(sums) >= row.doubt + column.doubt);
  }

  __device__ __forceinline__ static void unscale(const Trust (&rows)[2], const Staging* group, unsigned lane,
                                                 Sums& sums) {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      float pair[4];
      Float32::widen(reinterpret_cast<const float4&>(notes_of(group, i / 4).pairs[i % 4 * 4 + lane % 4]), pair);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& sum = sums[4 * i + j];
        sum = fmaf(sum * (rows[j / 2].unscale * rows[j / 2].unscale), pair[j % 2], pair[2 + j % 2]);
      }
    }
  }

  // A lane has sums of two rows.
  __device__ static int row_of(unsigned lane, int half) {
    return Staged::kSplitsA ? lane / 4 * 2 + half : lane / 4 + 8 * half;
  }

  // The epilogue, on the sums where they are. Those that are kept leave first, and not by TMA. The registers that the
  // tensor cores have left take the operands, which are all asked for before the first is needed. Past the edge of C it
  // reads those at the edge, and TMA drops the outputs.
  __device__ __forceinline__ static void activate(const P& p, const Tile& tile, unsigned lane, Sums& sums) {
    static_assert(!P::kPaired);
    constexpr int kPairs = kWidth / 4, kAtOnce = P::kInputs > 2 ? kPairs / 4 : P::kInputs > 1 ? kPairs / 2 : kPairs;
    const int left = tile.column + lane % 4 * 2;
    const int rows[] = {tile.row + row_of(lane, 0), tile.row + row_of(lane, 1)};
#pragma unroll
    for (int first = 0; first < kPairs; first += kAtOnce) {
      InputValues<P, 2> operands[kAtOnce];
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i)
        operands[i - first].load_all(p, tile.batch, min(rows[i % 2], p.m() - 1), min(left + i / 2 * 8, p.n() - 2));
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        float* x = sums + 2 * i;
        const int64_t index = tile.batch * p.c_step() + rows[i % 2] * p.ldc() + left + i / 2 * 8;
        store_pair_if(p.sums && rows[i % 2] < p.m() && left + i / 2 * 8 < p.n(), p.sums + index, x);
        for (int j = 0; j < 2; ++j) x[j] = P::activation(x + j, operands[i - first].values[j]);
      }
    }
  }

  // With no branch, which would keep the compiler from mixing one pair's instructions with the next one's.
  __device__ static void store_pair_if(bool wanted, float* to, const float* x) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v2.f32 [%1], {%2, %3}; }"
                 ::"r"(int(wanted)), "l"(to), "f"(x[0]), "f"(x[1]));
  }

  __device__ __forceinline__ static void stage(const Sums& sums, unsigned lane, Staging& staging) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned row = row_of(lane, half);
      const uint32_t origin = row * 128 + (lane % 4 * 8 ^ row % 8 * 16);
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        const float* x = sums + 4 * i + 2 * half;
        reinterpret_cast<float2&>(staging.panels[i / 4][origin ^ i % 4 * 32]) = {x[0], x[1]};
      }
    }
  }
};

}  // namespace gemmsmith
