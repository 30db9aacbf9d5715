// C = A @ B of any shape in bfloat16, for sm_90a.
// Where B is A's transpose, only the tiles of the lower triangle are multiplied, and then mirrored.
//
// Template: matmul/cuda/mma.cu.j2
// Config:   mma block_m=64 block_n=64 warp_m=32 warp_n=64 stages=4 promote_steps=2 raster=8 split_k=0
// Command:  gemmsmith tune --any-shape --dtype bfloat16 --device cuda --seconds 110 --seed 0
//
// Sums are kept in float32. An operand whose rows start on 16-byte boundaries is read where it lies; any other is
// first packed into one that does.
//
// In the multiplying kernel a block owns one tile of C. All of its threads feed a ring of k-blocks by cp.async, and
// each warp sums kWarpM x kWarpN outputs with mma.sync.

#include "include/bfloat16.cuh"
#include "include/pipeline.cuh"
#include "include/store.cuh"

namespace gemmsmith {
namespace {

// ---- Problem

struct Spec : Formats<Bfloat16, Bfloat16, Bfloat16> {
  static constexpr int kBatch = kAny, kM = kAny, kN = kAny, kK = kAny;
  static constexpr int64_t kLda = kAny, kLdb = kAny, kLdc = kAny;
  static constexpr int64_t kAStep = kAny, kBStep = kAny, kCStep = kAny;
  static constexpr bool kTransposeA = TRANSPOSE_A, kTransposeB = TRANSPOSE_B;  // 0 or 1: each layout has its own build
  static constexpr bool kComplex = false, kStrided = true, kBias = false, kActivation = false, kPaired = false, kExtras = false;
  static constexpr int kInputs = 0;
  static constexpr Structure kStructure = Structure::kSymmetric;
};

// ---- Config

constexpr int kBlockM = 64, kBlockN = 64, kBlockK = 64, kStages = 4;
constexpr int kWarpM = 32, kWarpN = 64;
constexpr int kWarps = kBlockM / kWarpM * (kBlockN / kWarpN), kThreads = 32 * kWarps;

struct Plan : Spec {
  static constexpr int kTileM = kBlockM, kTileN = kBlockN, kStepK = kBlockK;
  static constexpr int kRaster = 8, kSplitK = kAny, kResidentTiles = 396;
  static constexpr bool kStreamK = false;
  static constexpr int kPasses = 1;
  static constexpr bool kScaled = false;
  static constexpr Route kRouteA = Route::kInPlace, kRouteB = Route::kInPlace;
  static constexpr int64_t kWorkspaceLimitBytes = 2147483648;
};
using Problem = Tiled<Plan>;

// ---- Kernel

using Store = StagedStore<Problem, kWarpN>;
using Sums = float[kWarpM / 16][kWarpN / 2];

// d[0..3] += a (16 x 16) @ b[0..1] (16 x 8)
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// A stage holds 128-byte rows: one a line if the operand is k-major, else one a term, in panels of 64 lines.
struct Stage {
  uint8_t a[kBlockM * 128], b[kBlockN * 128];
};
union Shared {
  Stage ring[kStages];
  Store::Staging staging[kWarps];
};
static_assert(sizeof(Shared) == 65536, "Mma.smem_bytes disagrees with Shared");

// A row's eight chunks are shuffled by its number, so that ldmatrix meets no bank conflict.
__device__ inline uint32_t chunk_offset(unsigned row, unsigned chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

template <typename Side, int kLines>
struct Loader {
  static constexpr bool kKMajor = Feed<Side>::kKMajor;
  static constexpr int kRowsAtOnce = kThreads / 8;
  const Feed<Side> feed;
  const uint16_t* from;  // this thread's first chunk of the next k-block
  int lines_left, halves_left;

  __device__ Loader(const Problem& p, const Workspace& w, const Tile& tile, int line) : feed(p, w) {
    const int row = threadIdx.x / 8, within = threadIdx.x % 8 * 8;
    const int half = feed.first_value(p, tile) + (kKMajor ? within : row);
    line += kKMajor ? row : within;
    from = feed.data + Side::matrix(p, tile) * feed.step +
           (kKMajor ? column_offset(line, feed.pitch, feed.gap) + half : half * feed.pitch + line);
    lines_left = feed.lines - line, halves_left = feed.length - half;
  }

  // What is not wanted is filled with zeros: a branch would keep these copies from mingling with the products.
  __device__ void load(uint8_t* stage, bool wanted) {
    const uint32_t to = shared_address(stage) + chunk_offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int row = 0; row < kLines; row += kRowsAtOnce) {
      if ((kLines < kRowsAtOnce && threadIdx.x / 8 >= kLines) || threadIdx.x % 8 * 16 >= Side::kBlockBytes) break;
      const int line = kKMajor ? row : row / 64 * 64, half = kKMajor ? 0 : row % 64;
      const bool exists = line < lines_left && wanted && (Side::kPacked || half < halves_left);
      const bool ragged = Spec::kStrided && !Side::kPacked;  // a padded row may end inside a chunk
      const int bytes = !exists ? 0 : ragged ? 2 * min(kKMajor ? halves_left : lines_left - line, 8) : 16;
      const int64_t further = kKMajor ? column_offset(line, feed.pitch, feed.gap) : half * feed.pitch + line;
      copy_async(to + row * 128, from + further, bytes);
    }
    from += kKMajor ? feed.kBlockValues : 64 * feed.pitch, halves_left -= 64;
  }

  // 16 lines by the 16 halves that are number `step` of a stage's four, in the order that mma wants for A or for B.
  template <bool kForA>
  __device__ static void fragment(uint32_t (&x)[4], const uint8_t* stage, unsigned line, int step) {
    if (step * 32 >= Side::kBlockBytes) return;  // it has no lo halves
    const unsigned lane = threadIdx.x % 32, eighth = 2 * step + (kForA ? lane / 16 : lane / 8 % 2);
    line += 8 * (kForA ? lane / 8 % 2 : lane / 16);
    const uint32_t offset = kKMajor ? chunk_offset(line + lane % 8, eighth)
                                    : chunk_offset(line / 64 * 64 + 8 * eighth + lane % 8, line % 64 / 8);
    load_matrices<!kKMajor>(x, shared_address(stage) + offset);
  }
};
using LoaderA = Loader<SideA<Problem>, kBlockM>;
using LoaderB = Loader<SideB<Problem>, kBlockN>;

// A warp takes a k-block in rounds of kRoundSteps steps, and a round 16 columns at a time. It asks for each fragment
// while it multiplies the ones before, also from one k-block to the next.
struct Fragments {
  static constexpr int kHiSteps = kBlockK / 16, kRoundSteps = 1, kRounds = kHiSteps / kRoundSteps;
  const int top, left;
  uint32_t x[kWarpM / 16][4][4], y[2][4][4];  // by step

