// What the parts of the direct kernel agree on: how k is divided, a block's sizes, and its shared memory.
#pragma once
#include "doubt.cuh"
#include "ffma.cuh"
#include "stages.cuh"

namespace gemmsmith {

constexpr int kLargestCluster = 8;

// How many blocks should share each tile's k, or 1 if `slices` that a further kernel adds would end sooner. Costs are
// in steps of k. A cluster lies within one group of multiprocessors, so large ones leave some idle.
inline int balanced_cluster(int64_t tiles, int steps, int resident, int slices) {
  constexpr int kTileCost = 6, kGatherCost = 4, kReductionCost = 9;
  const auto cost = [&](int parts, int room, int more) {
    return (tiles * parts + room - 1) / room * (ceil_div(steps, parts) + kTileCost + more);
  };
  int64_t least = cost(slices, resident, 0) + (slices > 1) * (kReductionCost + slices / 12);
  int best = 1;
  for (int size = 2; size <= kLargestCluster && size <= steps && tiles < 2 * resident; ++size) {
    const int room = resident - (size > 2) * resident * (size - 1) / 26;
    const int64_t own = cost(size, room, kGatherCost - kGatherCost / size);
    if (own < least) least = own, best = size;
  }
  return best;
}

// A product whose k is cut into slices, or shared by the blocks of a cluster, but not both.
template <typename Plan, int kCluster>
struct Clustered : Tiled<Plan> {
  static constexpr int kPasses = 3;
  static constexpr bool kScaled = true;
  static constexpr Route kRouteA = Route::kSplitInRegisters, kRouteB = Route::kSplitInStages;
  int given_cluster = kCluster, block_steps;

  explicit Clustered(const Call& call) : Tiled<Plan>(call) {
    if constexpr (kCluster == kAny) {
      const int steps = ceil_div(this->k(), Plan::kStepK);
      const int64_t tiles = call.batch * ceil_div(this->m(), Plan::kTileM) * ceil_div(this->n(), Plan::kTileN);
      given_cluster = balanced_cluster(tiles, steps, Plan::kResidentTiles, this->slices());
      if (given_cluster > 1) this->given_slices = 1, this->given_steps = steps;
    }
    block_steps = ceil_div(this->steps(), given_cluster);
  }

  HOST_DEVICE int cluster() const { return known_or(kCluster, given_cluster); }
};

// One block's share of the product.
struct Share {
  Tile tile;
  int rank, first_step;  // in its cluster, and in the tile's slice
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

  struct Stages {
    uint8_t left[kStages][kBlockM * 128], right[kStages][kBlockN * 128];  // as float32
  };
  struct Results {
    alignas(16) float sums[kBlockM][kBlockN + 8];  // padded against bank conflicts
    typename Plain::Shared plain;
    int listed[kMostListed], doubted;
  };
  static_assert(sizeof(Results) <= sizeof(Stages));

  struct alignas(1024) Shared {
    union {
      Stages stages;
      Results results;
    };
    uint8_t halves[kSplitBuffers][kBlockN * 128];  // B, split
    float factors[kSplitBuffers][kBlockN];         // for each column's sums, before those halves are multiplied
    Trust rows[kBlockM], columns[kBlockN];
    Barrier full[kStages];
  };

  // It is worked out afresh after the summing, which has no registers to spare.
  __device__ static Share share(const P& p) {
    unsigned cluster, rank;
    asm volatile("mov.u32 %0, %%clusterid.x; mov.u32 %1, %%cluster_ctarank;" : "=r"(cluster), "=r"(rank));
    return {p.tile(cluster), int(rank), int(rank) * p.block_steps};
  }
};

}  // namespace gemmsmith
