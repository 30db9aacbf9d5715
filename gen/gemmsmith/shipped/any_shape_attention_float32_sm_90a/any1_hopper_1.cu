// The output of float32 attention, for heads of up to 32, for sm_90a.
// The batch, the heads and the lengths are given at run time, and so is causality.
//
// Template: attention/cuda/hopper.cu.j2
// Config:   hopper block_m=192 block_n=128 held=1 pack_meanwhile=0 stage_split=0 deep_loads=0 stages=3
// Command:  gemmsmith tune --any-shape --attention --dtype float32 --device cuda --seconds 300 --seed 0

// A call of another kind builds this file with a VARIANT of its own: see include/call.h.
#ifndef VARIANT
#define VARIANT 32, 32, true, kNoMask, false
#endif

#include "include/pass.cuh"

namespace gemmsmith {
namespace {

struct ForwardSpec : Variant<VARIANT> {
  static constexpr Pass kPass = kForward;
  static constexpr int kBlockM = 192, kBlockN = 128;  // own rows of a job, and streamed rows of a tile
  static constexpr int kGroups = kBlockM / 64, kStages = 3;
  static constexpr int kHeld = 1;  // planes of own rows that stay in registers
  static constexpr int kChunk = 128;  // columns of a result that are summed at once
  static constexpr int kMeanwhile = 0;  // tiles that idle warps pack while a block sums eight
  static constexpr bool kStageSplit = false;  // tiles are split straight into shared memory
  static constexpr bool kDeepLoads = false;  // the warps that split load further ahead
  static constexpr int kFeedingRegisters = 32, kSplittingRegisters = 0, kSummingRegisters = 160;
};

}  // namespace

template <>
struct Dots<128> {
  // d = a @ b, plus d if `accumulate`, for 64 x 128 sums of 16 terms. a is in registers, and b describes shared memory.
  __device__ __forceinline__ static void wgmma(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %64, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, {%66, %67, %68, %69}, %65, keep, 1, 1, 0; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
          "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
          "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]),
          "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
          "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
        : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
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

static_assert(sizeof(AttentionCall) == 496, "AttentionCall disagrees with its Python twin");
static_assert(kSharedBytes<ForwardSpec> <= 113536, "Tiling.smem_bytes disagrees with kSharedBytes");

}  // namespace gemmsmith

using namespace gemmsmith;

using Kernel = Passes<ForwardSpec>;

extern "C" int64_t gemmsmith_workspace_bytes(const AttentionCall* call) { return Kernel::workspace_bytes(*call); }

// Returns null, or the reason for a failure.
extern "C" const char* gemmsmith_launch(const AttentionCall* call) {
  return Kernel::launch(call->with_all_gradients());
}
