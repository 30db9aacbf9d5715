// C = 4096x4096 @ (4096x4096).T in float32, for sm_90a.
//
// Template: matmul/cuda/wgmma.cu.j2
// Config:   wgmma block_m=128 block_n=128 stages=5 cluster=1 promote_every=4 raster=8 split_k=1 register_split=0 swap_ab=0 overlap=0 stage_split=0 pack_meanwhile=1 stream_k=1
// Command:  gemmsmith tune 4096x4096 4096x4096 --name square --device cuda --trials 32 --seed 0
//
// float32 on FP16 tensor cores, in four steps:
//  1. Pack. Each line (a row of A, a column of B) is scaled by a power of two that suits its largest value.
//     Each value is split into two halves, hi = half(x) and lo = half((x - hi) * 2^11). Together they hold 22 bits
//     and a sign each, so these conversions are no drop to half precision.
//  2. Multiply. hi*hi is summed apart from hi*lo + lo*hi. Tensor cores truncate as they accumulate, so short runs of
//     the first are added up in ordinary float32. The split and this promotion are Ootomo and Yokota's (2022).
//  3. Doubt. Values far below their line's peak lose bits in FP16. How many there are bounds the harm to
//     each output. An output that is too small for that bound is marked, as is one that float32 would give exactly.
//  4. Repair. Marked outputs are summed again, without waiting for the host, in float64 if the GPU is fast at it.
//
// The multiplying kernel, in wgmma_kernel.cuh, is persistent. In each block one thread feeds a ring of k-blocks by TMA,
// and each summing warpgroup takes 64 lines of the tile. A cluster of blocks loads each k-block once.

#include "include/float32.cuh"
#include "include/pipeline.cuh"
#include "include/wgmma_kernel.cuh"
#include "include/sum_shared.cuh"  // sums the stages as they are
#include "include/pack_meanwhile.cuh"  // packs most of one operand while the first tiles are summed
#include "include/store.cuh"  // stores a tile through shared memory
#include "include/bulk_store.cuh"  // stores most tiles by TMA instead

namespace gemmsmith {
namespace {

// ---- Problem

struct Spec : Formats<Float32, Float32, Float32> {
  static constexpr int kBatch = 1, kM = 4096, kN = 4096, kK = 4096;
  static constexpr int64_t kLda = 4096, kLdb = 4096, kLdc = 4096;
  static constexpr int64_t kAStep = 0, kBStep = 0, kCStep = 0;
  static constexpr bool kTransposeA = false, kTransposeB = true;
  static constexpr bool kComplex = false, kStrided = false, kBias = false, kActivation = false, kPaired = false, kExtras = false;
  static constexpr int kInputs = 0;
  static constexpr Structure kStructure = Structure::kFull;
};

// ---- Config

struct Plan : Spec {
  static constexpr int kTileM = 128, kTileN = 128, kStepK = 32;
  static constexpr int kRaster = 8, kSplitK = 1, kResidentTiles = 132;
  static constexpr bool kStreamK = true;
  static constexpr int kSummingWarps = 8;  // of a tile
  static constexpr int kPasses = 3;
  static constexpr bool kScaled = true;
  static constexpr Route kRouteA = Route::kPackedMeanwhile, kRouteB = Route::kPacked;
  static constexpr int kLinesBeforehand = 1024;
  static constexpr bool kRepairsInFloat64 = true;
  static constexpr int kPatchM = 64, kPatchN = 128, kRepairSlices = 1, kResidentPatches = 264;
  static constexpr int64_t kWorkspaceLimitBytes = 2147483648;
};
using Problem = Tiled<Plan>;

struct Config {
  static constexpr int kBlockM = 128, kBlockN = 128, kStages = 5;
  static constexpr int kClusterM = 1, kClusterN = 1;
  static constexpr bool kOverlap = false;  // a tile is stored while the next is summed
  static constexpr bool kStoresInBulk = true;  // there is room to stage a whole tile for TMA
  static constexpr bool kStaggers = false;  // tiles may start at different k-blocks
  static constexpr bool kAnyShape = false, kTakesUnalignedRows = false;
  static constexpr int kHeldOperand = -1;  // the epilogue's operand that is loaded ahead, or -1

  // How many k-blocks the tensor cores sum before the sum is promoted to ordinary float32, or 0 for all.
  __device__ static int promote_every(int k) { return 4; }

  // d = a @ b, plus d if `accumulate`, for 64 x 128 sums of 16 terms. a and b describe shared memory.
  template <int kTransposeA = 0, int kTransposeB = 0>
  __device__ __forceinline__ static void wgmma(float (&d)[64], uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %64, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, %66, %65, keep, 1, 1, %67, %68; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
          "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
          "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]),
          "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
          "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
        : "r"(int(accumulate)), "l"(b), "l"(a), "n"(kTransposeA), "n"(kTransposeB));
  }
};

// ---- Kernel

using Kernel = Block<Problem, Config>;
static_assert(sizeof(Kernel::Shared) == 230400, "Wgmma.smem_bytes disagrees with Shared");

constexpr auto queue_multiply = queue_wgmma<Kernel>;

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
