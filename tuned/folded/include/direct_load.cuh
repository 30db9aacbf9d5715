// Fills the direct kernel's stages in panels of 32 lines: by TMA, one panel a warp. With kCopies, an operand whose rows
// are not aligned is copied a value at a time.
#pragma once
#include "direct_block.cuh"

namespace gemmsmith {

template <typename B>
struct Sources {
  CUtensorMap maps[2] = {};
  bool by_tma[2];

  Sources(Queue& queue, const typename B::P& p) {
    const Feed<typename B::Left> a(p, {});
    const Feed<typename B::Right> b(p, {});
    if ((by_tma[0] = a.aligned())) maps[0] = operand_map(queue, a, 32, 1);
    if ((by_tma[1] = b.aligned())) maps[1] = operand_map(queue, b, 32, 1);
  }
};

template <typename B, bool kCopies>
class PanelLoader {
  using P = typename B::P;
  using Left = typename B::Left;
  using Right = typename B::Right;
  static constexpr int kLeftPanels = B::kBlockM / 32, kRightPanels = B::kBlockN / 32, kPanelBytes = 32 * 128;

 public:
  // A barrier of the block must follow.
  __device__ __forceinline__ PanelLoader(const P& p, const Sources<B>& from, typename B::Shared& shared, int warp)
      : p_(p), from_(from), map_(from.maps[warp >= kLeftPanels]), share_(p.share()), warp_(warp) {
    const auto aim = [&](int, int x, int y, int z) { x_ = x, y_ = y, z_ = z; };
    const Tile& tile = share_.tile;
    if (warp < kLeftPanels) each_box<Left, 32, 1>(p, tile, tile.row + 32 * warp, first_step(), aim);
    else each_box<Right, 32, 1>(p, tile, tile.column + 32 * (warp - kLeftPanels), first_step(), aim);
    if (has_panel() && is_elected()) prefetch_map(map_);
    const int panels = by_tma(0) * kLeftPanels + by_tma(1) * kRightPanels;
    for (int stage = warp; stage < B::kStages; stage += B::kThreads / 32)
      if (is_elected()) shared.full[stage].init(panels + kCopies * B::kThreads);
  }

  __device__ __forceinline__ void load(typename B::Shared& shared, int step, int stage) const {
    Barrier& full = shared.full[stage];
    uint8_t* to = shared.operands.stages[stage][0];
    const int terms = step * P::kStepK;
    const bool along_x = warp_ < kLeftPanels ? Left::Source::kKMajor : Right::Source::kKMajor;
    if (has_panel() && is_elected()) {
      full.arrive_expecting(kPanelBytes);
      tma_load<1>(to + warp_ * kPanelBytes, map_, full, x_ + along_x * terms, y_ + !along_x * terms, z_);
    }
    if constexpr (kCopies) {
      if (!by_tma(0)) copy<Left, B::kBlockM>(share_.tile.row, step, to);
      if (!by_tma(1)) copy<Right, B::kBlockN>(share_.tile.column, step, to + kLeftPanels * kPanelBytes);
      full.arrive_after_copies();
    }
  }

 private:
  __device__ int first_step() const { return share_.rank * p_.block_steps; }
  __device__ bool by_tma(int side) const { return !kCopies || from_.by_tma[side]; }
  __device__ bool has_panel() const {
    return (B::kBlockN == B::kBlockM || warp_ < kLeftPanels + kRightPanels) && by_tma(warp_ >= kLeftPanels);
  }

  template <typename Side, int kLines>
  __device__ __forceinline__ void copy(int line, int step, uint8_t* to) const {
#pragma unroll 1
    for (int first = warp_ / 4 * 32; first < kLines; first += B::kThreads / 4)
      copy_unaligned<Side, 32>(p_, share_.tile, in_place(line) + first, first_step() + step, to + first * 128);
  }

  const P& p_;
  const Sources<B>& from_;
  const CUtensorMap& map_;
  const Share share_;
  const int warp_;
  int x_, y_, z_;  // of the warp's first box
};

}  // namespace gemmsmith
