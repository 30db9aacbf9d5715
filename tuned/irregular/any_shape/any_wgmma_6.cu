// C = A @ B of any shape in float32, for sm_90a.
//
// Template: cuda/wgmma.cu.j2
// Config:   wgmma block_m=128 block_n=96 stages=6 cluster=1 promote_every=4 raster=8 split_k=0 register_split=1 swap_ab=1 overlap=0 stage_split=0 pack_meanwhile=0 stream_k=1
// Command:  gemmsmith tune 8205x2949 2949x5921 --name irregular --device cuda --trials 32 --seed 0
//
// float32 on FP16 tensor cores, in four steps:
//  1. Pack. Each line (a row of A, a column of B) is scaled by a power of two that suits its largest value.
//     Each value is split into two halves, hi = half(x) and lo = half((x - hi) * 2^11). Together they hold 22 bits
//     and a sign each, so these conversions are no drop to half precision.
//     Only A is packed beforehand: B is read where it lies, and scaled and split in registers.
//  2. Multiply. hi*hi is summed apart from hi*lo + lo*hi. Tensor cores truncate as they accumulate, so short runs of
//     the first are added up in ordinary float32. The split and this promotion are Ootomo and Yokota's (2022).
//  3. Doubt. Values far below their line's peak lose bits in FP16. How many there are bounds the harm to
//     each output. An output that is too small for that bound is marked.
//  4. Repair. Marked outputs are summed again, without waiting for the host, in float64 if the GPU is fast at it.
//
// The multiplying kernel is persistent. In each block one thread feeds a ring of k-blocks by TMA, and each of the
// other warpgroups sums 64 columns of the tile with wgmma. A cluster of kClusterM x kClusterN blocks loads each k-block once.
// The tiles of the last wave are cut along k, so that every block has a part of it.

#include "../include/float32.cuh"
#include "../include/join.cuh"
#include "../include/pipeline.cuh"
#include "../include/ring.cuh"
#include "../include/splitter.cuh"
#include "../include/store.cuh"

