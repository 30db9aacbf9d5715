// The hook of any operator, whatever its arguments. A hit runs here if its decision has a plan, and else in Python.
#pragma once
#include <dlfcn.h>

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
uint64_t backend_switches(at::Context& context) {
  uint64_t word = context.enabled_flashSDP << 2 | context.enabled_mem_efficientSDP << 1 | context.enabled_mathSDP;
  for (const auto backend : context.sdp_priority_order) word = word << 4 | int(backend);
  return word;
}

void add(Key& key, const c10::IValue& x) {
  if (x.isTensor()) return key.add(x.toTensor(), x.toTensor().requires_grad());
  key.add(uint64_t(x.tag));
  if (x.isDouble()) key.add(std::bit_cast<uint64_t>(x.toDouble()));
  else if (x.isList()) for (const c10::IValue& item : x.toListRef()) add(key, item);
  else if (!x.isNone()) key.add(x.isInt() ? x.toInt() : x.isBool() ? x.toBool() : c10::IValue::hash(x));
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

struct BoxedHook final : c10::OperatorKernel {
  struct Place : Site {
    std::optional<c10::KernelFunction> decomposition;  // torch's, if the hook stands in its place
    std::optional<at::ScalarType> only_dtype;
  };
  const Place site_;

  explicit BoxedHook(const Place& site) : site_(site) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const Place site = site_;
    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (Tensors results = serve(site, keys, arguments); !results.empty()) {
      torch::jit::drop(*stack, arguments.size());
      for (Tensor& result : results) stack->push_back(std::move(result));
    } else if (site.decomposition) {
      site.decomposition->callBoxed(op, keys, stack);
    } else {
      op.redispatchBoxed(keys & kBelowHook, stack);
    }
  }

  // No results if they are for torch to compute.
  static Tensors serve(const Place& site, DispatchKeySet keys, Arguments arguments) {
    Tensors results;
    Decided decision = decide(site, keys, arguments, false);
    while (decision && decision->plan) {
      if (run_planned(*decision, arguments, results) != Outcome::kNoMemory) return results;
      decision = decide(site, keys, arguments, true);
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

  static Decided decide(const Place& site, DispatchKeySet keys, Arguments arguments, bool no_memory) {
    const DispatchKeySet below = (keys & c10::after_ADInplaceOrView_keyset).remove(DispatchKey::BackendSelect);
    const DispatchKey backend = below.highestPriorityTypeId();  // or that of a subclass, a mode or a transform
    const Tensor& first = arguments[0].toTensor();
    if (!site.takes(backend) || !first.defined()) return nullptr;
    if (site.only_dtype && first.scalar_type() != site.only_dtype) return nullptr;
    const auto is_dual = [](const c10::IValue& x) { return x.isTensor() && x.toTensor()._fw_grad(0).defined(); };
    if (site.decomposition && std::any_of(arguments.begin(), arguments.end(), is_dual)) return nullptr;

    at::Context& context = at::globalContext();
    const int64_t kernel = site.decomposition ? 0 : identity_of(kernel_below(site, below));
    Key key;
    const uint64_t modes = context._deterministic_algorithms << 1 | c10::GradMode::is_enabled();
    key.add(site.block << 16 | modes << 14 | site.index);
    key.add(site.decomposition ? backend_switches(context) : kernel);
    key.add(first.is_cuda() ? is_capturing(first.get_device()) : at::get_num_threads());
    for (const c10::IValue& x : arguments) add(key, x);
    return remembered(key, no_memory, [&] {
      static const auto python = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::decide_boxed", "");
      return ask(python, {site.index, kernel, false, no_memory}, arguments).toIntVector();
    });
  }
};

}  // namespace hook
}  // namespace
}  // namespace gemmsmith
