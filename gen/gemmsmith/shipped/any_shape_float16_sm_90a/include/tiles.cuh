// How a product is divided: C into tiles, and k into slices that are summed apart, then added in order.
#pragma once
#include <type_traits>

#include "last_wave.cuh"
#include "operand.cuh"

namespace gemmsmith {

struct Tile {
  int batch, slice, row, column;
};

// The number of slices that ends soonest on a device that holds `resident` tiles at once. Costs are in steps of k,
// and stream-K saves some where k is not sliced.
inline int balanced_slices(int64_t tiles, int steps, int resident, int saved_if_whole = 0) {
  constexpr int kTileCost = 4, kPartialCost = 2, kReductionCost = 6, kMostSlices = 1024;
  const auto cost = [&](int slices) {
    const int64_t waves = (tiles * slices + resident - 1) / resident;
    if (slices == 1) return waves * (steps + kTileCost) - saved_if_whole;
    return waves * (ceil_div(steps, slices) + kTileCost + kPartialCost) + kReductionCost + slices / 12;
  };
  int best = 1;
  for (int quarter_waves = 1; quarter_waves <= 16; quarter_waves += quarter_waves < 4 ? quarter_waves : 4) {
    const int64_t most = quarter_waves * resident / (4 * tiles);
    if (most < 2 || steps < 2) continue;
    const int slices = ceil_div(steps, ceil_div(steps, most < kMostSlices ? int(most) : kMostSlices));
    if (cost(slices) * 21 < cost(best) * 20) best = slices;
  }
  return best;
}

template <typename Plan>
struct Tiled : Product<Plan> {
  using Base = Product<Plan>;
  using Base::batch, Base::k, Base::m, Base::n;
  using A = std::conditional_t<Plan::kComplex && Plan::kTransposeA, EmbeddedOperand<true, false>,
                               Operand<typename Plan::FormatA, !Plan::kTransposeA>>;
  static constexpr bool kTakesHalves = Plan::kPaired && Plan::kTransposeB;
  using RealB = std::conditional_t<kTakesHalves, PairedOperand<typename Plan::FormatB>,
                                   Operand<typename Plan::FormatB, Plan::kTransposeB>>;
  using B = std::conditional_t<Plan::kComplex, EmbeddedOperand<false, Plan::kTransposeB>, RealB>;
  static constexpr bool kFixedSlices = Plan::kK != kAny && Plan::kSplitK != kAny;
  static constexpr bool kGrouped = false;  // a grouped product derives from this one, and has its tiles from the device
  int given_slices = Plan::kSplitK, given_steps;
  int live = 0;  // a matrix's tiles, where some are skipped
  int device;

  explicit Tiled(const Call& call) : Base(call), device(int(call.device)) {
    const int steps = ceil_div(k(), Plan::kStepK);
    if constexpr (Plan::kSplitK == kAny) {
      const int64_t tiles = call.batch * ceil_div(m(), Plan::kTileM) * ceil_div(n(), Plan::kTileN);
      const int saved = Plan::kStreamK ? LastWave::of(tiles, steps, Plan::kResidentTiles).saved_steps : 0;
      given_slices = balanced_slices(tiles, steps, Plan::kResidentTiles, saved);
    }
    given_steps = ceil_div(steps, given_slices);
    move_diagonal(0);
  }

  HOST_DEVICE Span live_tiles(int row) const { return Base::template live_tiles<Plan::kTileM, Plan::kTileN>(row); }

  void move_diagonal(int column) {
    this->diagonal = column, live = 0;
    for (int row = 0; this->skips() && row < ceil_div(m(), Plan::kTileM); ++row)
      live += live_tiles(row).end - live_tiles(row).first;
  }

  HOST_DEVICE int slices() const { return known_or(Plan::kSplitK, given_slices); }
  // How many steps of kStepK terms make up a slice. Steps past the end of k add zeros.
  HOST_DEVICE int steps() const {
    return kFixedSlices ? ceil_div(ceil_div(Plan::kK, Plan::kStepK), Plan::kSplitK) : given_steps;
  }

  HOST_DEVICE A operand_a(int matrix) const {
    const int64_t ld = this->lda(), step = this->a_step();
    return {this->a + matrix * step, ld, m(), in_quads(ld, step, A::kKMajor ? k() : m())};
  }
  HOST_DEVICE B operand_b(int matrix) const {
    const int64_t ld = this->ldb(), step = this->b_step();
    B b = {this->b + matrix * step, ld, n(), in_quads(ld, step, B::kKMajor ? k() : n())};
    if constexpr (Plan::kComplex) b.signs = embedded_signs(this->conjugate_a, this->conjugate_b);
    if constexpr (kTakesHalves) b.gap = this->gap;
    return b;
  }
  HOST_DEVICE static bool in_quads(int64_t ld, int64_t step, int row) {
    return ((Plan::kStrided ? ld | step | row : ld) & 3) == 0;
  }

  HOST_DEVICE int tiles() const {
    if (this->skips()) return batch() * slices() * live;
    return batch() * slices() * ceil_div(m(), Plan::kTileM) * ceil_div(n(), Plan::kTileN);
  }

  __device__ Tile tile(unsigned index) const {
    return this->skips() ? live_tile(index) : tile_among(index, ceil_div(m(), Plan::kTileM));
  }

  // Tiles go down kRaster of their `down` rows before moving right, to share operands in L2.
  __device__ Tile tile_among(unsigned index, unsigned down) const {
    constexpr unsigned kRaster = Plan::kRaster;
    const unsigned across = ceil_div(n(), Plan::kTileN);
    const unsigned matrix = index / (down * across), inside = index % (down * across);
    const unsigned top = inside / (kRaster * across) * kRaster, place = inside % (kRaster * across);
    const unsigned height = down % kRaster ? min(kRaster, down - top) : kRaster;
    return {int(matrix / slices()), int(matrix % slices()), int((top + place % height) * Plan::kTileM),
            int(place / height * Plan::kTileN)};
  }

  // The same order in the columns that all rows of a band have, and then the rest of the band row by row.
  __device__ Tile live_tile(unsigned index) const {
    const int matrix = index / live, down = ceil_div(m(), Plan::kTileM);
    const auto at = [&](int row, int column) {
      return Tile{matrix / slices(), matrix % slices(), row * Plan::kTileM, column * Plan::kTileN};
    };
    int place = index % live;
#pragma unroll 1
    for (int top = 0;; top += Plan::kRaster) {
      const int height = min(Plan::kRaster, down - top), first = live_tiles(top + height - 1).first;
      const int width = live_tiles(top).end - first;
      if (place < width * height) return at(top + place % height, first + place / height);
      place -= width * height;
#pragma unroll 1
      for (int row = top; row < top + height; ++row) {
        const Span span = live_tiles(row);
        const int others = span.end - span.first - width;
        if (place < others) return at(row, place + (Plan::kStructure == Structure::kUpper ? span.first : width));
        place -= others;
      }
    }
  }
};

}  // namespace gemmsmith
