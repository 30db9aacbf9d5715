// What the caller of an attention kernel hands over. runtime/attention_call.py has the same structure.
//
// A pass keeps some rows still, its "own" rows, and streams the other side past them in tiles:
//
//   pass          own rows   streamed   works out
//   kForward      Q          K, V       the output and logsumexp
//   kQueryGrad    Q, dO      K, V       dQ, the mask's gradient, and delta = sum(dO * O) for the last pass
//   kKeyGrad      K, V       Q, dO      dK and dV
//
// On either side the "first" tensor has the head size of Q and K, and the "second" has that of V. Each result is summed
// in one place and in a fixed order, so a call always gives the same bits.
#pragma once
#include <stdint.h>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

namespace gemmsmith {

enum Pass { kForward, kQueryGrad, kKeyGrad };
enum Mask { kNoMask, kKeyMask, kFullMask };  // a key mask has one row for each sequence, as padding does

HOST_DEVICE constexpr int tiles_of(int size, int tile) { return (size + tile - 1) / tile; }

// What a build is for. The head sizes are rounded up to 16, and `kWholeSizes` says that this changed neither.
template <int kQueryKeySize, int kVSize, bool kWhole, Mask kMaskKind, bool kDrops>
struct Variant {
  static constexpr int kSize = kQueryKeySize, kValueSize = kVSize;
  static constexpr bool kWholeSizes = kWhole, kDropout = kDrops;
  static constexpr Mask kMask = kMaskKind;
};

// A tensor of (batch, heads, rows, columns), with its steps in floats. Except in a mask, columns are neighbours, and
// on a GPU every row starts on a multiple of 16 bytes.
struct Strided {
  float* data;
  int64_t batch_step, head_step, row_step;
};

HOST_DEVICE inline float* row_of(const Strided& x, int batch, int head, int row) {
  return x.data + batch * x.batch_step + head * x.head_step + row * x.row_step;
}

struct AttentionCall {
  void* workspace;  // as many bytes as gemmsmith_workspace_bytes asks for
  void* stream;
  Strided q, k, v, mask, out;
  Strided grad_out, grad_q, grad_k, grad_v;
  Strided grad_mask;  // may be null. Entries that causality hides are not all written
  int64_t mask_key_step;
  float* logsumexp;            // (batch, heads, padded_queries()), as torch has it
  const uint64_t* state_from;  // null, or a seed and an offset on the device, in place of those below
  uint64_t* state_to;          // null, or where to write the two that were used
  float scale, dropout;
  int32_t device, threads;  // the GPU's index, or how many of the CPU's threads to use
  int32_t batch, heads, key_heads, queries, keys;
  int32_t size, value_size;  // multiples of 4
  int32_t causal;
  uint64_t seed, offset;  // of torch's generator

  HOST_DEVICE int padded_queries() const { return tiles_of(queries, 32) * 32; }
  HOST_DEVICE int64_t query_index(int sequence, int head, int query) const {
    return (int64_t(sequence) * heads + head) * padded_queries() + query;
  }

  // The workspace of the gradients starts with delta, laid out as logsumexp is.
  HOST_DEVICE float* delta() const { return static_cast<float*>(workspace); }
  int64_t delta_bytes() const { return query_index(batch, 0, 0) * int64_t(sizeof(float)); }
};

}  // namespace gemmsmith
