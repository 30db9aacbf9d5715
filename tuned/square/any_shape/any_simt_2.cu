// C = A @ B of any shape in float32.
//
// Template: matmul/cuda/simt.cu.j2
// Config:   simt block_m=16 block_n=64 block_k=8 thread_m=4 thread_n=4 unroll=8 raster=8 split_k=1
// Command:  gemmsmith tune 4096x4096 4096x4096 --name square --device cuda --trials 32 --seed 0
//
// Register-tiled FFMA. A block owns one tile of C. While it multiplies kBlockK terms out of one half of its shared
// memory, the next kBlockK are on their way into registers, and from there into the other half.

#include "../include/float32.cuh"
#include "../include/ffma.cuh"
#include "../include/output.cuh"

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

constexpr int kBlockM = 16, kBlockN = 64, kBlockK = 8;
constexpr int kThreadM = 4, kThreadN = 4, kUnroll = 8;
constexpr int kResidentBlocks = 10;
constexpr bool kPromotes = false;

struct Plan : Spec {
  static constexpr int kTileM = kBlockM, kTileN = kBlockN, kStepK = kBlockK;
  static constexpr int kRaster = 8, kSplitK = 1, kResidentTiles = 1320;
  static constexpr bool kStreamK = false;
};
using Problem = Tiled<Plan>;

// ---- Kernel

using Block = FfmaTile<kBlockM, kBlockN, kBlockK, kThreadM, kThreadN, kUnroll, kPromotes>;
static_assert(sizeof(Block::Shared) == 5632, "Simt.smem_bytes disagrees with Shared");

// A thread's addends are fetched for as many of its rows at once as its registers allow.
template <typename P>
__device__ __forceinline__ void store_with_extras(const P& p, const Tile& tile, const Block::Sums& sums) {
  constexpr int kAtOnce = kThreadM * kThreadN > 64 ? 4 : kThreadM;
  if constexpr (P::kExtras) {
#pragma unroll
    for (int part = 0; part < kThreadM / kAtOnce * kThreadN / 4; ++part) {
      const int first = part % (kThreadM / kAtOnce) * kAtOnce, j = part / (kThreadM / kAtOnce) * 4;
      const Columns<P> out(p, in_place(tile.batch), in_place(tile.column) + Block::column(j));
      const int top = in_place(tile.row);  // so that no address is worked out ahead, and takes a register meanwhile
      typename Columns<P>::Addends addends[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) addends[i] = out.fetch(top + Block::row(first + i));
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        float x[4] = {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
        out.combine(x, addends[i - first]), out.finish(top + Block::row(i), x);
      }
    }
  }
}

__global__ void __launch_bounds__(Block::kThreads, kResidentBlocks) simt_multiply(const Problem p, float* partials) {
  extern __shared__ Block::Shared shared[];
  let_next_start();
  const Tile tile = p.tile(blockIdx.x);
  const int slice_terms = p.steps() * kBlockK, first_k = tile.slice * slice_terms;
  Block::Sums sums = {};
  Block::sum(*shared, p.operand_a(tile.batch), p.operand_b(tile.batch), tile.row, tile.column, first_k,
             min(slice_terms, p.k() - first_k), sums, run_terms(p.k()));
  if (does_extras(p)) return store_with_extras(p, tile, sums);
  each_four<Block>(sums, [&](int j) {
    const Columns<Problem, 1, Spec::kLdc % 4 == 0> out(p, partials, tile, tile.column + j);
    return [out, top = tile.row](int i, float (&x)[4]) { out.put_plain(top + i, x); };
  });
}

void queue_multiply(Queue& queue, const Problem& p, float* partials) {
  queue.prepare<simt_multiply>(Block::kThreads, sizeof(Block::Shared));
  queue.launch<simt_multiply>({p.tiles(), Block::kThreads, sizeof(Block::Shared)}, p, partials);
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
  return queue.failure;
}
