// How a product is divided: C into tiles, and k into slices that are summed apart, then added in order.
#pragma once
#include "product.h"

namespace gemmsmith {

struct Tile {
  int batch, slice, row, column;
};

// One matrix of A or B, seen as lines (rows of A, columns of B) of k terms each.
template <typename Stored, bool kLayout>
struct Operand {
  using Format = Stored;
  using Element = typename Format::Element;
  using Quad = typename Format::Quad;
  static constexpr bool kKMajor = kLayout;  // a line's terms are neighbours in memory
  const Element* data;
  int64_t ld;
  int lines;
  bool in_quads;  // every stored row is made of whole, aligned quads

  HOST_DEVICE const Element* at(int line, int k) const { return data + (kKMajor ? line * ld + k : k * ld + line); }

  // Calls work(load), where load(from, count) gives four neighbours in memory, of which `count` exist; the others read
  // as zero. Alignment is asked about once for all of work's loads. kOnce spares the caches.
  template <bool kOnce = false, typename Work>
  __device__ __forceinline__ void with_loader(Work work) const {
    if (!in_quads) return work([](const Element* from, int count) { return gather_quad(from, 1, count); });
    work([](const Element* from, int count) {
      const Quad* whole = reinterpret_cast<const Quad*>(from);
      return count <= 0 ? Quad{} : kOnce ? __ldcs(whole) : __ldg(whole);
    });
  }

  __device__ static Quad gather_quad(const Element* from, int64_t stride, int count) {
    const auto one = [&](int i) { return i < count ? Format::load(from + i * stride) : Element{}; };
    return Format::quad_of(one(0), one(1), one(2), one(3));
  }
};

// The number of slices that ends soonest on a device that holds `resident` tiles at once. Costs are in steps of k.
inline int balanced_slices(int64_t tiles, int steps, int resident) {
  constexpr int kTileCost = 4, kPartialCost = 2, kReductionCost = 6, kMostSlices = 1024;
  const auto cost = [&](int slices) {
    const int64_t waves = (tiles * slices + resident - 1) / resident;
    if (slices == 1) return waves * (steps + kTileCost);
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
  using A = Operand<typename Plan::Format, !Plan::kTransposeA>;
  using B = Operand<typename Plan::Format, Plan::kTransposeB>;
  static constexpr bool kFixedSlices = Plan::kK != kAny && Plan::kSplitK != kAny;
  int given_slices = Plan::kSplitK, given_steps;
  int live = 0;  // a matrix's tiles, where some are skipped

  explicit Tiled(const Call& call) : Base(call) {
    const int steps = ceil_div(k(), Plan::kStepK);
    if constexpr (Plan::kSplitK == kAny) {
      const int64_t tiles = call.batch * ceil_div(m(), Plan::kTileM) * ceil_div(n(), Plan::kTileN);
      given_slices = balanced_slices(tiles, steps, Plan::kResidentTiles);
    }
    given_steps = ceil_div(steps, given_slices);
    count_live();
  }

  HOST_DEVICE Span live_tiles(int row) const { return Base::template live_tiles<Plan::kTileM, Plan::kTileN>(row); }

  void count_live() {
    live = 0;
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
    return {this->b + matrix * step, ld, n(), in_quads(ld, step, B::kKMajor ? k() : n())};
  }
  HOST_DEVICE static bool in_quads(int64_t ld, int64_t step, int row) {
    return ((Plan::kStrided ? ld | step | row : ld) & 3) == 0;
  }

  HOST_DEVICE int tiles() const {
    if (this->skips()) return batch() * slices() * live;
    return batch() * slices() * ceil_div(m(), Plan::kTileM) * ceil_div(n(), Plan::kTileN);
  }

  // Tiles go down kRaster rows before moving right, to share operands in L2.
  __device__ Tile tile(unsigned index) const {
    if (this->skips()) return live_tile(index);
    constexpr unsigned kRaster = Plan::kRaster;
    const unsigned down = ceil_div(m(), Plan::kTileM), across = ceil_div(n(), Plan::kTileN);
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
