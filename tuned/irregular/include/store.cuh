// Takes a warp's sums from the tensor cores' layout to stores along rows of C.
#pragma once
#include "doubt.cuh"

namespace gemmsmith {

// The sums are 16 x kWidth of C, or with A and B swapped kWidth x 16. They go through shared memory a panel at a time.
template <typename P, int kWidth>
struct StagedStore {
  static constexpr bool kSplitsA = P::kRouteA == Route::kSplitInRegisters;
  static constexpr bool kSwapped = P::kRouteB == Route::kSplitInRegisters;
  static constexpr int kRows = kSwapped ? 32 : 8, kPad = kSwapped ? 4 : 8;
  static constexpr int kColumns = kSwapped ? 16 : kWidth % 128 == 0 ? 128 : kWidth % 64 == 0 ? 64 : 32;
  static constexpr int kPanels = 16 * kWidth / (kRows * kColumns), kRowLanes = kColumns / 4;
  // Where rows are not aligned, a lane's four outputs are spread out, so that each store still covers neighbours.
  static constexpr int kRaggedStep = kSwapped || P::kPaired ? 1 : kRowLanes;

  struct alignas(16) Staging {
    float rows[kRows][kColumns + kPad];  // padded against bank conflicts
  };

  Tile tile;       // with the warp's own first row and column
  Trust split[2];  // of the two lines that this lane helped to split in registers
  // Of the two rows that this lane has sums of; if swapped, of each panel's row that has this lane's number.
  Line row_lines[kSwapped ? kPanels : 2];
  Line column_lines[kSwapped ? 1 : kPanels / 2][4];  // of the columns that this lane stores

  // Worked out afresh, so that no address that depends on the lane takes a register while a tile is summed.
  __device__ static int lane_here() { return in_place(threadIdx.x) % 32; }
  __device__ static int first_column(int lane, int step) { return lane % kRowLanes * (step == 1 ? 4 : 1); }

  // Asks for the lines, and does not wait for them.
  __device__ __forceinline__ void begin(const P& p, const Workspace& w, const Tile& part) {
    tile = part;
    if constexpr (kSwapped) {
      const int lane = lane_here();
#pragma unroll
      for (int i = 0; i < kPanels; ++i) row_lines[i] = load_line<SideA<P>>(p, w, tile, tile.row + 32 * i + lane);
    } else if constexpr (P::kScaled) {
      const int lane = lane_here(), step = p.ldc() % 4 ? kRaggedStep : 1, left = tile.column + first_column(lane, step);
      if constexpr (!kSplitsA) {
#pragma unroll
        for (int i = 0; i < 2; ++i) row_lines[i] = load_line<SideA<P>>(p, w, tile, tile.row + 8 * i + lane / 4);
      }
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i)
        column_lines[i / 4][i % 4] = load_line<SideB<P>>(p, w, tile, left + i / 4 * kColumns + i % 4 * step);
    }
  }

  // Stores the panels from `first` to before `end`.
  __device__ __forceinline__ void store(const P& p, const Workspace& w, const float (&sums)[kWidth / 2],
                                        Staging& staging, int first = 0, int end = kPanels) const {
    if constexpr (P::kLdc != kAny || kRaggedStep == 1)
      store_by<P::kLdc % 4 ? kRaggedStep : 1>(p, w, sums, staging, first, end);
    else if (p.ldc() % 4) store_by<kRaggedStep>(p, w, sums, staging, first, end);
    else store_by<1>(p, w, sums, staging, first, end);
  }

 private:
  __device__ __forceinline__ static void stage(const float (&sums)[kWidth / 2], int panel, int lane, Staging& staging) {
    if constexpr (kSwapped) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* x = sums + 16 * panel + i / 2 * 4 + i % 2;
        reinterpret_cast<float2&>(staging.rows[i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4 * 2]) = {x[0], x[2]};
      }
    } else {
#pragma unroll
      for (int j = 0; j < kColumns; j += 8) {
        const float* x = sums + (panel / 2 * kColumns + j) / 2 + panel % 2 * 2;
        reinterpret_cast<float2&>(staging.rows[lane / 4][j + lane % 4 * 2]) = {x[0], x[1]};
      }
    }
  }

  template <int kStep>
  __device__ __forceinline__ void store_by(const P& p, const Workspace& w, const float (&sums)[kWidth / 2],
                                           Staging& staging, int first, int end) const {
    // A splitter's lanes hold neighbouring rows, so its two panels are the even rows and the odd ones.
    constexpr int kRowStep = kSplitsA ? 2 : 1, kLanesARow = kSwapped ? 1 : 4;
    constexpr int kUnroll = P::kActivation ? 2 : kRows * kRowLanes / 32;
    constexpr bool kAligned = kStep == 1 && (kRaggedStep > 1 || P::kLdc % 4 == 0);
    const int lane = lane_here(), offset = first_column(lane, kStep);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel < first || panel >= end) continue;
      const int top = kSwapped ? tile.row + 32 * panel : in_place(tile.row) + panel % 2 * (kSplitsA ? 1 : 8);
      const int column = offset + (kSwapped ? tile.column : in_place(tile.column) + panel / 2 * kColumns);
      const Columns<P, kStep, kAligned> out(p, w.partials, tile, column);
      stage(sums, panel, lane, staging);
      __syncwarp();  // the panel is staged
      [[maybe_unused]] Trust rows, columns[4];
      [[maybe_unused]] Screen screen;
      if constexpr (P::kScaled) {
        rows = kSplitsA ? split[panel % 2] : trust_of<P>(row_lines[kSwapped ? panel : panel % 2], w.a);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if constexpr (kSwapped) columns[j] = from_lane(split[j % 2], 2 * offset + j / 2 * 4);
          else columns[j] = trust_of<P>(column_lines[panel / 2][j], w.b);
      }
#pragma unroll kUnroll
      for (int first_row = 0; first_row < kRows; first_row += 32 / kRowLanes) {
        const int i = first_row + lane / kRowLanes, row = top + kRowStep * i;
        const float* from = &staging.rows[i][offset];
        const float4 four = kStep == 1 ? *reinterpret_cast<const float4*>(from)
                                       : float4{from[0], from[kStep], from[2 * kStep], from[3 * kStep]};
        float x[4] = {four.x, four.y, four.z, four.w};
        if constexpr (P::kScaled) screen.unscale(x, __shfl_sync(~0u, rows.unscale, kLanesARow * i), columns);
        out.put(row, x);
      }
      if constexpr (P::kScaled) {
        if (!screen.passes(rows, columns)) {
#pragma unroll 1
          for (int first_row = 0; first_row < kRows; first_row += 32 / kRowLanes) {
            const int i = first_row + lane / kRowLanes, row = top + kRowStep * i;
            const Trust trust = from_lane(rows, kLanesARow * i);
            unsigned doubted = 0;
#pragma unroll
            for (int j = 0; j < 4; ++j)
              doubted |= unsigned(!can_stand(staging.rows[i][offset + j * kStep], trust, columns[j])) << j;
            if (P::kPaired) doubted |= (doubted & 5) << 1 | (doubted & 10) >> 1;  // a pair is repaired as one
            mark<kStep, kSwapped ? 4 : 8>(p, w, tile.batch, row, column, row < p.m() ? doubted & out.mask : 0);
          }
        }
      }
      __syncwarp();  // and read
    }
  }
};

}  // namespace gemmsmith
