// For `gemmsmith.use`: takes calls of torch's operators just before they reach a device's kernel. A call is counted,
// and served or handed on to torch. A tuned module makes no use of this file, or of the hooks that it installs.
#pragma once
#include "hook_boxed.h"
#include "hook_product.h"

namespace gemmsmith {
namespace {
namespace hook {

// An operator's arguments. ops/matmul/serving/sites.py has the same names, and serving/sites.py the last.
enum class Form {
  kPlain, kPlainOut, kAdding, kAddingOut, kAddingInPlace, kTyped, kTypedOut, kActivating, kActivatingOut, kOnlyCounted,
  kBoxed
};

// scaled_dot_product_attention and its fused operators, whose calls may be as short as a product's.
using Mask = const std::optional<Tensor>&;
using Factor = std::optional<double>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Attention = Tensor(In, In, In, Mask, double, bool, Factor, bool);
using Efficient = Four(In, In, In, Mask, bool, double, bool, Factor);
using EfficientBackward = Four(In, In, In, In, In, In, In, In, In, double, std::array<bool, 4>, bool, Factor);
using CpuFlash = std::tuple<Tensor, Tensor>(In, In, In, double, bool, Mask, Factor);
using CpuFlashBackward = std::tuple<Tensor, Tensor, Tensor>(In, In, In, In, In, In, double, bool, Mask, Factor);

torch::Library* registrations = nullptr;

torch::CppFunction kernel_for(Form form, const Place& site) {
  switch (form) {
    case Form::kPlain: return unboxed<Tensor(In, In), plain>(site);
    case Form::kPlainOut: return unboxed<Tensor&(In, In, Tensor&), plain_out>(site);
    case Form::kAdding: return unboxed<Tensor(In, In, In, Scale, Scale), adding>(site);
    case Form::kAddingOut: return unboxed<Tensor&(In, In, In, Scale, Scale, Tensor&), adding_out>(site);
    case Form::kAddingInPlace: return unboxed<Tensor&(Tensor&, In, In, Scale, Scale), adding_in_place>(site);
    case Form::kTyped: return unboxed<Tensor(In, In, Dtype), typed>(site);
    case Form::kTypedOut: return unboxed<Tensor&(In, In, Dtype, Tensor&), typed_out>(site);
    case Form::kActivating: return unboxed<Tensor(In, In, In, Scale, Scale, bool), activating>(site);
    case Form::kActivatingOut: return unboxed<Tensor&(In, In, In, Scale, Scale, bool, Tensor&), activating_out>(site);
    case Form::kOnlyCounted: return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CountingHook>(site));
    default: return typed_or_boxed<Attention, Efficient, EfficientBackward, CpuFlash, CpuFlashBackward>(site);
  }
}

// For a gated pair, whose decision holds only while its two weights lie apart and near. Python takes any other call.
struct PairHook final : c10::OperatorKernel {
  BoxedHook hook_;
  const int64_t even_, odd_, most_gap_;

  PairHook(const Place& site, const int64_t* pair) : hook_(site), even_(pair[0]), odd_(pair[1]), most_gap_(pair[2]) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const auto address = [&](int64_t place) { return intptr_t(arguments[place].unsafeToTensorImpl()->data()); };
    const int64_t gap = arguments[odd_].isTensor() ? std::abs(address(odd_) - address(even_)) : 1;
    if (0 < gap && gap < most_gap_) hook_(op, keys, stack);
    else op.redispatchBoxed(keys & kBelowHook, stack);
  }
};

const char* kept(const std::exception& error) {
  static std::string failure;
  return (failure = error.what()).c_str();
}

}  // namespace hook
}  // namespace

// Returns null, or why it failed. `only_dtype` is negative for a site that sees all.
extern "C" const char* hook_install(int block, int index, const char* name, const char* overload, int form, int first,
                                    int composite, int only_dtype, int on_cpu, int on_cuda) try {
  using namespace hook;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const DispatchKey key = composite ? DispatchKey::CompositeImplicitAutograd : DispatchKey::BackendSelect;
  Place site{{op, index, first, uint64_t(block), on_cpu != 0, on_cuda != 0}};
  if (composite) site.decomposition = op.operatorDef_->op.kernelForDispatchKey(key);
  if (only_dtype >= 0) site.only_dtype = at::ScalarType(only_dtype);
  if (!registrations) registrations = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "gemmsmith", 0);

  struct : c10::WarningHandler {  // torch warns when a kernel takes another's place
    void process(const c10::Warning&) override {}
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard unheard(&quiet);
  registrations->impl(c10::toString(op.operator_name()).c_str(), torch::dispatch(key, kernel_for(Form(form), site)));
  return nullptr;
} catch (const std::exception& error) {
  return hook::kept(error);
}

// For torch.compile: hooks `space::own` for good, as if it were the operator that gets the calls which are left.
// `pair` is null, or the places of a gated pair's weights among the arguments, and how far apart they may lie.
extern "C" const char* hook_install_own(int block, int index, const char* name, const char* overload, int form,
                                        int first, const char* space, const char* own, const int64_t* pair) try {
  using namespace hook;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const Place site{{op, index, first, uint64_t(block), true, true}};
  auto kernel = pair ? torch::CppFunction::makeFromBoxedFunctor(std::make_unique<PairHook>(site, pair))
                     : kernel_for(Form(form), site);
  auto* library = new torch::Library(torch::Library::IMPL, space, std::nullopt, "gemmsmith", 0);
  library->impl(own, torch::dispatch(DispatchKey::BackendSelect, std::move(kernel)));
  return nullptr;
} catch (const std::exception& error) {
  return hook::kept(error);
}

// For this thread. Returns what `hook_resume` takes.
extern "C" int hook_pause() {
  ++hook::comparing_threads;
  return std::exchange(hook::unseen, true);
}

extern "C" void hook_resume(int was_unseen) {
  hook::unseen = was_unseen;
  --hook::comparing_threads;
}

extern "C" void hook_remove() {
  delete std::exchange(hook::registrations, nullptr);
  hook::decisions.clear();
}

}  // namespace gemmsmith
