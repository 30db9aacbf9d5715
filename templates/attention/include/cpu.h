// The three passes of attention on a CPU. call.h says what each works out.
//
// A thread takes kBlockM own rows of one head. It copies kBlockN streamed rows at a time into a tile that holds them by
// columns too, so that every inner loop runs along memory. Each tile's sums are float32, and their total is float64.
// The order of summation is fixed, whatever the number of threads.
#pragma once
#include <math.h>
#include <string.h>

#include "call.h"

namespace gemmsmith {

template <typename Spec>
struct CpuPass {
  static constexpr int kRows = Spec::kBlockN;
  static constexpr bool kOwnsKeys = Spec::kPass == kKeyGrad;

  template <int kSize>
  struct Tile {
    float rows[kRows][kSize], columns[kSize][kRows];

    void load(const Strided& from, int batch, int head, int first, int count, int size) {
      for (int j = 0; j < kRows; ++j)
        for (int c = 0; c < kSize; ++c)
          rows[j][c] = columns[c][j] = j < count && c < size ? row_of(from, batch, head, first + j)[c] : 0.f;
    }
    void dots(const float* own, int size, float (&to)[kRows]) const {
      for (float& sum : to) sum = 0.f;
      for (int c = 0; c < size; ++c)
        for (int j = 0; j < kRows; ++j) to[j] += own[c] * columns[c][j];
    }
    void add_weighed(const float (&weights)[kRows], int count, double (&total)[kSize]) const {
      float sums[kSize] = {};
      for (int j = 0; j < count; ++j)
        for (int c = 0; c < kSize; ++c) sums[c] += weights[j] * rows[j][c];
      for (int c = 0; c < kSize; ++c) total[c] += sums[c];
    }
  };

  // What one own row has summed so far.
  struct Row {
    double first[Spec::kSize], second[Spec::kValueSize];  // dQ or dK; the output or dV
    double weight, slope;                                 // the sums of P and of P * (dO V^T)
    float top;                                            // forward: the greatest score
  };

  const AttentionCall& p;
  const int batch, own_head, own, count;
  Tile<Spec::kSize> first;
  Tile<Spec::kValueSize> second;
  Row rows[Spec::kBlockM];

  void run() {
    for (Row& row : rows) row = {{}, {}, 0, 0, -INFINITY};
    if constexpr (Spec::kPass == kForward) forward();
    else if constexpr (Spec::kPass == kQueryGrad) query_gradient();
    else key_gradients();
  }

 private:
  // Calls visit(i, head of Q, first streamed row, how many, their scores) for each own row and each tile that it sees.
  template <typename Visit>
  void each_row_and_tile(Visit visit) {
    const int group = p.heads / p.key_heads;
    const int end = kOwnsKeys ? p.queries : p.causal && own + count < p.keys ? own + count : p.keys;
    for (int head = kOwnsKeys ? own_head * group : own_head, heads = kOwnsKeys ? group : 1; heads--; ++head)
      for (int start = kOwnsKeys && p.causal ? own : 0; start < end; start += kRows) {
        const int streamed = end - start < kRows ? end - start : kRows, streamed_head = kOwnsKeys ? head : head / group;
        first.load(kOwnsKeys ? p.q : p.k, batch, streamed_head, start, streamed, p.size);
        second.load(kOwnsKeys ? p.grad_out : p.v, batch, streamed_head, start, streamed, p.value_size);
        for (int i = 0; i < count; ++i) {
          float scores[kRows];
          first.dots(row_of(kOwnsKeys ? p.k : p.q, batch, own_head, own + i), p.size, scores);
          for (int j = 0; j < streamed; ++j) {
            const int query = kOwnsKeys ? start + j : own + i, key = kOwnsKeys ? own + i : start + j;
            const float mask = Spec::kMask == kNoMask ? 0.f : row_of(p.mask, batch, head, query)[key * p.mask_key_step];
            scores[j] = p.causal && key > query ? -INFINITY : fmaf(scores[j], p.scale, mask);
          }
          visit(i, head, start, streamed, scores);
        }
      }
  }

  template <int kSize>
  void store(const Strided& to, int i, const double (&sums)[kSize], int size, double factor) const {
    for (int c = 0; c < size; ++c) row_of(to, batch, own_head, own + i)[c] = float(sums[c] * factor);
  }

  void forward() {
    each_row_and_tile([&](int i, int, int, int streamed, float (&scores)[kRows]) {
      Row& row = rows[i];
      float top = row.top;
      for (int j = 0; j < streamed; ++j) top = fmaxf(top, scores[j]);
      const float base = top == -INFINITY ? 0.f : top;
      const double shrink = exp(double(row.top) - base);
      row.top = top, row.weight *= shrink;
      for (double& sum : row.second) sum *= shrink;
      for (int j = 0; j < streamed; ++j) row.weight += scores[j] = expf(scores[j] - base);
      second.add_weighed(scores, streamed, row.second);
    });
    for (int i = 0; i < count; ++i) {
      const Row& row = rows[i];
      store(p.out, i, row.second, p.value_size, row.weight == 0 ? 0 : 1 / row.weight);
      // The gradients sum each row of P again, so they need no rest.
      p.set_logsumexp(batch, own_head, own + i, row.weight == 0 ? 0 : row.top + log(row.weight), 0);
    }
    for (int query = p.queries; own + count == p.queries && query < p.logsumexp_rows; ++query)
      p.set_logsumexp(batch, own_head, query, 0, 0);
  }

