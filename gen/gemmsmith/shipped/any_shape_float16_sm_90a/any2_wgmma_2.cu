// C = A @ B of any shape in float16, for sm_90a.
// Where B is A's transpose, only the tiles of the lower triangle are multiplied, and then mirrored.
//
// Template: matmul/cuda/wgmma.cu.j2
// Config:   wgmma block_m=128 block_n=256 stages=4 cluster=2 promote_every=0 raster=8 split_k=0 register_split=0 swap_ab=0 overlap=0 stage_split=0 pack_meanwhile=0 stream_k=0
// Command:  gemmsmith tune --any-shape --dtype float16 --device cuda --seconds 100 --seed 0
//
// Sums are kept in float32. An operand whose rows start on 16-byte boundaries is read where it lies; any other is
// first packed into one that does.
//
// The multiplying kernel, in wgmma_kernel.cuh, is persistent. In each block one thread feeds a ring of k-blocks by TMA,
// and each summing warpgroup takes 64 lines of the tile. A cluster of blocks loads each k-block once.

#include "include/float16.cuh"
#include "include/pipeline.cuh"
#include "include/wgmma_kernel.cuh"
#include "include/sum_shared.cuh"  // sums the stages as they are
#include "include/store.cuh"  // stores a tile through shared memory

namespace gemmsmith {
namespace {

// ---- Problem

struct Spec : Formats<Float16, Float16, Float16> {
  static constexpr int kBatch = kAny, kM = kAny, kN = kAny, kK = kAny;
  static constexpr int64_t kLda = kAny, kLdb = kAny, kLdc = kAny;
  static constexpr int64_t kAStep = kAny, kBStep = kAny, kCStep = kAny;
  static constexpr bool kTransposeA = TRANSPOSE_A, kTransposeB = TRANSPOSE_B;  // 0 or 1: each layout has its own build
  static constexpr bool kComplex = false, kStrided = true, kBias = false, kActivation = false, kPaired = false, kExtras = false;
  static constexpr int kInputs = 0;
  static constexpr Structure kStructure = Structure::kSymmetric;
};

// ---- Config

struct Plan : Spec {
  static constexpr int kTileM = 256, kTileN = 256, kStepK = 64;
  static constexpr int kRaster = 8, kSplitK = kAny, kResidentTiles = 66;
  static constexpr bool kStreamK = false;
  static constexpr int kPasses = 1;
  static constexpr bool kScaled = false;
  static constexpr Route kRouteA = Route::kInPlace, kRouteB = Route::kInPlace;
  static constexpr int64_t kWorkspaceLimitBytes = 2147483648;
};
using Problem = Tiled<Plan>;

struct Config {
  static constexpr int kBlockM = 128, kBlockN = 256, kStages = 4;
  static constexpr int kClusterM = 2, kClusterN = 1;
  static constexpr bool kOverlap = false;  // a tile is stored while the next is summed
  static constexpr bool kStoresInBulk = false;  // there is room to stage a whole tile for TMA
  static constexpr bool kStaggers = false;  // tiles may start at different k-blocks
  static constexpr bool kAnyShape = true, kTakesUnalignedRows = false;
  static constexpr int kHeldOperand = -1;  // the epilogue's operand that is loaded ahead, or -1

  // How many k-blocks the tensor cores sum before the sum is promoted to ordinary float32, or 0 for all.
  __device__ static int promote_every(int k) { return 0; }

  // d = a @ b, plus d if `accumulate`, for 64 x 256 sums of 16 terms. a and b describe shared memory.
  template <int kTransposeA = 0, int kTransposeB = 0>
  __device__ __forceinline__ static void wgmma(float (&d)[128], uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %128, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
        "}, %130, %129, keep, 1, 1, %131, %132; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
          "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
          "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]),
          "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
          "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]),
          "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]), "+f"(d[70]), "+f"(d[71]),
          "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]), "+f"(d[77]), "+f"(d[78]), "+f"(d[79]),
          "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83]), "+f"(d[84]), "+f"(d[85]), "+f"(d[86]), "+f"(d[87]),
          "+f"(d[88]), "+f"(d[89]), "+f"(d[90]), "+f"(d[91]), "+f"(d[92]), "+f"(d[93]), "+f"(d[94]), "+f"(d[95]),
          "+f"(d[96]), "+f"(d[97]), "+f"(d[98]), "+f"(d[99]), "+f"(d[100]), "+f"(d[101]), "+f"(d[102]), "+f"(d[103]),
          "+f"(d[104]), "+f"(d[105]), "+f"(d[106]), "+f"(d[107]), "+f"(d[108]), "+f"(d[109]), "+f"(d[110]), "+f"(d[111]),
          "+f"(d[112]), "+f"(d[113]), "+f"(d[114]), "+f"(d[115]), "+f"(d[116]), "+f"(d[117]), "+f"(d[118]), "+f"(d[119]),
          "+f"(d[120]), "+f"(d[121]), "+f"(d[122]), "+f"(d[123]), "+f"(d[124]), "+f"(d[125]), "+f"(d[126]), "+f"(d[127])
        : "r"(int(accumulate)), "l"(b), "l"(a), "n"(kTransposeA), "n"(kTransposeB));
  }
};

// ---- Kernel

using Kernel = Block<Problem, Config>;
static_assert(sizeof(Kernel::Shared) == 232448, "Wgmma.smem_bytes disagrees with Shared");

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
