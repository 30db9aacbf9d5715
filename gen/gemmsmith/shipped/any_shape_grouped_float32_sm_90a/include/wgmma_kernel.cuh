// The persistent kernel that multiplies on Hopper. B is a Block, and its warpgroups have these roles:
//  - The first one or two sum 64 lines of the tile each, and store them.
//  - In the next, one thread fills the ring by TMA. Three of its warps may pack an operand meanwhile.
//  - A further one may split the right operand in each stage before it is summed.
#pragma once
#include "jobs.cuh"
#include "join.cuh"

namespace gemmsmith {

// An operand that is split in registers is read where it lies, so it can be on its way while the other is being packed.
template <typename B>
__device__ inline void prefetch_first_blocks(const typename B::P& p, const Workspace& w, const typename B::Maps& maps) {
  using Left = typename B::Left;
  const Part part = B::part_at(p, w, blockIdx.x / B::kCluster);
  const Tile tile = B::my_tile(p, part.tile);
#pragma unroll 1
  for (int step = 0; step < min(part.steps, 2); ++step)
    prefetch_share<Left, B::kBlockM, B::kClusterN>(p, maps.left, tile, B::left_line(tile),
                                                   B::block_at(part, step, Left::read_once(p)));
}

// Whether TMA can load the operands. Those that are read where they lie may have unaligned rows.
template <typename B>
HOST_DEVICE bool loads_by_tma(const typename B::P& p, const Workspace& w) {
  if (!B::kTakesUnalignedRows) return true;
  return Feed<typename B::Left>(p, w).aligned() && (!B::kSplitsInStages || Feed<typename B::Right>(p, w).aligned());
}

// The loading role. It is one thread's work, or without kByTma a warpgroup's, which itself copies what is not packed.
// kOnce is Left::read_once(p). Asking that for each k-block would take issue slots from the warps that sum.
template <typename B, bool kOnce, bool kByTma = true>
__device__ __forceinline__ void load_tiles(const typename B::P& whole, const Workspace& w,
                                           const typename B::Maps& maps, typename B::Shared& shared) {
  using Left = typename B::Left;
  using Right = typename B::Right;
  constexpr bool kRightByTma = kByTma || !B::kSplitsInStages;
  constexpr int kWarp = 4 * B::kGroups;
  const bool leads = kByTma || threadIdx.x % 128 == 0;
  typename B::Place place;
  for (Dealer<B> dealer;;) {
    Job job;
    if (leads) job = dealer.deal(whole, w, shared, place);
    if constexpr (!kByTma) __syncwarp(), sync_group(kWarp), job = shared.jobs[place.stage], sync_group(kWarp);
    if (!job.part.steps) break;
    const auto& p = seen_by(job, whole);
    const Tile& tile = job.tile;
    const int &left_line = B::left_line(tile), &right_line = B::right_line(tile);
    if constexpr (Left::kMeanwhile) typename B::Meanwhile{p, w}.await(tile, left_line, B::kBlockM);
    if constexpr (Right::kMeanwhile) typename B::Meanwhile{p, w}.await(tile, right_line, B::kBlockN);
    job.part.steps = in_place(job.part.steps);  // a known count would be unrolled all the same, and spill
#pragma unroll 1
    for (int step = 0; step < job.part.steps; ++step, place.advance()) {
      const int block = B::block_at(job.part, step, kOnce);
      Barrier& full = shared.full[place.stage];
      uint8_t *left = shared.left[place.stage], *right = shared.right[place.stage];
      shared.empty[place.stage].wait(place.parity ^ 1);
      if (leads) {
        full.arrive_expecting(kByTma * sizeof(shared.left[0]) + kRightByTma * sizeof(shared.right[0]));
        if constexpr (kByTma)
          load_share<Left, B::kBlockM, B::kClusterN>(p, maps.left, tile, left_line, block, left, full, kOnce);
        if constexpr (kRightByTma)
          load_share<Right, B::kBlockN, B::kClusterM>(p, maps.right, tile, right_line, block, right, full,
                                                      Right::read_once(p));
      }
      if constexpr (!kByTma) {
        __syncwarp(), copy_unaligned<Left, B::kBlockM>(p, tile, left_line, block, left);
        if constexpr (!kRightByTma) copy_unaligned<Right, B::kBlockN>(p, tile, right_line, block, right);
        full.arrive_after_copies();
      }
      if (leads && step == max(0, job.part.steps - dealer.kStepsAhead)) dealer.ask(whole, w);
    }
  }
  if (leads) shared.full[place.stage].arrive();  // for the last job
  if constexpr (!kByTma) shared.full[place.stage].arrive(), copy_commit(), copy_wait<0>();  // to outlive its copies
}

// The summing role: one warp's whole work.
template <typename B>
__device__ __forceinline__ void sum_tiles(const typename B::P& whole, const Workspace& workspace,
                                          const typename B::Maps& maps, typename B::Shared& shared, int warp) {
  using Store = typename B::Store;
  typename B::Place place;
  if constexpr (B::kSplitsInStages) {
    for (Barrier& full : shared.full) full.arrive();  // as after each k-block
  }
  Store out = {};
  auto& staging = reinterpret_cast<typename Store::Staging&>(shared.staging[warp]);
  typename B::Sums total = {};
  bool waiting = false;  // whether the tile before has yet to be stored, which only happens with kOverlap
  const auto store_waiting = [&](int part, int parts) {
    if constexpr (B::kOverlap) {
      const int each = ceil_div(Store::kPanels, parts), first = part * each;
      if (waiting && first < Store::kPanels) {
        if constexpr (B::kStoresByTma) out.store(maps.c, staging, first, first + each);
        else out.store(whole, workspace, total, staging, first, first + each);
      }
    }
  };
  Job& job = shared.held_jobs[warp];
  const auto own_tile = [&] {
    Tile tile = job.tile;
    B::left_line(tile) += 16 * warp;
    return tile;
  };
  while (const int steps = take_job<B>(shared, place, job)) {
    const auto& p = seen_by(job, whole);
    const auto& w = seen_by(p, workspace);
    [[maybe_unused]] typename B::Bulk bulk;
    const auto fetch_epilogue = [&] {
      if constexpr (B::kFetchesEpilogue) out.fetch(p, job.tile, 16 * warp);
      if constexpr (B::kStoresInBulk) bulk.fetch(p, w, own_tile());
    };
    Summer<B> summer(warp);
    summer.sum(p, B::P::kStreamK ? steps : p.steps(), shared, place, total, store_waiting, fetch_epilogue);
    if constexpr (B::P::kInputs > 0 && !B::kStoresByTma) Store::prefetch_operands(p, own_tile());
    bool joined = true;
    if constexpr (B::P::kStreamK) joined = join<typename B::P, B::kCluster>(w, job.part, total, summer.scales);
    if constexpr (B::kSplitsInRegisters) summer.scales.trust(p.steps(), B::Left::packed(w), out.split);
    if constexpr (B::kStoresInBulk) {
      if (bulk.store(p, w, maps.c, own_tile(), out.split, total, joined, shared.staging, warp)) continue;
    }
    if (!joined) continue;
    if constexpr (B::kStoresByTma) out.begin(p, own_tile(), total, staging);
    else out.begin(p, w, own_tile());
    if constexpr (B::kOverlap) waiting = true;
    else out.store(p, w, total, staging);
  }
  store_waiting(0, 1);
  if constexpr (B::kStoresByTma || B::kStoresInBulk) tma_store_wait();  // shared memory must outlive the stores
}

template <typename B>
__device__ __forceinline__ typename B::Shared& shared_memory() {
  extern __shared__ typename B::Shared memory[];
  if constexpr (!B::kSplitsInRegisters) return *memory;
  else return held_shared_memory<typename B::Shared>();
}

template <typename B>
__global__ void __cluster_dims__(B::kCluster, 1, 1) __launch_bounds__(B::kThreads, 1)
wgmma_multiply(const __grid_constant__ typename B::Maps maps, const typename B::P p, const Workspace w) {
  constexpr int kGroups = B::kGroups;
  typename B::Shared& shared = shared_memory<B>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that the roles are warp-uniform
  const bool by_tma = loads_by_tma<B>(p, w);
  if (threadIdx.x < B::kStages) {
    shared.full[threadIdx.x].init(1 + 128 * (!by_tma + B::kSplitsInStages * kGroups));
    shared.empty[threadIdx.x].init(4 * kGroups * B::kCluster);
    if constexpr (B::kSplitsInStages) shared.notes.split[threadIdx.x].init(128);
  }
  if (B::kCluster > 1 && threadIdx.x - 64 < B::kSlots) shared.dealt[threadIdx.x - 64].init(1);
  if (threadIdx.x == 32 && by_tma) prefetch_map(maps.left), prefetch_map(maps.right);
  __syncthreads();
  if (B::kCluster > 1) cluster_arrive(), cluster_wait();  // the barriers exist before a neighbour signals them
  let_next_start();
  if constexpr (B::kSplitsInRegisters && !B::kSplitsInStages && !B::P::kGrouped) {
    if (threadIdx.x == 32 && by_tma) prefetch_first_blocks<B>(p, w, maps);
    __syncwarp();
  }
  // With nothing packed and no groups to list, the kernel before only clears the marks.
  if (!B::kSplitsInStages || B::P::kGrouped || warp / 4 < kGroups) await_previous();

  if (warp / 4 == kGroups) {
    if constexpr (kGroups == 2) shrink_registers<B::kLoadingRegisters>();
    if (!by_tma) {
      if constexpr (B::kTakesUnalignedRows) load_tiles<B, false, false>(p, w, maps, shared);
    } else if (B::kPacksMeanwhile && warp % 4) {
      if constexpr (B::kPacksMeanwhile) typename B::Meanwhile{p, w}.pack();
    } else if (warp % 4 == 0 && is_elected()) {
      B::Left::read_once(p) ? load_tiles<B, true>(p, w, maps, shared) : load_tiles<B, false>(p, w, maps, shared);
    }
    __syncwarp();
  } else if (B::kSplitsInStages && warp / 4 > kGroups) {
    if constexpr (B::kSplitsInStages) {
      if constexpr (kGroups == 2) shrink_registers<B::kSplittingRegisters>();
      StageSplitter<B>::split_tiles(p, w, shared, warp % 4);
    }
  } else {
    if constexpr (kGroups == 2) grow_registers<B::kSummingRegisters>();
    sum_tiles<B>(p, w, maps, shared, warp);
  }
  if (B::kCluster > 1) cluster_arrive(), cluster_wait();  // and until its last signal
}

template <typename B>
void queue_wgmma(Queue& queue, const typename B::P& p, const Workspace& w) {
  constexpr int kSharedBytes = sizeof(typename B::Shared);
  const bool by_tma = loads_by_tma<B>(p, w);
  typename B::Maps maps = {};
  if (by_tma) maps.left = operand_map(queue, Feed<typename B::Left>(p, w), B::kBlockM, B::kClusterN);
  if (by_tma || !B::kSplitsInStages)
    maps.right = operand_map(queue, Feed<typename B::Right>(p, w), B::kBlockN, B::kClusterM);
  if constexpr (B::kStoresInBulk) maps.c = B::Bulk::map(queue, p, w);
  if constexpr (B::kStoresByTma) {
    const bool halves = p.halves();
    maps.c = tensor_map(queue, p.c, {p.n() >> halves, p.m(), p.batch(), p.ldc() >> halves, p.c_step() >> halves}, 16);
  }
  // The fewest clusters that need no further wave: all stay busy to the end, and power goes to no others.
  const int parts = B::part_count(p, w);
  const int resident = queue.prepare<wgmma_multiply<B>>(B::kThreads, kSharedBytes) / B::kCluster;
  const bool uneven = B::P::kGrouped || (B::P::kStreamK && w.last_wave.tiles);  // then its parts differ in length
  const int clusters = uneven ? min(parts, max(resident, 1)) : ceil_div(parts, ceil_div(parts, max(resident, 1)));
  queue.launch<wgmma_multiply<B>>({clusters * B::kCluster, B::kThreads, kSharedBytes}, maps, p, w);
}

}  // namespace gemmsmith
