// The hooks of matrix products, which are many and short. A call that stays with torch may take only some tenths of a
// microsecond longer, so these are unboxed, and read a few private members.
#pragma once
#include <ATen/ops/add.h>
#include <ATen/ops/gelu.h>
#include <torch/library.h>

#include <cfloat>

#include "hook_decision.h"

namespace gemmsmith {
namespace {
namespace hook {

using at::Scalar;

// out = beta * addend + alpha * (a @ b), and then an activation if there is a `use_gelu`
struct Operands {
  const Tensor &a, &b;
  const Tensor *addend = nullptr, *out = nullptr;
  const Scalar *beta = nullptr, *alpha = nullptr;
  const at::ScalarType* out_dtype = nullptr;
  const bool* use_gelu = nullptr;  // in place of ReLU. No decision depends on which
};

uint64_t kind_of(const Scalar* scale) {
  if (!scale) return 1;
  if (scale->isComplex()) return 3;
  const double value = scale->toDouble();
  return value == 0 ? 0 : value == 1 ? 1 : std::abs(value) >= FLT_MIN && std::abs(value) <= FLT_MAX ? 2 : 3;
}

uint64_t overlaps(const Operands& x) {
  const bool mirrored = x.a.unsafeGetTensorImpl()->data() == x.b.unsafeGetTensorImpl()->data();
  if (!x.out) return mirrored;
  const auto shares = [&](const Tensor& other) { return other.storage().data() == x.out->storage().data(); };
  const bool in_place = x.addend && x.addend->const_data_ptr() == x.out->const_data_ptr();
  return mirrored | (shares(x.a) || shares(x.b)) << 1 | (x.addend && shares(*x.addend)) << 2 | in_place << 3;
}

// No words if the call is no product, and torch will say why.
C10_NOINLINE Sizes ask_python(const Site& site, const Operands& x, int64_t below, bool no_tf32, bool no_memory) {
  static const auto ask = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::decide", "");
  const auto optional = [](const auto* value) { return value ? c10::IValue(*value) : c10::IValue(); };
  torch::jit::Stack stack{site.index, below, no_tf32, no_memory, x.a, x.b};
  stack.insert(stack.end(), {optional(x.addend), optional(x.out), optional(x.beta), optional(x.alpha)});
  stack.push_back(optional(x.out_dtype));
  ask.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return stack[0].toIntVector();
}

Decided decide(const Site& site, DispatchKeySet below, const Operands& x, bool no_memory) {
  const DispatchKey backend = below.highestPriorityTypeId();
  if (!site.takes(backend)) return nullptr;
  const bool cuda = backend == DispatchKey::CUDA;
  static const at::Context& context = at::globalContext();
  const uint64_t precision = precision_setting(context, cuda);
  const uint64_t threads = cuda ? 0 : at::get_num_threads();
  const bool no_tf32 = precision && at::NoTF32Guard::should_disable_tf32();  // as inside torch.linalg
  const int64_t kernel = identity_of(kernel_below(site, below));
  const int out_dtype = x.out_dtype ? int(*x.out_dtype) : 0;

  Key key;
  key.add(site.block << 16 | context._deterministic_algorithms << 15 | out_dtype << 8 | site.index);
  key.add(kernel);
  key.add(threads << 32 | precision << 16 | no_tf32 << 8 | overlaps(x) << 4 | kind_of(x.beta) << 2 | kind_of(x.alpha));
  for (const Tensor* one : {&x.a, &x.b, x.addend, x.out})
    if (one) key.add(*one);
  return remembered(key, no_memory, [&] { return ask_python(site, x, kernel, no_tf32, no_memory); });
}

// As _addmm_activation does. On a GPU its GELU is the tanh approximation, with or without cuBLASLt.
void activate(Tensor& c, bool use_gelu) {
  if (use_gelu) at::gelu_(c, c.is_cuda() ? "tanh" : "none");
  else c.relu_();
}

// The result, or an undefined tensor if the launch was refused or there is `no_memory` for more than the result. Then
// `out` may be partly written, but never where it is the addend, so torch can still do the call.
C10_NOINLINE Tensor run(const Decision& decision, const Operands& x, bool& no_memory) {
  RECORD_FUNCTION(decision.name, c10::ArrayRef<const c10::IValue>{});
  Launch launch(*decision.plan);
  Tensor c = x.out ? *x.out : launch.new_output(0);
  const int64_t extras_slot = decision.steps[0];  // or 0, and then further passes do them
  const bool scales = decision.steps[1], adds = decision.steps[2];
  if (extras_slot) {
    const int64_t rectifier = x.use_gelu ? 1 + *x.use_gelu : 0;
    launch.give(extras_slot, x.alpha ? x.alpha->toDouble() : 1., x.beta ? x.beta->toDouble() : 1., rectifier);
  }
  const Outcome outcome = queue(decision, launch, [&](c10::Allocator* for_workspace) {
    if (x.out && adds && x.addend->const_data_ptr() == x.out->const_data_ptr()) c = launch.new_output(0);
    launch.prepare(std::array{&x.a, &x.b, x.addend}, c, for_workspace);
  });
  no_memory = outcome == Outcome::kNoMemory;
  if (outcome != Outcome::kQueued) return {};

  if (scales) c.mul_(*x.alpha);
  if (adds) {
    Tensor result = x.out ? *x.out : c;
    c = at::add_out(result, c, *x.addend, *x.beta);
  }
  if (x.use_gelu && !extras_slot) activate(c, *x.use_gelu);
  return c;
}

// Lasts as long as the call.
class Product {
 public:
  ~Product() { inside_ = nested_; }

