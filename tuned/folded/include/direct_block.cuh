// What the parts of the direct kernel agree on: how k is divided, a block's sizes, and its shared memory.
#pragma once
#include "doubt.cuh"
#include "ffma.cuh"
#include "stages.cuh"

namespace gemmsmith {

constexpr int kLargestCluster = 8;

// How many blocks should share each tile's k, or 1 if `slices` that a further kernel adds would end sooner. Costs are
// in thirds of a step of k. A multiprocessor holds `together` blocks, which slow each other by a third each. A cluster
// lies within one group of multiprocessors, so large ones leave some idle.
inline int balanced_cluster(int64_t tiles, int steps, int units, int together, int slices) {
  constexpr int kTileCost = 5, kGatherCost = 3, kReductionCost = 18;
  const auto cost = [&](int parts, int room, int more) {
    const int64_t each = (tiles * parts + room - 1) / room, waves = (each + together - 1) / together;
    return (each + 2 * waves) * (ceil_div(steps, parts) + kTileCost + more);
  };
  int64_t least = cost(slices, units, 0) + (slices > 1) * (kReductionCost + slices / 4);
  int best = 1;
  for (int size = 2; size <= kLargestCluster && size <= steps && tiles < 2 * units * together; ++size) {
    const int64_t own = cost(size, units - (size > 2) * units * (size + 2) / 35, kGatherCost - kGatherCost / size);
    if (own < least) least = own, best = size;
  }
  return best;
}

// Divides by multiplying. A block's four divisions would otherwise delay its first load by most of a microsecond.
struct Divisor {
  unsigned by = 1, factor = 0, shift = 0;

  Divisor() = default;
  explicit Divisor(int by) : by(by) {
    while (1u << shift < this->by) ++shift;
    factor = unsigned((((uint64_t(1) << shift) - by) << 32) / by + 1);
  }

  // Returns the remainder, and leaves the quotient in `x`, which is below 2^31.
  __device__ int take_from(unsigned& x) const {
    const unsigned whole = x;
    x = (__umulhi(x, factor) + x) >> shift;
    return whole - x * by;
  }
};

// One block's share of the product.
struct Share {
  Tile tile;
  int rank;  // in its cluster
};

// A product whose k is cut into slices, or shared by the blocks of a cluster, but not both.
template <typename Plan, int kCluster, int kTogether>
struct Clustered : Tiled<Plan> {
  static constexpr int kPasses = 3, kResidentBlocks = kTogether;
  static constexpr bool kScaled = true;
  static constexpr Route kRouteA = Route::kSplitInRegisters, kRouteB = Route::kSplitInStages;
  Divisor ranks, down, across, deep;
  int block_steps, block_rows;  // that a block sums, and that it adds up for its cluster
  Packed side = {};             // for its doubt_each

  explicit Clustered(const Call& call)
      : Tiled<Plan>(call), down(ceil_div(this->m(), Plan::kTileM)), across(ceil_div(this->n(), Plan::kTileN)) {
    int cluster = kCluster;
    if constexpr (kCluster == kAny) {
      const int steps = ceil_div(this->k(), Plan::kStepK);
      const int64_t tiles = call.batch * down.by * across.by;
      cluster = balanced_cluster(tiles, steps, Plan::kResidentTiles / kTogether, kTogether, this->slices());
      if (cluster > 1) this->given_slices = 1, this->given_steps = steps;
    }
    ranks = Divisor(cluster), deep = Divisor(this->slices());
    block_steps = ceil_div(this->steps(), cluster), block_rows = ceil_div(std::min(this->m(), Plan::kTileM), cluster);
    side.doubt_each = doubt_each<SideB<Clustered>>(*this);
  }

  HOST_DEVICE int cluster() const { return known_or(kCluster, int(ranks.by)); }

  __device__ Share share() const {
    unsigned index = blockIdx.x;
    const int rank = ranks.take_from(index);
    if (this->skips()) return {this->tile(index), rank};
    const int row = down.take_from(index), column = across.take_from(index), slice = deep.take_from(index);
    return {{int(index), slice, row * Plan::kTileM, column * Plan::kTileN}, rank};
  }
};

template <typename Problem, typename Config>
struct DirectBlock : Config {
  using P = Problem;
  using Config::kBlockM, Config::kBlockN, Config::kStages;
  using Left = SideA<P>;
  using Right = SideB<P>;
  using Sums = float[kBlockN / 2];  // a thread's share of 64 x kBlockN

  static constexpr int kThreads = 2 * kBlockM;  // a warp for each 16 rows
  static constexpr int kSplitBuffers = 3;       // one is written while the tensor cores may still read the other two
  static constexpr int kMostListed = kBlockM * kBlockN / 256;  // past so many doubts, the whole tile is cheaper
  static constexpr int kPlainN = kBlockN == 96 ? 128 : kBlockN, kPlainThreadM = kPlainN == 128 ? 8 : 4;
  using Plain = FfmaTile<kBlockM, kPlainN, 16, kPlainThreadM, kPlainN / 2 / kPlainThreadM, 8, true>;

  struct Operands {
    uint8_t stages[kStages][kBlockM + kBlockN][128];  // A's lines and then B's, as float32
    uint8_t halves[kSplitBuffers][kBlockN * 128];     // B, split
  };
  struct Results {
    using Row = float[kBlockN + 8];  // padded against bank conflicts
    alignas(16) Row sums[kBlockM], gathered[kBlockM + kLargestCluster - 1];  // its own, and its rows of each block's
    typename Plain::Shared plain;
    int listed[kMostListed], doubted;
  };
  static_assert(sizeof(Results) <= sizeof(Operands));

  struct alignas(1024) Shared {
    union {
      Operands operands;
      Results results;
    };
    float factors[kBlockN];  // for each column's sums
    Trust rows[kBlockM], columns[kBlockN];
    Barrier full[kStages], gathered;
  };
};

}  // namespace gemmsmith
