// The persistent kernel that multiplies on Hopper. B is a Block, and its warpgroups have these roles:
//  - The first one or two sum 64 lines of the tile each, and store them.
//  - In the next, one thread fills the ring by TMA. Three of its warps may pack an operand meanwhile.
//  - A further one may split each stage in place before it is summed.
#pragma once
#include "join.cuh"
#include "wgmma_block.cuh"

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

// The loading role. It is one thread's work, or without kByTma a warpgroup's, which copies the left operand itself.
// kOnce is Left::read_once(p). Asking that for each k-block would take issue slots from the warps that sum.
template <typename B, bool kOnce, bool kByTma = true>
__device__ __forceinline__ void load_tiles(const typename B::P& p, const Workspace& w, const typename B::Maps& maps,
                                           typename B::Shared& shared) {
  using Left = typename B::Left;
  using Right = typename B::Right;
  typename B::Place place;
  for (int index = blockIdx.x / B::kCluster; index < B::part_count(p, w); index += gridDim.x / B::kCluster) {
    const Part part = B::part_at(p, w, index);
    const Tile tile = B::my_tile(p, part.tile);
    const int &left_line = B::left_line(tile), &right_line = B::right_line(tile);
    if constexpr (Left::kMeanwhile) typename B::Meanwhile{p, w}.await(tile, left_line, B::kBlockM);
    if constexpr (Right::kMeanwhile) typename B::Meanwhile{p, w}.await(tile, right_line, B::kBlockN);
#pragma unroll 1
    for (int step = 0; step < part.steps; ++step, place.advance()) {
      const int block = B::block_at(part, step, kOnce);
      Barrier& full = shared.full[place.stage];
      uint8_t *left = shared.left[place.stage], *right = shared.right[place.stage];
      shared.empty[place.stage].wait(place.parity ^ 1);
      if (kByTma || threadIdx.x % 128 == 0) {
        full.arrive_expecting(kByTma * sizeof(shared.left[0]) + sizeof(shared.right[0]));
        if constexpr (kByTma)
          load_share<Left, B::kBlockM, B::kClusterN>(p, maps.left, tile, left_line, block, left, full, kOnce);
        load_share<Right, B::kBlockN, B::kClusterM>(p, maps.right, tile, right_line, block, right, full,
                                                    Right::read_once(p));
      }
      if constexpr (!kByTma) __syncwarp(), copy_unaligned<Left, B::kBlockM>(p, tile, left_line, block, left, full);
    }
  }
  if constexpr (!kByTma) copy_commit(), copy_wait<0>();  // a thread must outlive its copies
}

// The summing role: one warp's whole work.
template <typename B>
__device__ __forceinline__ void sum_tiles(const typename B::P& p, const Workspace& w, const typename B::Maps& maps,
                                          typename B::Shared& shared, int warp) {
  using Store = typename B::Store;
  typename B::Place place;
  if constexpr (B::kSplitsInStages) {
    for (Barrier& full : shared.full) full.arrive();  // as after each k-block
  }
  Store out = {};
  typename B::Sums total = {};
  bool waiting = false;  // whether the tile before has yet to be stored, which only happens with kOverlap
  const auto store_waiting = [&](int part, int parts) {
    if constexpr (B::kOverlap) {
      const int each = ceil_div(Store::kPanels, parts), first = part * each;
      if (waiting && first < Store::kPanels) {
        if constexpr (B::kStoresByTma) out.store(maps.c, shared.staging[warp], first, first + each);
        else out.store(p, w, total, shared.staging[warp], first, first + each);
      }
    }
  };
  for (int index = blockIdx.x / B::kCluster; index < B::part_count(p, w); index += gridDim.x / B::kCluster) {
    const int blocks = B::part_at(p, w, index).steps;
    if (B::P::kStreamK && !blocks) continue;
    const auto fetch_epilogue = [&] {
      if constexpr (B::kFetchesEpilogue) out.fetch(p, B::my_tile(p, index), 16 * warp);
    };
    Summer<B> summer(warp);
    summer.sum(p, blocks, shared, place, total, store_waiting, fetch_epilogue);
    int number = index;
    if constexpr (B::P::kStreamK) {
      const Part part = B::part_at(p, w, in_place(index));
      if (!join<typename B::P, B::kCluster>(w, part, total, summer.scales)) continue;
      number = part.tile;
    }
    if constexpr (B::kSplitsInRegisters) {
      for (int i = 0; i < 2; ++i) out.split[i] = summer.scales.trust(i, p.steps(), B::Left::packed(w));
    }
    Tile tile = B::my_tile(p, number);
    B::left_line(tile) += 16 * warp;
    if constexpr (B::kStoresByTma) out.begin(p, tile, total, shared.staging[warp]);
    else out.begin(p, w, tile);
    if constexpr (B::kOverlap) waiting = true;
    else out.store(p, w, total, shared.staging[warp]);
  }
  store_waiting(0, 1);
  if constexpr (B::kStoresByTma) tma_store_wait();  // the block's shared memory must outlive the stores
}

