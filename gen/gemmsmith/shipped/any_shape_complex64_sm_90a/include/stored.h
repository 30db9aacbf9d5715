// An operand's values as they lie in memory, and the checksum that tells whether they have changed.
#pragma once
#include "product.h"

namespace gemmsmith {

// Matrices of `rows` rows, each of `width` neighbouring values. A complex number counts as two.
template <typename Value>
struct Stored {
  const Value* data;
  int64_t matrices, rows, width, ld, step;

  HOST_DEVICE int64_t count() const { return matrices * rows * width; }
  HOST_DEVICE bool dense() const { return ld == width && (matrices == 1 || step == rows * ld); }
  HOST_DEVICE const Value* row(int64_t index) const { return data + index / rows * step + index % rows * ld; }
};

// The two weights of a gated pair count as two matrices.
template <bool kIsA, typename Value, typename P>
Stored<Value> stored(const P& p, const Call& call) {
  const bool pair = !kIsA && p.gap, k_major = kIsA ? !call.transpose_a : call.transpose_b;
  const int64_t lines = kIsA ? call.m : call.n >> pair, step = kIsA ? p.a_step() : pair ? p.gap : p.b_step();
  const void* data = kIsA ? static_cast<const void*>(p.a) : p.b;
  return {static_cast<const Value*>(data), pair ? 2 : step ? call.batch : 1, k_major ? lines : call.k,
          P::kParts * (k_major ? call.k : lines), kIsA ? p.lda() : pair ? call.ldb : p.ldb(), step};
}

// A checksum is the sum of these terms. They hash bits, so a NaN equals itself and the least change counts, and they
// depend on the position, so values that swap places count too. The hash is SplitMix64.
HOST_DEVICE inline uint64_t checksum_term(uint64_t bits, uint64_t position) {
  uint64_t x = bits + (position + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace gemmsmith
