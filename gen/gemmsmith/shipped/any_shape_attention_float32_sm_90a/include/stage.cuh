// One streamed tile as it lies in shared memory.
#pragma once
#include "halves.cuh"

namespace gemmsmith {

// The forward pass multiplies these by probabilities of up to 2^15, and sums up to 32 such terms in FP16.
constexpr float kLeastValueUnit = 0x1p13f, kLeastValueCap = 0x1p-5f;

// Which rows a stage holds.
struct TilePlace {
  int batch, head, row;
};

template <typename Spec>
struct alignas(128) Stage {
  static constexpr int kRows = Spec::kBlockN;
  static constexpr bool kOfQueries = Problem<Spec>::kOwnsKeys;
  SplitTile<kRows, Spec::kSize> first;
  SplitTile<kRows, Spec::kValueSize> second;
  float shifts[kRows];  // added to the scores: the key mask, or -logsumexp where queries are streamed
  float deltas[kOfQueries ? kRows : 4];
  float rests[kOfQueries ? kRows : 4];  // of logsumexp, negated and in octaves
  __half least[Spec::kPass == kForward ? kRows : 8];  // the least magnitude in each scaled row of V, in kLeastValueUnit
  Range first_range, second_range;
  float peaks;  // forward: at least the sum of the magnitudes in any scaled column of V
  int head, row;

  __device__ void set_least(int line, float scaled) {
    least[line] = __float2half_rz(fminf(scaled / kLeastValueUnit, kLeastValueCap));
  }
};

}  // namespace gemmsmith