  __device__ __forceinline__ void load_rows(const Stage& stage, int round, int i) {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      if (step % kHiSteps / kRoundSteps == round) LoaderA::fragment<true>(x[i][step], stage.a, top + 16 * i, step);
  }
  __device__ __forceinline__ void load_columns(const Stage& stage, int round, int j) {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      if (step % kHiSteps / kRoundSteps == round) LoaderB::fragment<false>(y[j % 2][step], stage.b, left + 16 * j, step);
  }

  __device__ __forceinline__ void multiply(int round, int i, int j, Sums& total) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = 8 * j + 4 * half;
      mma(total[i] + at, x[i][round], y[j % 2][round] + 2 * half);
    }
  }

  // Calls when_read() as soon as it has read `stage`. That must make `next` ready.
  template <typename WhenRead>
  __device__ __forceinline__ void sum_block(const Stage& stage, const Stage& next, WhenRead when_read, Sums& total) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        const bool ends_round = j == kWarpN / 16 - 1, ends_block = ends_round && round == kRounds - 1;
        if (ends_block) when_read();
        load_columns(ends_block ? next : stage, (round + ends_round) % kRounds, ends_round ? 0 : j + 1);
#pragma unroll
        for (int i = 0; i < kWarpM / 16; ++i) {
          multiply(round, i, j, total);
          if (ends_round) load_rows(ends_block ? next : stage, (round + 1) % kRounds, i);
        }
      }
  }
};

__global__ void __launch_bounds__(kThreads, 1) mma_multiply(const Problem p, const Workspace w) {
  extern __shared__ __align__(128) Shared memory[];
  Shared& shared = *memory;
  let_next_start();
  await_previous();
  const Tile tile = p.tile(blockIdx.x);
  const int warp = threadIdx.x / 32, top = warp / (kBlockN / kWarpN) * kWarpM;
  const int left = warp % (kBlockN / kWarpN) * kWarpN;
  const int blocks = p.steps();
  LoaderA a(p, w, tile, tile.row);
  LoaderB b(p, w, tile, tile.column);
  const auto refill = [&](int stage, int block) {
    a.load(shared.ring[stage].a, block < blocks), b.load(shared.ring[stage].b, block < blocks);
    copy_commit();
  };

  Sums total = {};
#pragma unroll
  for (int block = 0; block < kStages; ++block) refill(block, block);
  copy_wait<kStages - 1>();
  __syncthreads();  // the first k-block has arrived
  Fragments fragments{top, left};
  fragments.load_columns(shared.ring[0], 0, 0);
#pragma unroll
  for (int i = 0; i < kWarpM / 16; ++i) fragments.load_rows(shared.ring[0], 0, i);
#pragma unroll 1
  for (int block = 0, stage = 0, next; block < blocks; ++block, stage = next) {
    next = stage == kStages - 1 ? 0 : stage + 1;
    const auto when_read = [&] {
      copy_wait<kStages - 2>();
      __syncthreads();  // the next k-block has arrived, and everyone has read this one, whose stage is refilled
      refill(stage, block + kStages);
    };
    fragments.sum_block(shared.ring[stage], shared.ring[next], when_read, total);
  }
  copy_wait<0>();
  __syncthreads();  // the ring becomes the epilogue's staging

#pragma unroll
  for (int i = 0; i < kWarpM / 16; ++i) {
    if (tile.row + top + 16 * i >= p.m()) break;
    Store out;
    out.begin(p, w, {tile.batch, tile.slice, tile.row + top + 16 * i, tile.column + left});
    out.store(p, w, total[i], shared.staging[warp]);
  }
}

void queue_multiply(Queue& queue, const Problem& p, const Workspace& w) {
  queue.prepare<mma_multiply>(kThreads, sizeof(Shared));
  queue.launch<mma_multiply>({p.tiles(), kThreads, sizeof(Shared)}, p, w);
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
