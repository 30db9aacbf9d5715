// Sums a block's share of a tile straight from float32 operands. Every warp does all the jobs: it loads a panel, splits
// 16 rows of A in registers, splits 16 columns of B into shared memory, and multiplies.
#pragma once
#include "direct_block.cuh"
#include "promotion.cuh"
#include "ring.cuh"
#include "splitter.cuh"

namespace gemmsmith {

// Fills stages in panels of 32 lines: by TMA, one panel a warp, or where rows are not aligned a value at a time.
template <typename B>
class PanelLoader {
  using P = typename B::P;
  using Left = typename B::Left;
  using Right = typename B::Right;
  static constexpr int kLeftPanels = B::kBlockM / 32, kRightPanels = B::kBlockN / 32;

 public:
  // What the host works out. An operand that is not loaded by TMA has no panels.
  struct Sources {
    CUtensorMap left, right;
    int left_panels, right_panels, copies;

    Sources(Queue& queue, const P& p) : left(), right() {
      const Feed<Left> a(p, {});
      const Feed<Right> b(p, {});
      left_panels = a.aligned() * kLeftPanels, right_panels = b.aligned() * kRightPanels;
      copies = !left_panels || !right_panels;
      if (left_panels) left = operand_map(queue, a, 32, 1);
      if (right_panels) right = operand_map(queue, b, 32, 1);
    }
  };

  const P& p;
  const Sources& from;
  const Share share;
  const int warp;

  // A barrier of the block must follow.
  __device__ static void set_up(const Sources& from, typename B::Shared& shared) {
    if (threadIdx.x == 32 && from.left_panels) prefetch_map(from.left);
    if (threadIdx.x == 64 && from.right_panels) prefetch_map(from.right);
    if (threadIdx.x < B::kStages)
      shared.full[threadIdx.x].init(from.left_panels + from.right_panels + from.copies * B::kThreads);
  }

  __device__ __forceinline__ void load(typename B::Shared& shared, int step, int stage) const {
    Barrier& full = shared.full[stage];
    uint8_t *left = shared.stages.left[stage], *right = shared.stages.right[stage];
    const int block = share.first_step + step;
    if (warp < from.left_panels) load_panel<Left>(from.left, share.tile.row, warp, block, left, full);
    else if (unsigned(warp - kLeftPanels) < from.right_panels)
      load_panel<Right>(from.right, share.tile.column, warp - kLeftPanels, block, right, full);
    if (__builtin_expect(from.copies, false)) {
      if (!from.left_panels) copy<Left, B::kBlockM>(share.tile.row, block, left);
      if (!from.right_panels) copy<Right, B::kBlockN>(share.tile.column, block, right);
      full.arrive_after_copies();
    }
  }

 private:
  template <typename Side>
  __device__ __forceinline__ void load_panel(const CUtensorMap& map, int line, int panel, int block, uint8_t* to,
                                             Barrier& full) const {
    if (!is_elected()) return;
    full.arrive_expecting(32 * 128);
    load_share<Side, 32, 1>(p, map, share.tile, line + 32 * panel, block, to + panel * 32 * 128, full, false);
  }

  template <typename Side, int kLines>
  __device__ __forceinline__ void copy(int line, int block, uint8_t* to) const {
#pragma unroll 1
    for (int first = warp / 4 * 32; first < kLines; first += B::kThreads / 4)
      copy_unaligned<Side, 32>(p, share.tile, in_place(line) + first, block, to + first * 128);
  }
};

// A splitter's lanes hold neighbouring lines, and the tensor cores want them eight apart. So each 16 lines of A and B
// go in as the even ones and then the odd ones. That leaves a thread with two rows of four neighbouring columns.
template <typename B>
struct DirectSummer {
  using Shared = typename B::Shared;
  using Sums = typename B::Sums;
  using Right = typename B::Right;

  __device__ static constexpr int sum_at(int row, int sixteen, int column) {
    return 8 * sixteen + column % 2 * 4 + 2 * row + column / 2;
  }

  Shared& shared;
  const int warp;
  Splitter<Feed<typename B::Left>::kKMajor> rows{warp};
  Splitter<Feed<Right>::kKMajor> columns{warp};
  bool columns_shrink = false;