  // Behind delta, the workspace holds what makes each row of P sum to 1 in spite of logsumexp's rounding.
  float& normaliser(int64_t query) const { return p.delta()[p.query_index(p.batch, 0, 0) + query]; }

  // A whole row's delta comes from a sweep of its own, and not from O, so that it has the very roundings of what it is
  // taken from.
  void query_gradient() {
    const auto each_slope = [&](auto visit) {
      each_row_and_tile([&](int i, int head, int start, int streamed, float (&scores)[kRows]) {
        float slopes[kRows];
        second.dots(row_of(p.grad_out, batch, head, own + i), p.value_size, slopes);
        for (int j = 0; j < streamed; ++j)
          scores[j] = expf(scores[j] - p.logsumexp_at(batch, head, own + i));
        visit(i, start, streamed, scores, slopes);
      });
    };
    each_slope([&](int i, int, int streamed, const float* weights, const float* slopes) {
      for (int j = 0; j < streamed; ++j) rows[i].weight += weights[j], rows[i].slope += double(weights[j]) * slopes[j];
    });
    for (int i = 0; i < count; ++i) {
      const int64_t query = p.query_index(batch, own_head, own + i);
      if (!is_whole_row(rows[i].weight, p.logsumexp_at(batch, own_head, own + i))) {
        const float *out = row_of(p.out, batch, own_head, own + i), *grad = row_of(p.grad_out, batch, own_head, own + i);
        rows[i].weight = 1, rows[i].slope = 0;
        for (int j = 0; j < p.value_size; ++j) rows[i].slope += double(out[j]) * grad[j];
      }
      normaliser(query) = rows[i].weight = rows[i].weight == 0 ? 0 : 1 / rows[i].weight;
      p.delta()[query] = rows[i].slope *= rows[i].weight;
    }
    each_slope([&](int i, int start, int streamed, const float* weights, float (&slopes)[kRows]) {
      for (int j = 0; j < streamed; ++j) slopes[j] = weights[j] * rows[i].weight * (slopes[j] - rows[i].slope);
      for (int j = 0; p.grad_mask.data && j < streamed; ++j)
        row_of(p.grad_mask, batch, own_head, own + i)[start + j] = slopes[j];
      first.add_weighed(slopes, streamed, rows[i].first);
    });
    for (int i = 0; i < count; ++i) store(p.grad_q, i, rows[i].first, p.size, p.scale);
  }

  void key_gradients() {
    each_row_and_tile([&](int i, int head, int start, int streamed, float (&scores)[kRows]) {
      float slopes[kRows];
      second.dots(row_of(p.v, batch, own_head, own + i), p.value_size, slopes);
      for (int j = 0; j < streamed; ++j) {
        const int64_t query = p.query_index(batch, head, start + j);
        scores[j] = expf(scores[j] - p.logsumexp_at(batch, head, start + j)) * normaliser(query);
        slopes[j] = scores[j] * (slopes[j] - p.delta()[query]);
      }
      first.add_weighed(slopes, streamed, rows[i].first);
      second.add_weighed(scores, streamed, rows[i].second);
    });
    for (int i = 0; i < count; ++i)
      store(p.grad_k, i, rows[i].first, p.size, p.scale), store(p.grad_v, i, rows[i].second, p.value_size, 1);
  }
};

template <typename Spec>
void run_pass(const AttentionCall& p) {
  const int heads = Spec::kPass == kKeyGrad ? p.key_heads : p.heads,
            rows = Spec::kPass == kKeyGrad ? p.keys : p.queries;
  const int64_t blocks = tiles_of(rows, Spec::kBlockM);
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
  for (int64_t job = 0; job < p.batch * heads * blocks; ++job) {
    const int own = job % blocks * Spec::kBlockM, pair = job / blocks;
    CpuPass<Spec>{p, pair / heads, pair % heads, own, rows - own < Spec::kBlockM ? rows - own : Spec::kBlockM}.run();
  }
}

template <typename... Specs>
struct Passes {
  static int64_t workspace_bytes(const AttentionCall& call) {
    return sizeof...(Specs) > 1 ? 2 * call.delta_bytes() : 0;
  }
  static const char* launch(const AttentionCall& call) {
    static_assert(!(Specs::kDropout || ...), "the CPU's kernels have no dropout");
    if (call.bytes_to_clear()) memset(call.grad_mask.data, 0, call.bytes_to_clear());
    (run_pass<Specs>(call), ...);
    return nullptr;
  }
};

}  // namespace gemmsmith