template <typename B>
__device__ __forceinline__ typename B::Shared& shared_memory() {
  extern __shared__ typename B::Shared memory[];
  if constexpr (!B::kSplitsInRegisters) return *memory;
  // The shuffle keeps the address in a register. Working it out again would delay every k-block.
  else return *static_cast<typename B::Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
}

template <typename B>
__global__ void __cluster_dims__(B::kCluster, 1, 1) __launch_bounds__(B::kThreads, 1)
wgmma_multiply(const __grid_constant__ typename B::Maps maps, const typename B::P p, const Workspace w) {
  constexpr int kGroups = B::kGroups;
  typename B::Shared& shared = shared_memory<B>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that the roles are warp-uniform
  const bool by_tma = !B::kTakesUnalignedRows || Feed<typename B::Left>(p, w).aligned();
  if (threadIdx.x < B::kStages) {
    shared.full[threadIdx.x].init(B::kSplitsInStages ? 1 + 128 * kGroups : by_tma ? 1 : 1 + 128);
    shared.empty[threadIdx.x].init(4 * kGroups * B::kCluster);
    if constexpr (B::kSplitsInStages) shared.notes.split[threadIdx.x].init(128);
  }
  if (threadIdx.x == 32 && by_tma) prefetch_map(maps.left), prefetch_map(maps.right);
  __syncthreads();
  if (B::kCluster > 1) cluster_arrive(), cluster_wait();  // the barriers exist before a neighbour signals them
  let_next_start();
  if constexpr (B::kSplitsInRegisters) {
    if (threadIdx.x == 32 && by_tma) prefetch_first_blocks<B>(p, w, maps);
    __syncwarp();
  }
  await_previous();

  // Two summing warpgroups need registers from the others.
  if (warp / 4 == kGroups) {
    if constexpr (kGroups == 2) shrink_registers<B::kPacksMeanwhile ? 72 : 24>();
    if (!by_tma) {
      if constexpr (B::kTakesUnalignedRows) load_tiles<B, false, false>(p, w, maps, shared);
    } else if (B::kPacksMeanwhile && warp % 4) {
      if constexpr (B::kPacksMeanwhile) typename B::Meanwhile{p, w}.pack();
    } else if (threadIdx.x % 128 == 0) {
      B::Left::read_once(p) ? load_tiles<B, true>(p, w, maps, shared) : load_tiles<B, false>(p, w, maps, shared);
    }
    __syncwarp();
  } else if (B::kSplitsInStages && warp / 4 > kGroups) {
    if constexpr (B::kSplitsInStages) {
      if constexpr (kGroups == 2) shrink_registers<56>();
      Summer<B>::split_tiles(p, w, shared, warp % 4);
    }
  } else {
    if constexpr (kGroups == 2) grow_registers<B::kSplitsInStages || B::kPacksMeanwhile ? 216 : 240>();
    sum_tiles<B>(p, w, maps, shared, warp);
  }
  if (B::kCluster > 1) cluster_arrive(), cluster_wait();  // and until its last signal
}

template <typename B>
void queue_wgmma(Queue& queue, const typename B::P& p, const Workspace& w) {
  constexpr int kSharedBytes = sizeof(typename B::Shared);
  const Feed<typename B::Left> left(p, w);
  typename B::Maps maps = {};
  if (!B::kTakesUnalignedRows || left.aligned()) maps.left = operand_map(queue, left, B::kBlockM, B::kClusterN);
  maps.right = operand_map(queue, Feed<typename B::Right>(p, w), B::kBlockN, B::kClusterM);
  if constexpr (B::kStoresByTma) {
    const bool halves = p.halves();
    maps.c = tensor_map(queue, p.c, {p.n() >> halves, p.m(), p.batch(), p.ldc() >> halves, p.c_step() >> halves}, 16);
  }
  // The fewest clusters that need no further wave: all stay busy to the end, and power goes to no others.
  const int parts = B::part_count(p, w);
  const int resident = queue.prepare<wgmma_multiply<B>>(B::kThreads, kSharedBytes) / B::kCluster;
  const int clusters = ceil_div(parts, ceil_div(parts, max(resident, 1)));
  queue.launch<wgmma_multiply<B>>({clusters * B::kCluster, B::kThreads, kSharedBytes}, maps, p, w);
}

}  // namespace gemmsmith