  // Leaves the scaled sums in `total`, and what is known of their lines in shared memory.
  __device__ __forceinline__ void sum(const PanelLoader<B>& loader, Sums& total) {
    const int steps = loader.p.block_steps, every = B::promote_every(loader.p.k());
#pragma unroll 1
    for (int step = 0; step < min(steps, B::kStages); ++step) loader.load(shared, step, step);
    Sums run, correction;
    clear(total), clear(run), clear(correction), pin(run), pin(correction);
    Fragment hi[2], lo[2];
    RingPlace<B::kStages> place;
    RingPlace<B::kSplitBuffers> buffer;
    const auto drain = [&] { wgmma_wait<0>(), pin(run), pin(correction); };
    shared.full[0].wait(0);
    survey_columns(0, 0), split_columns(0, 0), split_columns(0, 1);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint8_t* halves = shared.halves[buffer.stage];
      const bool fresh = (step & (every - 1)) == 0;
      const auto multiply = [&](int half) {
        wgmma_fence();
        B::wgmma(run, hi[half], descriptor<Right>(halves, half), half > 0 || !fresh);
        B::wgmma(correction, lo[half], descriptor<Right>(halves, half), true);
        B::wgmma(correction, hi[half], descriptor<Right>(halves, half + 2), true);
        wgmma_commit();
      };
      rows.fetch(shared.stages.left[place.stage]);
      const bool shrinks = rows.survey(columns_shrink);
      if (has_columns()) show_to_tma();
      // B is split, the stage has been read, and the tensor cores are done with the buffer that is written next.
      if (__syncthreads_or(shrinks)) drain(), shrink(buffer.stage, step > 0, total, run, correction);
      wgmma_wait<1>(), rows.split(0, hi[0], lo[0]);
      if (fresh && step > 0) drain(), promote(total, run), pin(run);
      multiply(0);
      if (step + B::kStages < steps) loader.load(shared, step + B::kStages, place.stage);
      wgmma_wait<1>(), rows.split(1, hi[1], lo[1]);
      // After the last stage, that one is split again, which changes nothing.
      if (step + 1 < steps) place.advance();
      buffer.advance();
      shared.full[place.stage].wait(place.parity);
      survey_columns(place.stage, buffer.stage);
      multiply(1);
      split_columns(buffer.stage, 0);
      split_columns(buffer.stage, 1);
    }
    note_lines(steps, {nullptr, nullptr, doubt_each<Right>(loader.p)});
    drain();
#pragma unroll
    for (int i = 0; i < B::kBlockN / 2; ++i) total[i] = corrected(total[i] + run[i], correction[i]);
  }

 private:
  __device__ bool has_columns() const { return B::kBlockN == B::kBlockM || 16 * warp < B::kBlockN; }
  __device__ static unsigned lane() { return in_place(threadIdx.x) % 32; }

  __device__ __forceinline__ void survey_columns(int stage, int buffer) {
    if (!has_columns()) return;
    columns.fetch(shared.stages.right[stage]);
    float2 factors = {1.f, 1.f};
    if ((columns_shrink = columns.survey(false))) factors = {columns.shrink(0), columns.shrink(1)};
    if (const unsigned thread = in_place(threadIdx.x); thread % 4 == 0)
      reinterpret_cast<float2*>(shared.factors[buffer])[thread / 4] = factors;
  }

  __device__ __forceinline__ void split_columns(int buffer, int half) const {
    if (!has_columns()) return;
    Fragment hi, lo;
    columns.split(half, hi, lo);
    const unsigned lane = this->lane(), offset = (16 * warp + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    store_matrices(shared.halves[buffer] + (offset ^ 32 * half), hi);
    store_matrices(shared.halves[buffer] + (offset ^ 32 * (half + 2)), lo);
  }

  // Some line of either operand needs a smaller scale from this step on.
  __device__ __forceinline__ void shrink(int buffer, bool has_sums, Sums& total, Sums& run, Sums& correction) {
    const float row_factors[] = {rows.shrink(0), rows.shrink(1)};
    if (!has_sums) return;
    const volatile float* column_factors = shared.factors[buffer] + lane() % 4 * 4;
#pragma unroll
    for (int j = 0; j < B::kBlockN / 4; ++j) {
      const float column_factor = column_factors[j / 4 * 16 + j % 4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int i = sum_at(row, j / 4, j % 4);
        const float factor = fmaxf(0x1p-149f, row_factors[row] * column_factor);
        total[i] *= factor, run[i] *= factor, correction[i] *= factor;
      }
    }
    pin(run), pin(correction);
  }

  __device__ __forceinline__ void note_lines(int steps, const Packed& side) const {
    const unsigned thread = in_place(threadIdx.x);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Trust row = rows.trust(i, steps, side), column = columns.trust(i, steps, side);
      if (thread % 4 == 0) shared.rows[thread / 2 + i] = row;
      if (thread % 4 == 0 && has_columns()) shared.columns[thread / 2 + i] = column;
    }
  }
};

}  // namespace gemmsmith