namespace gemmsmith {
namespace {

// ---- Problem

struct Spec : Formats<Float32, Float32, Float32> {
  static constexpr int kBatch = kAny, kM = kAny, kN = kAny, kK = kAny;
  static constexpr int64_t kLda = kAny, kLdb = kAny, kLdc = kAny;
  static constexpr int64_t kAStep = kAny, kBStep = kAny, kCStep = kAny;
  static constexpr bool kTransposeA = TRANSPOSE_A, kTransposeB = TRANSPOSE_B;  // 0 or 1: each layout has its own build
  static constexpr bool kComplex = false, kStrided = true, kBias = false, kActivation = false, kPaired = false;
  static constexpr int kInputs = 0;
  static constexpr Structure kStructure = Structure::kFull;
};

// ---- Config

constexpr int kBlockM = 128, kBlockN = 96, kStages = 6;
constexpr int kClusterM = 1, kClusterN = 1, kCluster = kClusterM * kClusterN;
constexpr int kGroups = kBlockM / 64, kThreads = 128 * (kGroups + 1);

// The k-blocks that the tensor cores sum by themselves.
__device__ inline int promote_every(int k) { return k >= 1536 ? 4 : k >= 384 ? 2 : 1; }

struct Plan : Spec {
  static constexpr int kTileM = kBlockN * kClusterN, kTileN = kBlockM * kClusterM, kStepK = 32;
  static constexpr int kRaster = 8, kSplitK = kAny, kResidentTiles = 132;
  static constexpr bool kStreamK = true;
  static constexpr int kSummingWarps = 8;  // of a tile
  static constexpr int kPasses = 3;
  static constexpr bool kScaled = true;
  static constexpr Route kRouteA = Route::kPacked, kRouteB = Route::kSplitInRegisters;
  static constexpr bool kRepairsInFloat64 = true;
  static constexpr int kPatchM = 64, kPatchN = 128, kRepairSlices = kAny, kResidentPatches = 264;
  static constexpr int64_t kWorkspaceLimitBytes = 2147483648;
};
using Problem = Tiled<Plan>;

// ---- Kernel

// The tensor cores take only their left operand from registers, so they work out the transpose of C.
using Left = SideB<Problem>;
using Right = SideA<Problem>;
using Store = StagedStore<Problem, kBlockN>;
using Place = RingPlace<kStages>;
using Sums = float[kBlockN / 2];  // a thread's share of 64 x kBlockN

// A stage is refilled only after every summing warp of the cluster has read it.
struct alignas(1024) Shared {
  uint8_t left[kStages][kBlockM * Left::kBlockBytes], right[kStages][kBlockN * Right::kBlockBytes];
  Store::Staging staging[4 * kGroups];
  Barrier full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) == 193536, "Wgmma.smem_bytes disagrees with Shared");

struct Maps {
  CUtensorMap left, right;
};

__device__ __forceinline__ void wgmma(Sums& d, const Fragment& a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep; setp.ne.b32 keep, %48, 0; wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
      "}, {%50, %51, %52, %53}, %49, keep, 1, 1, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
        "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
        "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47])
      : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

HOST_DEVICE inline int part_count(const Problem&, const Workspace& w) { return w.last_wave.parts(); }
__device__ inline Part part_at(const Problem&, const Workspace& w, int index) { return w.last_wave.part(index); }

__device__ inline Tile my_tile(const Problem& p, int index) {
  Tile tile = p.tile(index);
  tile.column += blockIdx.x % kClusterM * kBlockM, tile.row += blockIdx.x % kClusterN * kBlockN;
  return tile;
}

// Tiles that stream their rows in step would all ask the same few channels of memory at once. So each starts at a
// k-block of its own, and wraps around.
__device__ inline int block_at(const Part& part, int step, bool once) {
  return part.first_step + (once && Feed<Left>::kKMajor ? (step + 10u * part.tile) % part.steps : step);
}

// The left operand is read where it lies, so it can be on its way while the right one is still being packed.
__device__ inline void prefetch_first_blocks(const Problem& p, const Workspace& w, const Maps& maps) {
  const Part part = part_at(p, w, blockIdx.x / kCluster);
  const Tile tile = my_tile(p, part.tile);
#pragma unroll 1
  for (int step = 0; step < min(part.steps, 2); ++step)
    prefetch_share<Left, kBlockM, kClusterN>(p, maps.left, tile, tile.column, block_at(part, step, Left::read_once(p)));
}

// kOnce is Left::read_once(p). Asking that for each k-block would take issue slots from the warps that sum.
// One thread's work, or without kByTma the whole warpgroup's.
template <bool kOnce, bool kByTma = true>
__device__ __forceinline__ void load_tiles(const Problem& p, const Workspace& w, const Maps& maps, Shared& shared) {
  Place place;
  for (int index = blockIdx.x / kCluster; index < part_count(p, w); index += gridDim.x / kCluster) {
    const Part part = part_at(p, w, index);
    const Tile tile = my_tile(p, part.tile);
#pragma unroll 1
    for (int step = 0; step < part.steps; ++step, place.advance()) {
      const int block = block_at(part, step, kOnce);
      Barrier& full = shared.full[place.stage];
      uint8_t *left = shared.left[place.stage], *right = shared.right[place.stage];
      shared.empty[place.stage].wait(place.parity ^ 1);
      if (kByTma || threadIdx.x % 128 == 0) {
        full.arrive_expecting(kByTma * sizeof(shared.left[0]) + sizeof(shared.right[0]));
        if (kByTma) load_share<Left, kBlockM, 1>(p, maps.left, tile, tile.column, block, left, full, kOnce);
        load_share<Right, kBlockN, kClusterM>(p, maps.right, tile, tile.row, block, right, full, Right::read_once(p));
      }
      if (!kByTma) __syncwarp(), copy_unaligned<Left, kBlockM>(p, tile, tile.column, block, left, full);
    }
  }
  if (!kByTma) copy_commit(), copy_wait<0>();  // a thread must outlive its copies
}

// While one warpgroup splits a k-block, the tensor cores work for the other. A warp's own instructions, end to end,
// set the pace, so it asks about the next stage early and never waits for an answer that it has.
__device__ __forceinline__ void sum_tile(const Problem& p, int blocks, Shared& shared, Place& place,
                                         Splitter<Feed<Left>::kKMajor>& splitter, Sums& total) {
  const int every = promote_every(p.k());
  Sums run, correction;
  int previous = 0;
  bool arrived = false;
  clear(run), clear(correction);  // left unset, they would hold registers that the store needs
  clear(total), pin(run), pin(correction);
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    const int stage = place.stage;
    const bool fresh = (block & (every - 1)) == 0;
    if (!arrived) shared.full[stage].wait(place.parity);
    splitter.fetch(shared.left[stage]);
    place.advance();
    wgmma_wait<0>(), pin(run), pin(correction);
    if (splitter.survey()) {
      const float factors[] = {splitter.shrink(0), splitter.shrink(1)};
      if (block > 0) {
#pragma unroll
        for (int i = 0; i < kBlockN / 2; ++i)
          total[i] *= factors[i / 2 % 2], run[i] *= factors[i / 2 % 2], correction[i] *= factors[i / 2 % 2];
      }
    }
    if (fresh && block > 0) {
#pragma unroll
      for (int i = 0; i < kBlockN / 2; ++i) total[i] += run[i];
    }
    arrived = shared.full[place.stage].test(place.parity);
    Fragment hi[2], lo[2];
    splitter.split(0, hi[0], lo[0]), splitter.split(1, hi[1], lo[1]);
    pin(run), pin(correction);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      wgmma(run, hi[step], descriptor<Right>(shared.right[stage], step), step > 0 || !fresh);
      wgmma(correction, lo[step], descriptor<Right>(shared.right[stage], step), step > 0 || block > 0);
      if (Right::kSplit) wgmma(correction, hi[step], descriptor<Right>(shared.right[stage], step + 2), true);
    }
    wgmma_commit();
    if (block > 0) release<kCluster>(shared.empty[previous]);
    previous = stage;
  }
  wgmma_wait<0>(), pin(run), pin(correction);
  release<kCluster>(shared.empty[previous]);
#pragma unroll
  for (int i = 0; i < kBlockN / 2; ++i) total[i] = corrected(total[i] + run[i], correction[i]);
}

