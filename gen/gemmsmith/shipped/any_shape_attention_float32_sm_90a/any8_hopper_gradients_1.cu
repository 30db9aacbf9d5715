// The gradients of float32 attention, for heads of up to 128, for sm_90a.
// The batch, the heads and the lengths are given at run time, and so is causality.
//
// Template: attention/cuda/hopper.cu.j2
// Config:   hopper_gradients q_block_m=128 q_block_n=64 q_held=1 q_pack_meanwhile=0 q_stage_split=0 q_deep_loads=0 k_block_m=128 k_block_n=48 k_held=0 k_pack_meanwhile=0 k_stage_split=0 k_deep_loads=0
// Command:  gemmsmith tune --any-shape --attention --dtype float32 --device cuda --seconds 300 --seed 0

// A call of another kind builds this file with a VARIANT of its own: see include/call.h.
#ifndef VARIANT
#define VARIANT 128, 128, true, kNoMask, false
#endif

#include "include/pass.cuh"

namespace gemmsmith {
namespace {

struct QueryGradSpec : Variant<VARIANT> {
  static constexpr Pass kPass = kQueryGrad;
  static constexpr int kBlockM = 128, kBlockN = 64;  // own rows of a job, and streamed rows of a tile
  static constexpr int kGroups = kBlockM / 64, kStages = 2;
  static constexpr int kHeld = 1;  // planes of own rows that stay in registers
  static constexpr int kChunk = 64;  // columns of a result that are summed at once
  static constexpr int kMeanwhile = 0;  // tiles that idle warps pack while a block sums eight
  static constexpr bool kStageSplit = false;  // tiles are split straight into shared memory
  static constexpr bool kDeepLoads = false;  // the warps that split load further ahead
  static constexpr int kFeedingRegisters = 24, kSplittingRegisters = 0, kSummingRegisters = 240;
};

struct KeyGradSpec : Variant<VARIANT> {
  static constexpr Pass kPass = kKeyGrad;
  static constexpr int kBlockM = 128, kBlockN = 48;  // own rows of a job, and streamed rows of a tile
  static constexpr int kGroups = kBlockM / 64, kStages = 2;
  static constexpr int kHeld = 0;  // planes of own rows that stay in registers
  static constexpr int kChunk = 32;  // columns of a result that are summed at once
  static constexpr int kMeanwhile = 0;  // tiles that idle warps pack while a block sums eight
  static constexpr bool kStageSplit = false;  // tiles are split straight into shared memory
  static constexpr bool kDeepLoads = false;  // the warps that split load further ahead
  static constexpr int kFeedingRegisters = 24, kSplittingRegisters = 0, kSummingRegisters = 240;
};

}  // namespace

template <>
struct Dots<48> {
  // d = a @ b, plus d if `accumulate`, for 64 x 48 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[24], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %24, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23"
        "}, {%26, %27, %28, %29}, %25, keep, 1, 1, 0; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
  // d = a @ b, plus d if `accumulate`, for 64 x 48 sums of 16 terms. a and b describe shared memory.
  template <int kTransposeA = 0, int kTransposeB = 0>
  __device__ __forceinline__ static void wgmma(float (&d)[24], uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %24, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23"
        "}, %26, %25, keep, 1, 1, %27, %28; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23])
        : "r"(int(accumulate)), "l"(b), "l"(a), "n"(kTransposeA), "n"(kTransposeB));
  }
};

template <>
struct Dots<64> {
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
  // d = a @ b, plus d if `accumulate`, for 64 x 64 sums of 16 terms. a and b describe shared memory.
  template <int kTransposeA = 0, int kTransposeB = 0>
  __device__ __forceinline__ static void wgmma(float (&d)[32], uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
        "}, %34, %33, keep, 1, 1, %35, %36; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
        : "r"(int(accumulate)), "l"(b), "l"(a), "n"(kTransposeA), "n"(kTransposeB));
  }
};

template <>
struct Weighing<16> {
  // d = a @ b, plus d if `accumulate`, for 64 x 16 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[8], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %8, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7"
        "}, {%10, %11, %12, %13}, %9, keep, 1, 1, 1; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
};

template <>
struct Weighing<32> {
  // d = a @ b, plus d if `accumulate`, for 64 x 32 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[16], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %16, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
        "}, {%18, %19, %20, %21}, %17, keep, 1, 1, 1; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
};

template <>
struct Weighing<48> {
  // d = a @ b, plus d if `accumulate`, for 64 x 48 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[24], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %24, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23"
        "}, {%26, %27, %28, %29}, %25, keep, 1, 1, 1; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
};

template <>
struct Weighing<64> {
  // d = a @ b, plus d if `accumulate`, for 64 x 64 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[32], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
        "}, {%34, %35, %36, %37}, %33, keep, 1, 1, 1; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
};

static_assert(sizeof(AttentionCall) == 496, "AttentionCall disagrees with its Python twin");
static_assert(kSharedBytes<QueryGradSpec> <= 197632, "Tiling.smem_bytes disagrees with kSharedBytes");
static_assert(kSharedBytes<KeyGradSpec> <= 230912, "Tiling.smem_bytes disagrees with kSharedBytes");

}  // namespace gemmsmith

using namespace gemmsmith;

using Kernel = Passes<QueryGradSpec, KeyGradSpec>;

extern "C" int64_t gemmsmith_workspace_bytes(const AttentionCall* call) { return Kernel::workspace_bytes(*call); }

// Returns null, or the reason for a failure.
extern "C" const char* gemmsmith_launch(const AttentionCall* call) {
  return Kernel::launch(call->with_all_gradients());
}
