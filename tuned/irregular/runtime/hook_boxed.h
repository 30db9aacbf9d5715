// The hook of any operator, whatever its arguments. A hit runs here if its decision has a plan, and else in Python.
#pragma once
#include <c10/util/FunctionRef.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>

#include "hook_decision.h"

namespace gemmsmith {
namespace {
namespace hook {

using Arguments = c10::ArrayRef<c10::IValue>;
using torch::jit::Stack;

// This build has no CUDA header, and a tensor on a GPU shows that the libraries are loaded.
template <typename Function>
Function* loaded_function(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* const function = handle ? dlsym(handle, name) : nullptr;
  TORCH_CHECK(function, "gemmsmith cannot find ", name, " in ", library);
  return reinterpret_cast<Function*>(function);
}

bool is_capturing(c10::DeviceIndex device) {
  static const auto find_stream =
      loaded_function<LaunchPlan::FindStream>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  static const auto ask = loaded_function<int(void* stream, int* status)>("libcuda.so.1", "cuStreamIsCapturing");
  void* stream = nullptr;  // the default one, which cannot capture
  int status = 0;
  return !find_stream(device, &stream) && stream && !ask(stream, &status) && status;
}

// The switches of torch.nn.attention.sdpa_kernel, by which a composite operator may choose what it decomposes into.
uint64_t backend_switches(const at::Context& context) {
  uint64_t word = context.enabled_flashSDP << 2 | context.enabled_mem_efficientSDP << 1 | context.enabled_mathSDP;
  for (const auto backend : context.sdp_priority_order) word = word << 4 | int(backend);
  return word;
}

// These take one argument as it is, or all of them in their boxes.
C10_ALWAYS_INLINE void add(Key& key, const Tensor& x) {
  key.add(x, x.unsafeGetTensorImpl()->autograd_meta_ && x.requires_grad());
}
C10_ALWAYS_INLINE void add(Key& key, bool x) { key.add(x); }
C10_ALWAYS_INLINE void add(Key& key, double x) { key.add(std::bit_cast<uint64_t>(x)); }

template <typename Value>
C10_ALWAYS_INLINE void add(Key& key, const std::optional<Value>& x) {
  key.add(x.has_value());
  if (x) add(key, *x);
}

template <size_t kLength>
void add(Key& key, const std::array<bool, kLength>& flags) {
  for (const bool flag : flags) key.add(flag);
}

void add(Key& key, Arguments arguments) {
  for (const c10::IValue& x : arguments) {
    key.add(uint64_t(x.tag));
    if (x.isTensor()) add(key, x.toTensor());
    else if (x.isDouble()) add(key, x.toDouble());
    else if (x.isList()) add(key, x.toListRef());
    else if (!x.isNone()) key.add(x.isInt() ? x.toInt() : x.isBool() ? x.toBool() : c10::IValue::hash(x));
  }
}

bool is_dual(const auto&) { return false; }
bool is_dual(const Tensor& x) { return x.unsafeGetTensorImpl()->autograd_meta_ && x._fw_grad(0).defined(); }
bool is_dual(const std::optional<Tensor>& x) { return x && is_dual(*x); }
bool is_dual(Arguments all) {
  return std::ranges::any_of(all, [](const c10::IValue& x) { return x.isTensor() && is_dual(x.toTensor()); });
}

Arguments boxed(Arguments arguments) { return arguments; }
auto boxed(const Tensor& first, const auto&... others) {
  return std::array{c10::IValue(first), c10::IValue(others)...};
}

c10::IValue ask(const c10::OperatorHandle& python, Stack stack, Arguments given) {
  c10::impl::GenericList arguments(c10::AnyType::get());
  for (const c10::IValue& x : given) arguments.push_back(x);
  stack.push_back(std::move(arguments));
  python.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return std::move(stack[0]);
}

// A decision's steps are the argument for each of the plan's inputs. Then, for each result, the output that it is and
// how many of that output's columns. A negative number means no argument, an undefined result, or all the columns.
Outcome run_planned(const Decision& decision, Arguments arguments, Tensors& results) {
  RECORD_FUNCTION(decision.name, Arguments{});
  Launch launch(*decision.plan);
  Tensors outputs;
  for (size_t i = 0; i < decision.plan->outputs.size(); ++i) outputs.push_back(launch.new_output(i));
  c10::SmallVector<const Tensor*, 12> inputs;
  auto step = decision.steps.begin();
  for (const Input& input : decision.plan->inputs) {
    const int64_t place = *step++;
    inputs.push_back(input.slot < 0 ? nullptr : &arguments[place].toTensor());
  }
  const Outcome outcome = queue(decision, launch, [&](c10::Allocator* to) { launch.prepare(inputs, outputs, to); });
  for (; outcome == Outcome::kQueued && step != decision.steps.end(); step += 2) {
    const Tensor whole = step[0] < 0 ? Tensor() : outputs[step[0]];
    results.push_back(step[1] < 0 ? whole : whole.narrow(-1, 0, step[1]));
  }
  return outcome;
}

struct Place : Site {
  std::optional<c10::KernelFunction> decomposition;  // torch's, if the hook stands in its place
  std::optional<at::ScalarType> only_dtype;
};

// `first` is also the first of the arguments.
Decided decide(const Place& site, DispatchKeySet keys, bool no_memory, const Tensor& first, const auto&... arguments) {
  const DispatchKeySet below = (keys & c10::after_ADInplaceOrView_keyset).remove(DispatchKey::BackendSelect);
  const DispatchKey backend = below.highestPriorityTypeId();  // or that of a subclass, a mode or a transform
  if (!site.takes(backend) || !first.defined()) return nullptr;
  if (site.only_dtype && first.scalar_type() != site.only_dtype) return nullptr;
  if (comparing_threads.load(std::memory_order_relaxed) && unseen) return nullptr;
  if (site.decomposition && (is_dual(arguments) || ...)) return nullptr;

  static const at::Context& context = at::globalContext();
  const int64_t kernel = site.decomposition ? 0 : identity_of(kernel_below(site, below));
  Key key;
  const uint64_t modes = context._deterministic_algorithms << 1 | c10::GradMode::is_enabled();
  key.add(site.block << 16 | modes << 14 | site.index);
  key.add(site.decomposition ? backend_switches(context) : kernel);
  const uint64_t precision = site.decomposition ? 0 : precision_setting(context, first.is_cuda());
  key.add(precision << 32 | (first.is_cuda() ? is_capturing(first.get_device()) : at::get_num_threads()));
  (add(key, arguments), ...);
  return remembered(key, no_memory, [&]() __attribute__((noinline)) {
    static const auto python = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::decide_boxed", "");
    return ask(python, {site.index, kernel, false, no_memory}, boxed(arguments...)).toIntVector();
  });
}

// No results if they are for torch to compute. `decide_again` is for when memory is short.
C10_NOINLINE Tensors serve(const Site& site, Decided decision, Arguments arguments,
                           c10::function_ref<Decided()> decide_again) {
  Tensors results;
  while (decision && decision->plan) {
    if (run_planned(*decision, arguments, results) != Outcome::kNoMemory) return results;
    decision = decide_again();
  }
  if (decision && decision->name) {
    static const auto python = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::serve", "");
    const c10::IValue given = ask(python, {site.index, decision->number}, arguments);
    for (const c10::IValue& x : given.toListRef()) results.push_back(x.isNone() ? Tensor() : x.toTensor());
  } else if (decision) {
    count(decision->tally->calls);
  }
  return results;
}

// The same. Only a hit has its arguments boxed.
C10_ALWAYS_INLINE Tensors results_of(const Place& site, DispatchKeySet keys, const Tensor& first,
                                     const auto&... arguments) {
  Decided decision = decide(site, keys, false, first, arguments...);
  if (decision && decision->name) {
    const auto again = [&] { return decide(site, keys, true, first, arguments...); };
    return serve(site, std::move(decision), boxed(arguments...), again);
  }
  if (decision) count(decision->tally->calls);
  return {};
}

struct BoxedHook final : c10::OperatorKernel {
  const Place site_;

