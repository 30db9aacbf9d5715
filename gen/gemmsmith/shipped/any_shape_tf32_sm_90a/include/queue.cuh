// Launching kernels one behind the other on the caller's stream.
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

namespace gemmsmith {
namespace {  // many libraries with these same names live in one process

constexpr int kArchs[] = {__CUDA_ARCH_LIST__}, kArch = kArchs[0];

// From sm_90 on, a call's kernels are launched early: each may start once the one before has said so, and must await
// that one before it touches its results.
__device__ inline void let_next_start() {
  if (kArch >= 900) asm volatile("griddepcontrol.launch_dependents;");
}
__device__ inline void await_previous() {
  if (kArch >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Looked up at run time, so that nothing links against the driver. Null if it is not there.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function>(status == cudaSuccess ? function : nullptr);
}

struct Grid {
  int blocks, threads, smem_bytes = 0, cluster = 1;
};

// Keeps the first failure, after which it does nothing.
struct Queue {
  cudaStream_t stream;
  int device;
  const char* failure = nullptr;
  bool follows_kernel = false;

  // A new thread (autograd's, say) has no context yet. One that is there stays: it may be a green context.
  Queue(void* stream, int device) : stream(static_cast<cudaStream_t>(stream)), device(device) {
    static const auto context_device = driver_function<int (*)(int*)>("cuCtxGetDevice");
    int current = -1;
    if (!context_device || context_device(&current) || current != device) check(cudaSetDevice(device));
  }

  void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    if (!failure) failure = cudaGetErrorString(status);
    cudaGetLastError();  // clears it: where the runtime is shared, torch would blame its own next launch
  }

  // Grants a kernel the most shared memory that it will ask for. Returns how many such blocks the device holds.
  template <auto kKernel>
  int prepare(int threads, int smem_bytes) {
    static thread_local int known_device = -1, blocks = 0;
    if (known_device != device && !failure) {
      int units = 0, each = 0;
      check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_bytes));
      check(cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, device));
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kKernel, threads, smem_bytes));
      blocks = units * each;
      known_device = failure ? -1 : device;
    }
    return blocks;
  }

  template <auto kKernel, typename... Arguments>
  void launch(Grid grid, const Arguments&... arguments) {
    if (failure) return;
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (kArch >= 900 && follows_kernel) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
    }
    const cudaLaunchConfig_t config = {dim3(grid.blocks), dim3(grid.threads), size_t(grid.smem_bytes), stream,
                                       attributes, count};
    check(cudaLaunchKernelEx(&config, kKernel, arguments...));
    follows_kernel = true;
  }
};

}  // namespace
}  // namespace gemmsmith
