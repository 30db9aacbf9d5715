// Takes a warp's sums from the tensor cores' layout to stores along rows of C.
#pragma once
#include "doubt.cuh"
#include "ragged_store.cuh"

namespace gemmsmith {

// The sums are 16 x kWidth of C, or with A and B swapped kWidth x 16. They go through shared memory a panel at a time.
// kCrowded says that the next tile is summed meanwhile, so that few registers are free.
template <typename P, int kWidth, bool kCrowded = false>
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

  // Extras go that way too, so that they add no code to the usual way, and an addend may have any strides.
  __device__ static bool is_ragged(const P& p) { return !p.rows_in_quads() || does_extras(p); }

  // Brings the epilogue's operands that vary by row and column to L2, so that it waits for memory only once.
  __device__ __forceinline__ static void prefetch_operands(const P& p, const Tile& tile) {
    if (!p.activate || p.slices() > 1) return;
    P::each_input([&](auto input) {
      using Operand = decltype(input);
      constexpr int kLine = 128 / sizeof(typename Operand::Value) << P::kPaired;  // columns of sums
      constexpr int kAcross = ceil_div(kSwapped ? 16 : kWidth, kLine), kLines = kAcross * (kSwapped ? kWidth : 16);
#pragma unroll 1
      for (int i = lane_here(); Operand::kByRow && Operand::kByColumn && i < kLines; i += 32) {
        const int row = tile.row + i / kAcross, column = tile.column + i % kAcross * kLine;
        if (row < p.m() && column < p.n()) prefetch_to_l2(Operand::at(p, tile.batch, row, column >> P::kPaired));
      }
    });
  }

  // Asks for the lines, and does not wait for them.
  __device__ __forceinline__ void begin(const P& p, const Workspace& w, const Tile& part) {
    tile = part;
    if constexpr (kSwapped) {
      const int lane = lane_here();
#pragma unroll
      for (int i = 0; i < kPanels; ++i) row_lines[i] = load_line<SideA<P>>(p, w, tile, tile.row + 32 * i + lane);
    } else if constexpr (P::kScaled) {
      const int lane = lane_here(), step = is_ragged(p) ? kRaggedStep : 1;
      const int left = tile.column + first_column(lane, step);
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
    if constexpr (!P::kScaled && sizeof(*p.c) == 2 && kColumns == 128 && P::kLdc % 4 && !P::kActivation) {
      if (!p.rows_in_quads() && !p.has_extras && p.slices() == 1 && tile.column + kWidth <= p.n())
        return store_ragged<P, kWidth>(p, tile, sums, staging);
    }
    if constexpr (P::kLdc != kAny || kRaggedStep == 1)
      store_by<P::kLdc % 4 ? kRaggedStep : 1>(p, w, sums, staging, first, end);
    else if (is_ragged(p)) store_by<kRaggedStep>(p, w, sums, staging, first, end);
    else store_by<1>(p, w, sums, staging, first, end);
  }

 private:
  // A splitter's lanes hold neighbouring rows, so its two panels are the even rows and the odd ones.
  static constexpr int kRowStep = kSplitsA ? 2 : 1, kLanesARow = kSwapped ? 1 : 4;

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
  __device__ __forceinline__ static void read(const float* from, float (&x)[4]) {
    if constexpr (kStep == 1) Float32::widen(*reinterpret_cast<const float4*>(from), x);
    for (int j = 0; j < 4 * (kStep > 1); ++j) x[j] = from[j * kStep];
  }

  // Stores a staged panel, after it was screened. `marked` has four bits for each of the lane's rows.
  template <int kStep>
  __device__ __forceinline__ static void store_with_extras(const Columns<P, kStep>& out, Staging& staging, int top,
                                                           const Trust& rows, const Trust (&columns)[4],
                                                           unsigned marked) {
    constexpr int kApart = 32 / kRowLanes, kTurns = kRows / kApart, kAtOnce = kCrowded ? 2 : kTurns;
    const int lane = lane_here(), first = lane / kRowLanes, offset = first_column(lane, kStep);
#pragma unroll 1
    for (int done = 0; done < kTurns; done += kAtOnce) {
      typename Columns<P, kStep>::Addends addends[kAtOnce];
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn)
        addends[turn] = out.fetch(top + kRowStep * (first + kApart * (done + turn)));
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const int i = first + kApart * (done + turn);
        float x[4];
        read<kStep>(&staging.rows[i][offset], x);
        if constexpr (P::kScaled) Screen().unscale(x, __shfl_sync(~0u, rows.unscale, kLanesARow * i), columns);
        out.combine(x, addends[turn]);
        for (int j = 0; j < 4; ++j) staging.rows[i][offset + j * kStep] = x[j];  // so that the rest is not unrolled
      }
    }
#pragma unroll(kCrowded ? 1 : 2)
    for (int turn = 0; turn < kTurns; ++turn) {
      float x[4];
      read<kStep>(&staging.rows[first + kApart * turn][offset], x);
      out.finish(top + kRowStep * (first + kApart * turn), x, marked >> 4 * turn & 15);
    }
  }

  template <int kStep>
  __device__ __forceinline__ void store_by(const P& p, const Workspace& w, const float (&sums)[kWidth / 2],
                                           Staging& staging, int first, int end) const {
    constexpr int kUnroll = P::kActivation ? 2 : kRows * kRowLanes / 32;
    constexpr bool kAligned = kStep == 1 && (kRaggedStep > 1 || P::kLdc % 4 == 0);
    const int lane = lane_here(), offset = first_column(lane, kStep);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel < first || panel >= end) continue;
      const int top = kSwapped ? tile.row + 32 * panel : in_place(tile.row) + panel % 2 * (kSplitsA ? 1 : 8);
      const int column = offset + (kSwapped ? tile.column : in_place(tile.column) + panel / 2 * kColumns);
      Columns<P, kStep, kAligned> out(p, w.partials, tile, column);
      stage(sums, panel, lane, staging);
      __syncwarp();  // the panel is staged
      [[maybe_unused]] Trust rows, columns[4];
      [[maybe_unused]] Screen screen;
      [[maybe_unused]] unsigned marked = 0;
      const bool has_extras = kStep == kRaggedStep && out.has_extras();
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
        float x[4];
        read<kStep>(&staging.rows[i][offset], x);
        if constexpr (P::kScaled) screen.unscale(x, __shfl_sync(~0u, rows.unscale, kLanesARow * i), columns);
        if (!has_extras) out.put_plain(row, x);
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
            marked |= doubted << first_row * kRowLanes / 8;
          }
        }
      }
      if constexpr (P::kExtras && kStep == kRaggedStep) {
        // With columns made afresh, of which nothing is worked out ahead and takes a register meanwhile.
        if (has_extras)
          store_with_extras<kStep>({p, in_place(tile.batch), in_place(column)}, staging, top, rows, columns, marked);
      }
      __syncwarp();  // and read
    }
  }
};

}  // namespace gemmsmith
