// One call of attention as the kernels of one pass see it.
#pragma once
#include <math.h>
#include <stdint.h>

#include "call.h"

namespace gemmsmith {

constexpr float kLog2E = 1.4426950408889634f;
constexpr int kWarpRows = 16;

// A warp's 16 own rows against one streamed tile. `head` is a head of Q.
struct Patch {
  int batch, head, own, streamed;
};

template <typename Spec>
struct Problem : AttentionCall {
  static constexpr bool kOwnsKeys = Spec::kPass == kKeyGrad;
  // Every pass adds the term with Q's lo first, so that all come to the same scores. Where one key has all of a row's
  // weight, a score that was truncated otherwise than logsumexp's would leave that weight off 1.
  static constexpr int kOwnLo = kOwnsKeys;

  int group;                 // heads of Q for each head of K and V
  bool mask_in_quads;        // whether the mask can be read 16 bytes at a time
  float octave_scale;        // |scale| * log2(e), as rounded
  double octave;             // what one octave of such scores is in natural logarithms, that rounding included
  float keep_scale;          // 1 / (1 - dropout)
  uint32_t last_dropped;     // the greatest random word that drops its entry

  explicit Problem(const AttentionCall& call) : AttentionCall(call), group(heads / key_heads) {
    const int64_t steps = mask.batch_step | mask.head_step | mask.row_step;
    mask_in_quads = mask_key_step == 1 && steps % 4 == 0 && reinterpret_cast<uintptr_t>(mask.data) % 16 == 0;
    octave_scale = fabsf(scale) * kLog2E;  // even if it is 0, a row's top score may be rounded up to one octave
    octave = octave_scale >= 0x1p-126f ? fabs(double(scale)) / octave_scale : log(2.);
    keep_scale = float(1 / (1 - double(dropout)));
    if (random.on_host) random = {random.used_seed(), random.used_offset()};
    last_dropped = 0;
    for (uint32_t bit = 1u << 31; bit; bit /= 2)  // cuRAND's uniform never falls as the word grows
      if (float(last_dropped | bit) * 0x1p-32f + 0x1p-33f <= dropout) last_dropped |= bit;
  }

  // The head sizes, as constants where they can be.
  __device__ int first_size() const { return Spec::kWholeSizes ? Spec::kSize : size; }
  __device__ int second_size() const { return Spec::kWholeSizes ? Spec::kValueSize : value_size; }

  HOST_DEVICE int own_heads() const { return kOwnsKeys ? key_heads : heads; }
  HOST_DEVICE int own_rows() const { return kOwnsKeys ? keys : queries; }
  HOST_DEVICE int streamed_heads() const { return kOwnsKeys ? heads : key_heads; }
  HOST_DEVICE int streamed_rows() const { return kOwnsKeys ? queries : keys; }
  __device__ const Strided& own_first() const { return kOwnsKeys ? k : q; }
  __device__ const Strided& own_second() const { return kOwnsKeys ? v : grad_out; }
  __device__ const Strided& streamed_first() const { return kOwnsKeys ? q : k; }
  __device__ const Strided& streamed_second() const { return kOwnsKeys ? grad_out : v; }
};

}  // namespace gemmsmith
