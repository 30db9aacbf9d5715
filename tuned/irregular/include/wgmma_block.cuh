// What the roles in a block of the wgmma kernel agree on: its sizes, its shared memory, and the parts of the work.
#pragma once
#include "ring.cuh"
#include "stages.cuh"

namespace gemmsmith {

// A source includes only the ones that it uses.
template <typename P, int kWidth, bool kCrowded>
struct StagedStore;
template <typename P, int kWidth, int kHeld>
struct TmaStore;
template <typename P, int kWidth>
struct BulkStore;
template <typename Side>
struct PackerMeanwhile;
template <typename B>
struct StageSplitter;
// Sums one tile. It is in sum_shared.cuh or sum_registers.cuh, by where the left operand is split.
template <typename B, Route kRoute = B::Left::kRoute>
struct Summer;

template <bool kWithC>
struct TensorMaps {
  CUtensorMap left, right;
};
template <>
struct TensorMaps<true> {
  CUtensorMap left, right, c;
};

// What the warpgroup that splits the stages tells the summing warps.
template <typename Config, bool kWanted>
struct SplitNotes {};
template <typename Config>
struct SplitNotes<Config, true> {
  // What each line's sums so far must be multiplied by before a stage's are added, if any splitting warp says so.
  struct alignas(4) Shrinking {
    uint16_t factors[128];  // their leading bits
    bool by_warp[4];
  };
  Barrier split[Config::kStages];
  Shrinking shrinking[Config::kStages];
};

// A block's share of one part.
struct alignas(16) Job {
  Tile tile;
  Part part;
};

template <typename Problem, typename Config>
struct Block : Config {
  using P = Problem;
  using Config::kBlockM, Config::kBlockN, Config::kClusterM, Config::kClusterN, Config::kStages;

  // The tensor cores take only their left operand from registers, so to split B there they work out C.T.
  static constexpr bool kSwapped = P::kRouteB == Route::kSplitInRegisters;
  using Left = Side<P, !kSwapped>;
  using Right = Side<P, kSwapped>;
  static constexpr bool kSplitsInRegisters = Left::kRoute == Route::kSplitInRegisters;
  static constexpr bool kSplitsInStages = Right::kRoute == Route::kSplitInStages;
  static constexpr bool kPacksMeanwhile = Left::kMeanwhile || Right::kMeanwhile;
  static constexpr bool kStoresByTma = Config::kOverlap && !P::kScaled;
  static constexpr bool kFetchesEpilogue = kStoresByTma && P::kBias;  // its operands load while the tile is summed

  static constexpr int kCluster = kClusterM * kClusterN;
  static constexpr int kGroups = kBlockM / 64;  // the summing warpgroups
  static constexpr int kThreads = 128 * (kGroups + 1 + kSplitsInStages);
  static constexpr int kSlots = kStages + 1;  // for the tickets that one block of a cluster sends to the other

  // Two summing warpgroups need registers from the others.
  static constexpr bool kHasRoom = P::kPasses > 1 && !Config::kOverlap && (!kSplitsInRegisters || kBlockN < 128);
  static constexpr int kSplittingRegisters = 56;
  static constexpr int kLoadingRegisters = kPacksMeanwhile ? 72 : kSplitsInStages || kHasRoom ? 40 : 24;
  static constexpr int kSummingRegisters =
      ((kSplitsInStages ? 512 - kSplittingRegisters : 504) - kLoadingRegisters) / 2;

  using Store = std::conditional_t<kStoresByTma, TmaStore<P, kBlockN, Config::kHeldOperand>,
                                   StagedStore<P, kBlockN, Config::kOverlap>>;
  using Meanwhile = PackerMeanwhile<std::conditional_t<Left::kMeanwhile, Left, Right>>;
  using Bulk = std::conditional_t<Config::kStoresInBulk, BulkStore<P, kBlockN>, Store>;
  using Maps = TensorMaps<kStoresByTma || Config::kStoresInBulk>;
  using Place = RingPlace<kStages>;
  using Sums = float[kBlockN / 2];  // a thread's share of 64 x kBlockN

  // A stage is refilled only after every summing warp of the cluster has read it.
  struct alignas(1024) Shared {
    uint8_t left[kStages][kBlockM * Left::kBlockBytes], right[kStages][kBlockN * Right::kBlockBytes];
    typename Bulk::Staging staging[4 * kGroups];
    Job jobs[kStages], held_jobs[4 * (kGroups + kSplitsInStages)];  // see jobs.cuh, also for the tickets
    Barrier full[kStages], empty[kStages], dealt[kSlots];
    int tickets[kSlots];
    SplitNotes<Config, kSplitsInStages> notes;
  };

  // A tile's first line in the left operand and in the right one.
  template <typename AnyTile>
  __device__ static auto& left_line(AnyTile& tile) { return kSwapped ? tile.column : tile.row; }
  template <typename AnyTile>
  __device__ static auto& right_line(AnyTile& tile) { return kSwapped ? tile.row : tile.column; }

  // A part is a whole tile, unless stream-K has cut it along k.
  HOST_DEVICE static int part_count(const P& p, const Workspace& w) {
    if constexpr (P::kStreamK) return w.last_wave.parts();
    else return p.tiles();
  }
  __device__ static Part part_at(const P& p, const Workspace& w, int index) {
    if constexpr (P::kStreamK) return w.last_wave.part(index);
    else if constexpr (P::kGrouped) return {index, Part::kWhole, 0, p.steps_of(index)};
    else return {index, Part::kWhole, 0, p.steps()};
  }

  // This block's share of its cluster's tile.
  __device__ static Tile my_tile(const P& p, int index) {
    Tile tile = p.tile(index);
    left_line(tile) += blockIdx.x % kClusterM * kBlockM, right_line(tile) += blockIdx.x % kClusterN * kBlockN;
    return tile;
  }

  // The k-block of a part's step. `once` says that the left operand streams from memory. If all tiles then went in
  // step, they would ask the same few channels at once. So each starts at a k-block of its own, and wraps around.
  __device__ static int block_at(const Part& part, int step, bool once) {
    if constexpr (!Config::kStaggers) return part.first_step + step;
    else return part.first_step + (once && Feed<Left>::kKMajor ? (step + 10u * part.tile) % part.steps : step);
  }
};

}  // namespace gemmsmith
