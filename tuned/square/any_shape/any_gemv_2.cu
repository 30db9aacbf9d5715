// C = A @ B of any shape in float32.
//
// Template: matmul/cuda/gemv.cu.j2
// Config:   gemv few=2 thread_lines=4 warps_k=8 unroll=2 split_k=0 swap_ab=0
// Command:  gemmsmith tune 4096x4096 4096x4096 --name square --device cuda --trials 32 --seed 0
//
// A has few lines and stays in cache, while B streams through registers once. A block takes kFew
// lines of the one and kBlockLines of the other. Its warps divide those lines and k between them, and add up in a
// fixed order at the end.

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

constexpr bool kFewRows = true, kAlongK = Spec::kTransposeB;
constexpr bool kPromotes = true;
constexpr int kThreads = 256, kWarpsK = 8, kUnroll = 2, kFew = 2;
// A warp's lanes lie side by side in memory: along k if that is contiguous, else along the lines, four a lane.
constexpr int kThreadLines = kAlongK ? 4 : 4;
constexpr int kWarpLines = kAlongK ? kThreadLines : 32 * kThreadLines, kWarpTerms = kAlongK ? 128 : 4;
constexpr int kBlockLines = kThreads / 32 / kWarpsK * kWarpLines, kStepTerms = kWarpsK * kWarpTerms;

struct Plan : Spec {
  static constexpr int kTileM = kFew, kTileN = kBlockLines, kStepK = kStepTerms;
  static constexpr int kRaster = 1, kSplitK = kAny, kResidentTiles = 264;
  static constexpr bool kStreamK = false;
};
using Problem = Tiled<Plan>;

// ---- Kernel

using Few = Spec::FormatA;
using Many = Spec::FormatB;
using WarpSums = float[kWarpsK][kFew][kBlockLines];
static_assert(sizeof(WarpSums) <= 8192, "Gemv.smem_bytes disagrees with WarpSums");

__global__ void __launch_bounds__(kThreads, 2) gemv_multiply(const Problem p, float* partials) {
  __shared__ WarpSums warp_sums;
  let_next_start();
  const Tile tile = p.tile(blockIdx.x);
  const auto few = p.operand_a(tile.batch);
  const auto many = p.operand_b(tile.batch);
  const int first_few = kFewRows ? tile.row : tile.column, first_many = kFewRows ? tile.column : tile.row;
  const int lane = threadIdx.x % 32, warp_k = threadIdx.x / 32 % kWarpsK;
  const int mine = threadIdx.x / 32 / kWarpsK * kWarpLines + (kAlongK ? 0 : lane * 4), line = first_many + mine;
  const int slice_terms = p.steps() * kStepTerms, end_k = min(p.k(), (tile.slice + 1) * slice_terms);

  float sums[kFew][kThreadLines] = {}, total[kFew][kThreadLines] = {};
  int run = 0;
#pragma unroll 1
  for (int first_k = tile.slice * slice_terms + warp_k * kWarpTerms + (kAlongK ? lane * 4 : 0); first_k < end_k;
       first_k += kUnroll * kStepTerms) {
    Many::Quad streamed[kUnroll][kThreadLines];  // all asked for before the first is used
    many.with_loader<true>([&](auto load) {
#pragma unroll
      for (int step = 0; step < kUnroll; ++step)
#pragma unroll
        for (int i = 0; i < kThreadLines; ++i) {
          const int k = first_k + step * kStepTerms;
          streamed[step][i] = kAlongK ? load(many.at(line + i, k), line + i < many.lines ? end_k - k : 0)
                                      : load(many.at(line, k + i), k + i < end_k ? many.lines - line : 0);
        }
    });
    few.with_loader([&](auto load) {
#pragma unroll
      for (int step = 0; step < kUnroll; ++step) {
        const int k = first_k + step * kStepTerms;
        float y[kThreadLines][4];
#pragma unroll
        for (int i = 0; i < kThreadLines; ++i) Many::widen(streamed[step][i], y[i]);
#pragma unroll
        for (int f = 0; f < kFew; ++f) {
          const auto from = few.at(first_few + f, k);
          const int count = first_few + f < few.lines ? end_k - k : 0;
          float x[4];
          Few::widen(few.kKMajor ? load(from, count) : gather_quad(few, from, few.offset(1, 0), count), x);
#pragma unroll
          for (int t = 0; t < 4; ++t)
#pragma unroll
            for (int i = 0; i < kThreadLines; ++i)
              sums[f][i] = fmaf(x[t], y[kAlongK ? i : t][kAlongK ? t : i], sums[f][i]);
        }
      }
    });
    if (kPromotes && ((run += 4 * kUnroll) & (run_terms(p.k()) - 1)) == 0) {
#pragma unroll
      for (int f = 0; f < kFew; ++f)
#pragma unroll
        for (int i = 0; i < kThreadLines; ++i) total[f][i] += sums[f][i], sums[f][i] = 0.f;
    }
  }

#pragma unroll
  for (int f = 0; f < kFew; ++f)
#pragma unroll
    for (int i = 0; i < kThreadLines; ++i) {
      if (kPromotes) sums[f][i] += total[f][i];
      if (kAlongK) {
#pragma unroll
        for (int distance = 16; distance; distance /= 2) sums[f][i] += __shfl_xor_sync(~0u, sums[f][i], distance);
      }
      if (!kAlongK || lane == 0) warp_sums[warp_k][f][mine + i] = sums[f][i];
    }
  __syncthreads();  // every warp has left its sums
  for (int index = threadIdx.x; index < kFew * kBlockLines; index += kThreads) {
    const int f = kFewRows ? index / kBlockLines : index % kFew, i = kFewRows ? index % kBlockLines : index / kFew;
    const int row = tile.row + (kFewRows ? f : i), column = tile.column + (kFewRows ? i : f);
    float x[4] = {};
#pragma unroll
    for (int w = 0; w < kWarpsK; ++w) x[0] += warp_sums[w][f][i];
    Columns<Problem>(p, partials, tile, column, 1).put(row, x);
  }
}

void queue_multiply(Queue& queue, const Problem& p, float* partials) {
  queue.launch<gemv_multiply>({p.tiles(), kThreads}, p, partials);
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
