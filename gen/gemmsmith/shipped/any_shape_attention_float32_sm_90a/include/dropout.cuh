// Draws the dropout mask that torch's float32 attention draws from the same seed.
//
// Entry e = ((batch * heads + head) * queries + query) * keys + key takes word number offset + e of Philox4x32-10, and
// is kept if that word, as a cuRAND uniform, exceeds the dropout probability.
#pragma once
#include "fragment.cuh"

namespace gemmsmith {

struct Generator {
  uint64_t seed, offset;

  __device__ explicit Generator(const AttentionCall& call)
      : seed(call.random.used_seed()), offset(call.random.used_offset()) {}

  // Words 4 * counter to 4 * counter + 3.
  __device__ __forceinline__ uint4 words(uint64_t counter) const {
    uint4 x = {uint32_t(counter), uint32_t(counter >> 32), 0, 0};
    uint32_t low = uint32_t(seed), high = uint32_t(seed >> 32);
#pragma unroll
    for (int round = 0; round < 10; ++round, low += 0x9e3779b9, high += 0xbb67ae85) {
      const uint64_t a = uint64_t(x.x) * 0xd2511f53, b = uint64_t(x.z) * 0xcd9e8d57;
      x = {uint32_t(b >> 32) ^ x.y ^ low, uint32_t(b), uint32_t(a >> 32) ^ x.w ^ high, uint32_t(a)};
    }
    return x;
  }
};

// Which entries of a Patch of kColumns are kept. A lane draws those of two queries and 16 keys at a time, and the
// lanes then trade them.
template <typename Spec, int kColumns>
struct Kept {
  static constexpr bool kOwnsKeys = Problem<Spec>::kOwnsKeys;
  static constexpr int kRounds = tiles_of(kColumns, 64);
  uint32_t drawn[kRounds];  // bit 16 * query + key

  __device__ __forceinline__ Kept(const Problem<Spec>& p, const Patch& patch) {
    if constexpr (Spec::kDropout) {
      const Generator generator(p);
      const uint64_t head = generator.offset + (uint64_t(patch.batch) * p.heads + patch.head) * p.queries * p.keys;
      const bool aligned = (generator.offset | p.keys) % 4 == 0;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int query = kOwnsKeys ? patch.streamed + 64 * round + 2 * lane() : patch.own + own_row(0);
        const int key = kOwnsKeys ? patch.own : patch.streamed + 64 * round + 16 * (lane() % 4);
        uint64_t word = head + uint64_t(query) * p.keys + key;
        drawn[round] = 0;
#pragma unroll 1
        for (int shift = 0; shift < 32; shift += 16, word += p.keys) {
          uint32_t bits = 0;
#pragma unroll
          for (int i = 0; i < 4; ++i) bits |= four_bits(generator.words(word / 4 + i), p.last_dropped) << 4 * i;
          if (!aligned) bits = (bits | four_bits(generator.words(word / 4 + 4), p.last_dropped) << 16) >> word % 4;
          drawn[round] |= (bits & 0xffff) << shift;
        }
      }
    }
  }

  // Calls visit(i, kept) for each place in a Fragment of the patch.
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      uint32_t bits[2] = {~0u, ~0u};  // for each pair of columns
      if constexpr (Spec::kDropout && kOwnsKeys) {
        for (int pair = 0; pair < 2; ++pair)
          bits[pair] = __shfl_sync(~0u, drawn[k / 4], k % 4 * 8 + lane() % 4 * 2 + pair) >> own_row(0);
      } else if constexpr (Spec::kDropout) {
        bits[0] = __shfl_sync(~0u, drawn[k / 4], k % 4, 4) >> lane_column(), bits[1] = bits[0] >> 2;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i / 2 % 2, odd = i % 2;
        visit(8 * k + i, bool(bits[i / 4] & 1u << (kOwnsKeys ? 16 * odd + r : 16 * r + odd)));
      }
    }
  }

  __device__ __forceinline__ void drop(Fragment<kColumns>& values) const {
    each([&](int i, bool kept) { values.x[i] = kept ? values.x[i] : 0.f; });
  }

 private:
  static __device__ uint32_t four_bits(uint4 x, uint32_t last_dropped) {
    return (x.x > last_dropped) | (x.y > last_dropped) << 1 | (x.z > last_dropped) << 2 | (x.w > last_dropped) << 3;
  }
};

}  // namespace gemmsmith
