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
#include <math.h>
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

// Whether a row of P that sums to `weight` is whole, but for roundings. Ring attention asks for the gradients of some of
// the keys at a time, under the output and logsumexp of all.
HOST_DEVICE inline bool is_whole_row(float weight, float logsumexp) {
  return !(weight < 1.f - 0x1p-21f * (32.f + fabsf(logsumexp)));
}

// Dropout's place among torch's random numbers.
struct Random {
  uint64_t seed, offset;
  const uint64_t *seed_from, *offset_from;  // null, or where the seed lies, and what is added to the offset
  uint64_t *seed_to, *offset_to;            // null, or where the forward pass writes the two that it used
  int64_t on_host;                          // whether these four point to the host's memory

  HOST_DEVICE uint64_t used_seed() const { return seed_from ? *seed_from : seed; }
  HOST_DEVICE uint64_t used_offset() const { return offset + (offset_from ? *offset_from : 0); }
  HOST_DEVICE void report() const {
    if (seed_to) *seed_to = used_seed(), *offset_to = used_offset();
  }
};

struct AttentionCall {
  void* workspace;  // as many bytes as gemmsmith_workspace_bytes asks for
  void* stream;
  Strided q, k, v, mask, out;
  Strided grad_out, grad_q, grad_k, grad_v;  // where the last two are null, they follow dQ in each of its rows
  Strided grad_mask;  // may be null. It is dense but for the padding of its rows
  Strided logsumexp;  // of one column. The forward pass writes none if it is null
  // Null, or what rounding took from logsumexp, with the same steps. Where a mask of -1e9 hides a whole row, that is
  // the logarithm of the number of keys.
  float* logsumexp_rest;
  int64_t mask_key_step;
  Random random;
  float scale, dropout;
  int32_t device, threads;  // the GPU's index, or how many of the CPU's threads to use
  int32_t batch, heads, key_heads, queries, keys;
  int32_t size, value_size;  // multiples of 4
  int32_t causal;
  int32_t logsumexp_rows;  // those past the queries are +inf. At most padded_queries()

  AttentionCall with_all_gradients() const {
    AttentionCall call = *this;
    if (grad_q.data && !grad_k.data)
      call.grad_k.data = row_of(grad_q, 0, heads, 0), call.grad_v.data = row_of(grad_q, 0, heads + key_heads, 0);
    return call;
  }

  HOST_DEVICE int64_t logsumexp_index(int sequence, int head, int query) const {
    return sequence * logsumexp.batch_step + head * logsumexp.head_step + query * logsumexp.row_step;
  }
  HOST_DEVICE float logsumexp_at(int sequence, int head, int query) const {
    return query < queries ? logsumexp.data[logsumexp_index(sequence, head, query)] : INFINITY;
  }
  HOST_DEVICE float rest_at(int sequence, int head, int query) const {
    return logsumexp_rest && query < queries ? logsumexp_rest[logsumexp_index(sequence, head, query)] : 0.f;
  }
  HOST_DEVICE void set_logsumexp(int sequence, int head, int query, float total, float rest) const {
    if (!logsumexp.data || query >= logsumexp_rows) return;
    logsumexp.data[logsumexp_index(sequence, head, query)] = query < queries ? total : INFINITY;
    if (logsumexp_rest) logsumexp_rest[logsumexp_index(sequence, head, query)] = query < queries ? rest : 0.f;
  }
  // Causality leaves some entries of the mask's gradient unwritten, so a launch first clears them all.
  int64_t bytes_to_clear() const {
    return causal && grad_mask.data ? grad_mask.row_step * queries * heads * batch * int64_t(sizeof(float)) : 0;
  }

  HOST_DEVICE int padded_queries() const { return tiles_of(queries, 32) * 32; }
  HOST_DEVICE int64_t query_index(int sequence, int head, int query) const {
    return (int64_t(sequence) * heads + head) * padded_queries() + query;
  }

  // The workspace of the gradients starts with delta, at each query_index.
  HOST_DEVICE float* delta() const { return static_cast<float*>(workspace); }
  int64_t delta_bytes() const { return query_index(batch, 0, 0) * int64_t(sizeof(float)); }
};

}  // namespace gemmsmith
