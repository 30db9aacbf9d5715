// Chooses and launches the kernels that pack a call's operands.
#pragma once
#include "pack_thin.cuh"

namespace gemmsmith {

template <typename Side>
struct Packer {
  using P = typename Side::P;
  static constexpr bool kRows = Side::Source::kKMajor;
  static constexpr Packing kLongest = known_or<Side>(packing_for<Side>(1 << 20));
  Queue& queue;
  const P& p;
  Workspace w;  // with no marks, unless this side clears them
  const bool wanted;
  const Kept<Side>& kept;
  const Packing plan = known_or<Side>(packing_for<Side>(p.steps()));

  static constexpr bool kMayBeThin = !kRows && P::kScaled;
  bool is_thin() const {
    const int64_t terms = int64_t(p.steps()) * P::kStepK;
    return kMayBeThin && terms <= kMostThinTerms && Side::lines(p) * terms <= kMostThinValues;
  }

  int blocks() const {
    const int matrices = Side::matrices(p) * p.slices(), lines = Side::source(p, 0).lines;
    if (is_thin()) return matrices * ceil_div(lines, kThinLines);
    const int pieces = ceil_div(p.steps() * (kRows ? P::kStepK / 4 : 1), plan.cluster * plan.team * plan.hold);
    const int rows = kept ? int(Side::lines(p)) : Side::lines_beforehand(p);
    if (kRows) return ceil_div(rows * pieces, plan.threads / plan.team);
    return matrices * pieces * ceil_div(lines, plan.threads / plan.team) * plan.cluster;
  }

  bool can_clear(const Marks& marks) const {
    return wanted && (blocks() >= 128 || marks.bytes <= int64_t(blocks()) << 16);
  }

  // Before any of the call's kernels, which then follow each other without a gap.
  void clear_peaks() const {
    if (wanted && !kept && plan.surveyed && !is_thin())
      queue.check(cudaMemsetAsync(Side::packed(w).lines, 0, Side::line_bytes(p), queue.stream));
  }

  template <Pass kPass, int kHold>
  void launch() const {
    if constexpr (kRows) {
      queue.launch<pack_rows<Side, kPass, kHold>>({blocks(), plan.threads}, p, w, plan, kept.change);
    } else {
      constexpr int kBytesAThread = kPass == Pass::kPack ? 128 : 0, kMost = kMostThreads<Side, kHold>;
      queue.prepare<pack_strips<Side, kPass, kHold>>(kMost, kMost * kBytesAThread);
      const Grid grid = {blocks(), plan.threads, plan.threads * kBytesAThread, plan.cluster};
      queue.launch<pack_strips<Side, kPass, kHold>>(grid, p, w, plan, kept.change);
    }
  }

  // What a thread holds is a compile-time number. Where k is not, the least of a few kernels that holds enough runs.
  void pack() const {
    if constexpr (Side::kPacked) {
      if (!wanted) return;
      if constexpr (kMayBeThin) {
        const int warps = ceil_div(p.steps() * (P::kStepK / 4) * kThinLines, 32 * kThinHold);
        if (is_thin()) return queue.launch<pack_thin<Side>>({blocks(), 32 * warps}, p, w, kept.change);
      }
      if constexpr (kLongest.surveyed) {
        if (plan.surveyed && kept)
          queue.launch<clear_lines<P>>({32, 256}, Side::packed(w).lines, Side::lines(p), kept.change);
        if (plan.surveyed) launch<Pass::kSurvey, kLongest.hold>();
      }
      if (P::kFixedSlices) return launch<Pass::kPack, kLongest.hold>();
      if constexpr (!P::kFixedSlices) {
        constexpr int kLeast = kRows ? 4 : 1, kMost = kRows && P::kScaled ? 16 : kLongest.hold;
        if (plan.hold <= kLeast) launch<Pass::kPack, kLeast>();
        else if (plan.hold <= kLongest.hold) launch<Pass::kPack, kLongest.hold>();
        else launch<Pass::kPack, kMost>();
      }
    }
  }
};

// Whether B's lines are A's, so that one packed copy serves as both.
template <typename P>
bool packs_once(const P& p) {
  return P::kStructure == Structure::kSymmetric && SideA<P>::kPacked && SideB<P>::kPacked && p.skips() &&
         !p.diagonal && p.m() == p.n();
}

template <typename P>
void queue_packing(Queue& queue, const P& p, const Workspace& w, const Kept<SideA<P>>& kept_a,
                   const Kept<SideB<P>>& kept_b) {
  Packer<SideA<P>> a{queue, p, w, SideA<P>::kPacked, kept_a};
  Packer<SideB<P>> b{queue, p, w, SideB<P>::kPacked && !packs_once(p), kept_b};
  a.clear_peaks(), b.clear_peaks();
  if constexpr (P::kScaled) {
    const bool by_a = a.can_clear(w.marks), by_b = !by_a && b.can_clear(w.marks);
    a.w.marks.bytes *= by_a, b.w.marks.bytes *= by_b;
    const int blocks = int(std::min<int64_t>(1024, w.marks.bytes / 16384 + 1));
    if (!by_a && !by_b) queue.launch<clear_marks<P>>({blocks, 256}, w.marks);
  }
  kept_a.queue_check(queue), kept_b.queue_check(queue);
  if (kept_b) a.pack(), b.pack();  // so that the check runs beside the other operand's packing
  else b.pack(), a.pack();
}

}  // namespace gemmsmith