// A summing warp's whole work.
__device__ __forceinline__ void sum_tiles(const Problem& p, const Workspace& w, Shared& shared, int warp) {
  Place place;
  Store out = {};
  Sums total = {};
  for (int index = blockIdx.x / kCluster; index < part_count(p, w); index += gridDim.x / kCluster) {
    const int blocks = part_at(p, w, index).steps;
    if (!blocks) continue;
    Splitter<Feed<Left>::kKMajor> splitter(warp);
    sum_tile(p, blocks, shared, place, splitter, total);
    const Part part = part_at(p, w, in_place(index));
    if (!join<Problem, kCluster>(w, part, total, splitter)) continue;
    for (int i = 0; i < 2; ++i) out.split[i] = splitter.trust(i, p.steps(), Left::packed(w));
    Tile tile = my_tile(p, part.tile);
    tile.column += 16 * warp;
    out.begin(p, w, tile);
    out.store(p, w, total, shared.staging[warp]);
  }
}

__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
wgmma_multiply(const __grid_constant__ Maps maps, const Problem p, const Workspace w) {
  extern __shared__ Shared memory[];
  // The shuffle keeps the address in a register. Working it out again would delay every k-block.
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that the roles are warp-uniform
  const bool by_tma = Feed<Left>(p, w).aligned();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(by_tma ? 1 : 1 + 128);
    shared.empty[threadIdx.x].init(4 * kGroups * kCluster);
  }
  if (threadIdx.x == 32 && by_tma) prefetch_map(maps.left), prefetch_map(maps.right);
  __syncthreads();
  if (kCluster > 1) cluster_arrive(), cluster_wait();  // the barriers exist before a neighbour signals them
  let_next_start();
  if (threadIdx.x == 32 && by_tma) prefetch_first_blocks(p, w, maps);
  __syncwarp();
  await_previous();

  if (warp / 4 == kGroups) {
    if constexpr (kGroups == 2) shrink_registers<24>();
    if (!by_tma) load_tiles<false, false>(p, w, maps, shared);
    else if (threadIdx.x % 128 == 0)
      Left::read_once(p) ? load_tiles<true>(p, w, maps, shared) : load_tiles<false>(p, w, maps, shared);
    __syncwarp();
  } else {
    if constexpr (kGroups == 2) grow_registers<240>();
    sum_tiles(p, w, shared, warp);
  }
  if (kCluster > 1) cluster_arrive(), cluster_wait();  // and until its last signal
}

void queue_multiply(Queue& queue, const Problem& p, const Workspace& w) {
  const Feed<Left> left(p, w);
  const Maps maps = {
      !left.aligned() ? CUtensorMap{} : operand_map(queue, left, kBlockM, kClusterN),
      operand_map(queue, Feed<Right>(p, w), kBlockN, kClusterM),
  };
  // The fewest clusters that need no further wave: all stay busy to the end, and power goes to no others.
  const int parts = part_count(p, w), resident = queue.prepare<wgmma_multiply>(kThreads, sizeof(Shared)) / kCluster;
  const int clusters = ceil_div(parts, ceil_div(parts, max(resident, 1)));
  queue.launch<wgmma_multiply>({clusters * kCluster, kThreads, sizeof(Shared)}, maps, p, w);
}

}  // namespace
}  // namespace gemmsmith

extern "C" int gemmsmith_convention() { return kConvention; }

extern "C" int64_t gemmsmith_workspace_bytes(const Call* call) {
  using namespace gemmsmith;
  return workspace_bytes(largest_slab(Problem(*call)));
}

// The bytes in which an operand (0 for A, 1 for B) can stay packed, or 0. Calls with the same `layout` can share them.
extern "C" int64_t gemmsmith_packed_bytes(const Call* call, int64_t operand, int64_t* layout) {
  using namespace gemmsmith;
  const Problem p(*call);
  *layout = 4 * p.slices() + Spec::kComplex * (call->conjugate_a + 2 * call->conjugate_b);
  return operand ? kept_bytes<SideB<Problem>>(p) : kept_bytes<SideA<Problem>>(p);
}

// Returns null, or the reason for a failure.
extern "C" const char* gemmsmith_launch(const Call* call) {
  using namespace gemmsmith;
  return queue_pipeline<Problem>(*call, queue_multiply);
}
