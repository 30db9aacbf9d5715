// C = A @ B of any shape in float32.
//
// Template: matmul/cuda/dots.cu.j2
// Config:   dots split_k=0
// Command:  gemmsmith tune 4096x4096 4096x4096 --name square --device cuda --trials 32 --seed 0
//
// Each output is a dot product of its own, in plain float32, so that a stack of tiny matrices wastes no part of a tile.

#include "../include/float32.cuh"
#include "../include/dots.cuh"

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
  static constexpr int kTileM = 1, kTileN = 1, kStepK = 32;
  static constexpr int kRaster = 1, kSplitK = kAny, kResidentTiles = 528;
  static constexpr bool kStreamK = false;
};
using Problem = Dots<Plan>;

// ---- Kernel

constexpr auto queue_multiply = queue_dots<Problem>;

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