  // The result, or an undefined tensor if it is for torch to compute.
  Tensor serve(const Site& site, DispatchKeySet below, const Operands& x) {
    auto decision = nested_ ? nullptr : decide(site, below, x, false);
    if (!decision) return {};
    inside_ = true;
    while (decision->plan) {
      bool no_memory = false;
      Tensor result = run(*decision, x, no_memory);
      if (!no_memory) return result;
      decision = decide(site, below, x, true);
    }
    count(decision->tally->calls);
    return {};
  }

 private:
  bool& inside_ = unseen;
  const bool nested_ = inside_;
};

using In = const Tensor&;
using Scale = const Scalar&;
using Dtype = at::ScalarType;

template <typename Signature, auto kOperands>
struct Hook;

template <typename Result, typename... Arguments, auto kOperands>
struct Hook<Result(Arguments...), kOperands> {
  const Site site_;

  Result operator()(DispatchKeySet keys, Arguments... arguments) const {
    const Site site = site_;
    const Operands x = kOperands(arguments...);
    Product product;
    const DispatchKeySet below = keys & kBelowHook;
    Tensor result = product.serve(site, below, x);
    if (!result.defined()) return kernel_below(site, below).call<Result, Arguments...>(site.op, below, arguments...);
    if constexpr (std::is_reference_v<Result>) return const_cast<Tensor&>(*x.out);
    else return result;
  }
};

// For the rarer operators, whatever their other arguments are.
struct CountingHook final : c10::OperatorKernel {
  const Site site_;

  explicit CountingHook(const Site& site) : site_(site) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    const Site site = site_;
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    Product product;
    product.serve(site, keys & kBelowHook, {arguments[site.first].toTensor(), arguments[site.first + 1].toTensor()});
    op.redispatchBoxed(keys & kBelowHook, stack);
  }
};

Operands plain(In a, In b) { return {a, b}; }
Operands plain_out(In a, In b, In out) { return {a, b, nullptr, &out}; }
Operands adding(In c, In a, In b, Scale beta, Scale alpha) { return {a, b, &c, nullptr, &beta, &alpha}; }
Operands adding_out(In c, In a, In b, Scale beta, Scale alpha, In out) { return {a, b, &c, &out, &beta, &alpha}; }
Operands adding_in_place(In c, In a, In b, Scale beta, Scale alpha) { return {a, b, &c, &c, &beta, &alpha}; }
Operands typed(In a, In b, const Dtype& dtype) { return {a, b, nullptr, nullptr, nullptr, nullptr, &dtype}; }
Operands typed_out(In a, In b, const Dtype& dtype, In out) { return {a, b, nullptr, &out, nullptr, nullptr, &dtype}; }
Operands activating(In c, In a, In b, Scale beta, Scale alpha, const bool& use_gelu) {
  return {a, b, &c, nullptr, &beta, &alpha, nullptr, &use_gelu};
}
Operands activating_out(In c, In a, In b, Scale beta, Scale alpha, const bool& use_gelu, In out) {
  return {a, b, &c, &out, &beta, &alpha, nullptr, &use_gelu};
}

template <typename Signature, auto kOperands>
torch::CppFunction unboxed(const Site& site) {
  return torch::CppFunction(Hook<Signature, kOperands>{site});
}

}  // namespace hook
}  // namespace
}  // namespace gemmsmith
