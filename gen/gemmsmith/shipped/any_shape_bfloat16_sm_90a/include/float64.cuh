// Whether the GPU at hand is fast in float64. Its architecture does not say: the H800 and the H20 are sm_90 like the
// H100, and have a sixtieth of its rate.
#pragma once
#include <cuda_runtime.h>
#include <string.h>

namespace gemmsmith {

// The driver's ratio may be that of the chip and not of the card, so the model must be a known one as well, as in
// Device.has_fast_float64. Nothing is timed, so a card always gives the same bits. With no GPU, the answer is yes.
[[maybe_unused]] static bool has_fast_float64(int device) {
  enum Answer : char { kUnknown, kSlow, kFast };
  static thread_local Answer answers[256];
  Answer& answer = answers[device & 255];
  if (answer == kUnknown) {
    cudaDeviceProp card;
    int ratio;
    if (cudaGetDeviceProperties(&card, device)) return true;
    if (cudaDeviceGetAttribute(&ratio, cudaDevAttrSingleToDoublePrecisionPerfRatio, device)) return true;
    answer = ratio <= 4 && (strstr(card.name, "H100") || strstr(card.name, "H200")) ? kFast : kSlow;
  }
  return answer == kFast;
}

}  // namespace gemmsmith
