// A team of threads sums each output, or gated pair. Its members take the terms in turn, and add up in a fixed order.
#pragma once
#include "ffma.cuh"
#include "output.cuh"

namespace gemmsmith {

constexpr int kDotThreadBits = 8, kDotThreads = 1 << kDotThreadBits, kTermsAtOnce = 8;

// A warp's lanes lie side by side in the larger operand: they are a team's members if its lines are contiguous, and
// otherwise they have neighbouring outputs. Teams grow while the device has idle threads, and then k is sliced.
template <typename Plan>
struct Dots : Tiled<Plan> {
  using Base = Tiled<Plan>;
  static constexpr int kWidth = 1 + Plan::kPaired;
  int64_t teams;  // in each slice
  int team_bits = 0, member_shift;

  explicit Dots(const Call& call) : Base(call), teams(call.batch * this->m() * across()) {
    const int64_t k = this->k(), room = int64_t(Plan::kResidentTiles) * kDotThreads;
    const bool along_k = this->m() >= this->n() ? Base::A::kKMajor : Base::B::kKMajor;
    int most_bits = kDotThreadBits;
    while (!along_k && most_bits > 3 && call.batch << kDotThreadBits - most_bits < teams) --most_bits;
    for (; team_bits < most_bits && teams << team_bits < int64_t(1) << 36; ++team_bits) {
      const bool wanting = teams << team_bits < room || (along_k && team_bits < 3);
      if (k >> team_bits <= (wanting ? 4 : along_k ? 32 : k)) break;
    }
    member_shift = along_k ? 0 : kDotThreadBits - team_bits;
    const int64_t most_slices = k >> team_bits < 256 ? 1 : k >> team_bits >> 5, idle = room / (teams << team_bits);
    const int steps = ceil_div(this->k(), Plan::kStepK);
    this->given_steps = ceil_div(steps, idle < 2 ? 1 : int(idle < most_slices ? idle : most_slices));
    this->given_slices = ceil_div(steps, this->given_steps);
  }

  // Teams in a row. A bare product may end in half a pair.
  HOST_DEVICE int across() const { return this->n() / kWidth + this->n() % kWidth; }
};

template <typename P>
__global__ void __launch_bounds__(kDotThreads, 4) dots_multiply(const P p, float* partials) {
  __shared__ float warp_sums[kDotThreads][P::kWidth];
  let_next_start();
  const unsigned size = 1 << p.team_bits, members = size - 1 << p.member_shift;
  const unsigned member = (threadIdx.x & members) >> p.member_shift;
  const unsigned block = p.slices() > 1 ? blockIdx.x / p.slices() : blockIdx.x, slice = blockIdx.x - block * p.slices();
  const uint64_t team = (uint64_t(block) << kDotThreadBits - p.team_bits) +
                        (p.member_shift ? threadIdx.x & ~members : threadIdx.x >> p.team_bits);
  const uint64_t across = p.across(), line = team / across, batch = line / p.m();
  const Tile at = {int(batch), int(slice), int(line - batch * p.m()), int(team - line * across) * P::kWidth};
  const int first_k = at.slice * p.steps() * P::kStepK;
  const int terms = team < p.teams ? min(p.steps() * P::kStepK, p.k() - first_k) : 0;
  const auto a = p.operand_a(at.batch);
  const auto b = p.operand_b(at.batch);

  float total[4] = {}, run[P::kWidth] = {};
  int taken = 0;
#pragma unroll 1
  for (unsigned first = member; first < terms; first += kTermsAtOnce * size) {
    auto from_a = a.at(at.row, first_k + first);
    float x[kTermsAtOnce], y[kTermsAtOnce][P::kWidth];  // all asked for before the first is used
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i, from_a = from_a + a.along(size))
      x[i] = first + i * size < terms ? P::FormatA::widen(a.load(from_a)) : 0.f;
#pragma unroll
    for (int j = 0; j < P::kWidth; ++j) {
      auto from_b = b.at(j && at.column + 1 < p.n() ? at.column + 1 : at.column, first_k + first);
#pragma unroll
      for (int i = 0; i < kTermsAtOnce; ++i, from_b = from_b + b.along(size))
        y[i][j] = first + i * size < terms ? P::FormatB::widen(b.load(from_b)) : 0.f;
    }
    const bool promotes = ((taken += kTermsAtOnce) & run_terms(p.k()) - 1) == 0;
#pragma unroll
    for (int j = 0; j < P::kWidth; ++j) {
#pragma unroll
      for (int i = 0; i < kTermsAtOnce; ++i) run[j] = fmaf(x[i], y[i][j], run[j]);
      if (promotes) total[j] += run[j], run[j] = 0.f;
    }
  }

#pragma unroll
  for (int j = 0; j < P::kWidth; ++j) {
    total[j] += run[j];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (members & distance) total[j] += __shfl_xor_sync(~0u, total[j], distance);
    warp_sums[threadIdx.x][j] = total[j];
  }
  if (members >= 32) __syncthreads();
  if (member || team >= p.teams) return;
#pragma unroll 1
  for (unsigned other = 32; other <= members; other += 32)
    for (int j = 0; j < P::kWidth && !(other & ~members); ++j) total[j] += warp_sums[threadIdx.x + other][j];
  Columns<P>(p, partials, at, at.column, (1 << P::kWidth) - 1).put(at.row, total);
}

template <typename P>
void queue_dots(Queue& queue, const P& p, float* partials) {
  const int64_t blocks = ((p.teams << p.team_bits) + kDotThreads - 1) / kDotThreads;
  queue.launch<dots_multiply<P>>({int(blocks * p.slices()), kDotThreads}, p, partials);
}

}  // namespace gemmsmith