  explicit BoxedHook(const Place& site) : site_(site) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const Place site = site_;
    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (Tensors results = results_of(site, keys, arguments[0].toTensor(), arguments); !results.empty()) {
      torch::jit::drop(*stack, arguments.size());
      for (Tensor& result : results) stack->push_back(std::move(result));
    } else if (site.decomposition) {
      site.decomposition->callBoxed(op, keys, stack);
    } else {
      site.op.redispatchBoxed(keys & kBelowHook, stack);
    }
  }
};

// The same for an operator whose C++ signature is known. Boxing and unboxing would cost a miss more than all the rest.
template <typename Signature>
struct TypedHook;

template <typename Result, typename... Others>
struct TypedHook<Result(const Tensor&, Others...)> {
  const Place site_;

  Result operator()(DispatchKeySet keys, const Tensor& first, Others... others) const {
    const Place site = site_;
    if (Tensors results = results_of(site, keys, first, first, others...); !results.empty()) {
      Result result;
      auto next = results.begin();
      if constexpr (std::is_same_v<Result, Tensor>) result = std::move(*next);
      else std::apply([&](auto&... each) { ((each = std::move(*next++)), ...); }, result);
      return result;
    }
    if (!site.decomposition) keys = keys & kBelowHook;
    const c10::KernelFunction& torchs = site.decomposition ? *site.decomposition : kernel_below(site, keys);
    return torchs.call<Result, const Tensor&, Others...>(site.op, keys, first, others...);
  }
};

// Typed if the dispatcher knows the operator by one of these signatures.
template <typename Signature, typename... Others>
torch::CppFunction typed_or_boxed(const Place& site) {
  const auto& known = site.op.operatorDef_->op.cpp_signature_;
  if (known && known->signature == c10::impl::CppSignature::make<Signature>())
    return torch::CppFunction(TypedHook<Signature>{site});
  if constexpr (sizeof...(Others)) return typed_or_boxed<Others...>(site);
  else return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedHook>(site));
}

}  // namespace hook
}  // namespace
}  // namespace gemmsmith
