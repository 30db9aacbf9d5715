// C = A @ B of any shape in float32, for sm_90a.
//
// Template: matmul/cuda/direct.cu.j2
// Config:   direct block_m=64 block_n=64 stages=3 promote_every=4 split_k=0 cluster=0
// Command:  gemmsmith tune 4096x4096 4096x4096 --name square --device cuda --trials 32 --seed 0
//
// float32 on FP16 tensor cores, in one launch. A block owns one tile, or shares its k with the others of a cluster.
//  1. Split. Each line (a row of A, a column of B) is scaled by a power of two that suits its largest value so far.
//     Each value is split into two halves, hi = half(x) and lo = half((x - hi) * 2^11). Together they hold 22 bits
//     and a sign each, so these conversions are no drop to half precision.
//  2. Multiply. hi*hi is summed apart from hi*lo + lo*hi. Tensor cores truncate as they accumulate, so short runs of
//     the first are added up in ordinary float32. The split and this promotion are Ootomo and Yokota's (2022).
//  3. Repair. A sum that lost bits to underflow, or that float32 would give exactly, is summed again by its block.

#include "../include/float32.cuh"
#include "../include/direct_load.cuh"
#include "../include/direct_store.cuh"

namespace gemmsmith {
namespace {

// ---- Problem

struct Spec : Formats<Float32, Float32, Float32> {
  static constexpr int kBatch = kAny, kM = kAny, kN = kAny, kK = kAny;
  static constexpr int64_t kLda = kAny, kLdb = kAny, kLdc = kAny;
  static constexpr int64_t kAStep = kAny, kBStep = kAny, kCStep = kAny;
  static constexpr bool kTransposeA = TRANSPOSE_A, kTransposeB = TRANSPOSE_B;  // 0 or 1: each layout has its own build
  static constexpr bool kComplex = false, kStrided = true, kBias = false, kActivation = false, kPaired = false, kExtras = false;
  static constexpr int kInputs = 0;
  static constexpr Structure kStructure = Structure::kFull;
};

// ---- Config

struct Plan : Spec {
  static constexpr int kTileM = 64, kTileN = 64, kStepK = 32;
  static constexpr int kRaster = 8, kSplitK = kAny, kResidentTiles = 396;
  static constexpr bool kStreamK = false;
};
using Problem = Clustered<Plan, kAny, 3>;

struct Config {
  static constexpr int kBlockM = 64, kBlockN = 64, kStages = 3;

  // How many k-blocks the tensor cores sum before the sum is promoted to ordinary float32, or 0 for all.
  __device__ static int promote_every(int k) { return k >= 1536 ? 4 : k >= 384 ? 2 : 1; }

  // d = a @ b, plus d if `accumulate`, for 64 x 64 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[32], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
        "}, {%34, %35, %36, %37}, %33, keep, 1, 1, 0; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
};

// ---- Kernel

using Block = DirectBlock<Problem, Config>;
static_assert(sizeof(Block::Shared) == 75776, "Direct.smem_bytes disagrees with Shared");

template <bool kCopies>
__global__ void __launch_bounds__(Block::kThreads, Problem::kResidentBlocks)
direct_multiply(const __grid_constant__ Sources<Block> sources, const __grid_constant__ Problem p, float* partials) {
  Block::Shared& shared = held_shared_memory<Block::Shared>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is the same in all lanes
  const PanelLoader<Block, kCopies> loader(p, sources, shared, warp);
  if (threadIdx.x == Block::kThreads - 1) shared.gathered.init(1);
  __syncthreads();
  await_previous();
  let_next_start();
  Block::Sums sums;
  const Trusts trusts = DirectSummer<Block>(shared, warp).sum(p, loader, sums);
  DirectStore<Block>{p, shared, p.share(), warp}.store(sums, trusts, partials);
}

template <bool kCopies>
void launch(Queue& queue, const Sources<Block>& sources, const Problem& p, float* partials) {
  const Grid grid = {p.tiles() * p.cluster(), Block::kThreads, sizeof(Block::Shared), p.cluster()};
  queue.prepare<direct_multiply<kCopies>>(grid.threads, grid.smem_bytes);
  queue.launch<direct_multiply<kCopies>>(grid, sources, p, partials);
}

void queue_multiply(Queue& queue, const Problem& p, float* partials) {
  const Sources<Block> sources(queue, p);
  queue.follows_kernel = true;  // it may start beside the caller's last kernel, since it awaits that one
  constexpr bool kMayCopy = (Spec::kLda | Spec::kLdb | Spec::kAStep | Spec::kBStep) % 4 != 0;
  (sources.by_tma[0] && sources.by_tma[1] ? launch<false> : launch<kMayCopy>)(queue, sources, p, partials);
}

}  // namespace
}  // namespace gemmsmith

extern "C" int gemmsmith_convention() { return kConvention; }

extern "C" int64_t gemmsmith_workspace_bytes(const Call* call) {
  using namespace gemmsmith;
  return partial_bytes(Problem(*call));
}

// Returns null, or the reason for a failure.
extern "C" const char* gemmsmith_launch(const Call* call) {
  using namespace gemmsmith;
  const Problem p(*call);
  float* partials = static_cast<float*>(call->workspace);
  Queue queue(call->stream, int(call->device));
  queue_multiply(queue, p, partials);
  queue_reduction(queue, p, partials);
  queue_other_half<true>(queue, p);  // the split would make x @ x.T differ from its transpose in the last bit
  return queue.failure;
}
