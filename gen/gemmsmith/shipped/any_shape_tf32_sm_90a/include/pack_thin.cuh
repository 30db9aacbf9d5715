// Packs a small operand whose lines lie side by side. Its time is that of one thread's instructions, and pack_strips
// gives a thread many. Here a block takes only 8 lines, which is one sector of each stored row, and a thread 16 values.
#pragma once
#include "pack.cuh"

namespace gemmsmith {

constexpr int kThinLines = 8, kThinHold = 4;
constexpr int kMostThinTerms = 1024 / kThinLines * kThinHold * 4, kMostThinValues = 1 << 22;

template <typename Side>
__global__ void __launch_bounds__(1024) pack_thin(const typename Side::P p, const Workspace w, const Change change) {
  using Format = typename Side::Source::Format;
  __shared__ uint32_t peaks[kThinLines];
  const unsigned block = begin_packing<Side, Pass::kPack>(w, {}, change), quads = p.steps() * (Side::P::kStepK / 4);
  if (change.ruled_out()) return;
  const unsigned lines = Side::source(p, 0).lines, across = ceil_div(lines, kThinLines), matrix = block / across;
  const unsigned place = threadIdx.x % kThinLines, member = threadIdx.x / kThinLines, team = blockDim.x / kThinLines;
  const unsigned number = block % across * kThinLines + place, index = matrix * lines + number;
  const auto source = Side::source(p, matrix / p.slices());
  const bool active = number < lines;
  const int first_k = matrix % p.slices() * quads * 4, terms = active ? min(int(quads * 4), p.k() - first_k) : 0;

  typename Format::Quad held[kThinHold];
#pragma unroll
  for (int i = 0; i < kThinHold; ++i) {
    const int k = (member + i * team) * 4;
    held[i] = gather_quad(source, source.at(number, first_k + k), source.along(1), terms - k);
  }

  Line& line = Side::packed(w).lines[index];
  if (member == 0) peaks[place] = 0;
  if (member == 0 && active) line.notes = 0;
  __syncthreads();  // both are zero before anyone adds to them
  atomicMax(&peaks[place], peak_of<Format>(held));
  __syncthreads();  // the peaks are in
  if (!active) return;
  const uint32_t peak = peaks[place];
  if (member == 0) line.peak = peak;
  if (needs_a_look<typename Side::P>(peak)) {
    Evidence evidence;
    look_at<Format>(held, evidence), evidence.add_to(line);
  }

  const float scale = power_of_two(half_shift(peak));
  int lossy = 0;
  uint2* to = reinterpret_cast<uint2*>(Side::packed(w).blocks) + int64_t(index) * p.steps() * (Side::kBlockBytes / 8);
#pragma unroll
  for (int i = 0; i < kThinHold; ++i)
    if (member + i * team < quads) lossy += put_quad<Side>(to, member + i * team, held[i], scale);
  if (lossy) atomicAdd(&line.notes, lossy * Line::kOneLossy);
}

}  // namespace gemmsmith
