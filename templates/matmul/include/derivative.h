// The elementwise part of a layer's gradients, in one sweep over memory.
// The call's A is the gradient of C, and B what the forward kernel kept: its sums or its result. C receives the
// gradient of the sums. `operands` holds the epilogue's operands, and then where each one's gradient goes, element by
// element. Any address but A's may be null, if no gradient that is wanted needs it.
#pragma once
#include <type_traits>

#include "elementwise.h"

namespace gemmsmith {

template <typename Spec>
struct Derivative : Spec, Inputs<Spec::kInputs> {
  using Element = typename Spec::Element;
  static constexpr int kSums = 1 + Spec::kPaired, kKept = Spec::kKeepsSums ? kSums : 1;
  const Element *grad, *kept;
  Element* grad_sums;
  void* grad_inputs[Spec::kInputs + 1] = {};
  int64_t m, n, outputs;

  explicit Derivative(const Call& call)
      : Inputs<Spec::kInputs>(call, call.n),
        grad(static_cast<const Element*>(call.a)),
        kept(static_cast<const Element*>(call.b)),
        grad_sums(static_cast<Element*>(call.c)),
        m(call.m),
        n(call.n),
        outputs(call.batch * call.m * call.n) {
    for (int i = 0; i < Spec::kInputs; ++i) grad_inputs[i] = call.operands[Spec::kInputs + i];
  }

  template <int kCount, typename Value>
  DEVICE static void store(Value* to, const float* from, int stride) {
    Run<Value, kCount> run;
    for (int i = 0; i < kCount; ++i)
      if constexpr (std::is_class_v<Value>) run.values[i] = Value::of(from[i * stride]);
      else run.values[i] = Value(from[i * stride]);
    *reinterpret_cast<Run<Value, kCount>*>(to) = run;
  }

  // Of kCount outputs in one row.
  template <int kCount>
  DEVICE void work_out(int64_t first) const {
    InputValues<Derivative, kCount, true> operands;
    operands.load_all(*this, int(first / n / m), int(first / n % m), int(first % n));
    const auto grads = load_run<kCount>(grad + first);
    const auto values = kept ? load_run<kCount * kKept>(kept + first * kKept) : Run<Element, kCount * kKept>{};
    float of_sums[kCount * kSums], of_inputs[kCount][Spec::kInputs + 1];
    for (int i = 0; i < kCount; ++i) {
      const float given[] = {float(values.values[i * kKept]), float(values.values[i * kKept + kKept - 1])};
      Spec::derivative(float(grads.values[i]), given, operands.values[i], of_sums + i * kSums, of_inputs[i]);
    }
    if (grad_sums) store<kCount * kSums>(grad_sums + first * kSums, of_sums, 1);
    if constexpr (Spec::kInputs > 0) {
      Spec::each_input([&](auto input) {
        using Operand = decltype(input);
        if (auto* to = static_cast<typename Operand::Value*>(grad_inputs[Operand::kNumber]))
          store<kCount>(to + first, &of_inputs[0][Operand::kNumber], Spec::kInputs + 1);
      });
    }
  }
};

#ifdef __CUDACC__
constexpr int kDerivativeThreads = 256;

template <typename D, int kCount>
__global__ void __launch_bounds__(kDerivativeThreads) elementwise_backward(const D d) {
  const int64_t first = (int64_t(blockIdx.x) * kDerivativeThreads + threadIdx.x) * kCount;
  if (first < d.outputs) d.template work_out<kCount>(first);
}

template <typename Spec>
const char* run_derivative(const Call& call) {
  using D = Derivative<Spec>;
  constexpr int kMost = sizeof(typename D::Element) * D::kSums > 4 ? 2 : 4;  // no access is wider than 16 bytes
  const D d(call);
  const int64_t threads = d.n % kMost ? d.outputs : d.outputs / kMost;
  const Grid grid = {int((threads + kDerivativeThreads - 1) / kDerivativeThreads), kDerivativeThreads};
  Queue queue(call.stream, int(call.device));
  if (d.n % kMost) queue.launch<elementwise_backward<D, 1>>(grid, d);
  else queue.launch<elementwise_backward<D, kMost>>(grid, d);
  return queue.failure;
}
#else
template <typename Spec>
const char* run_derivative(const Call& call) {
  const Derivative<Spec> d(call);
#pragma omp parallel for num_threads(call.threads) if (d.outputs > 1 << 15)
  for (int64_t first = 0; first < d.outputs; ++first) d.template work_out<1>(first);
  return nullptr;
}
#endif

}  // namespace gemmsmith
