// For `gemmsmith.use`: takes calls of torch's operators just before they reach a device's kernel. A call is counted,
// and served or handed on to torch. Matrix products are many and short, so they are launched here. Any other operator
// has a BoxedHook, and its hits run in Python. A tuned module makes no use of this file.
//
// A call that stays with torch may take only some tenths of a microsecond longer, so it reads a few private members.
#pragma once
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/add.h>
#include <torch/library.h>

#include <bit>
#include <chrono>

#include "memo.h"
#include "plan.h"

namespace gemmsmith {
namespace {
namespace hook {

using at::Scalar;
using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kBelowHook(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

// An operator's arguments. ops/matmul/serving/sites.py has the same names, and serving/sites.py the last.
enum class Form { kPlain, kPlainOut, kAdding, kAddingOut, kAddingInPlace, kTyped, kTypedOut, kOnlyCounted, kBoxed };

struct Site {
  c10::OperatorHandle op;
  int64_t index;  // in Python's table
  int64_t first;  // which argument is A
  uint64_t block;  // which `use` block it stands for
  bool composite, on_cpu, on_cuda;
};

// out = beta * addend + alpha * (a @ b)
struct Operands {
  const Tensor &a, &b;
  const Tensor *addend = nullptr, *out = nullptr;
  const Scalar *beta = nullptr, *alpha = nullptr;
  const at::ScalarType* out_dtype = nullptr;
};

// serving/stats.py has the same structure.
struct Tally {
  int64_t calls, refused;
  const char* refusal;  // why the last launch was refused
};

// serving/native.py writes the words, and serving/server.py says what they mean.
struct Decision {
  Tally* tally;
  int64_t until_ns;
  const char* name;  // for the profiler. Null leaves the call to torch
  int64_t scales = 0, adds = 0, workspace_on_host = 0;
  std::optional<LaunchPlan> plan;

  Decision(Words x) : tally(x.address<Tally>()), until_ns(x), name(x.address<const char>()) {
    if (name && int64_t(x)) scales = x, adds = x, workspace_on_host = x, plan.emplace(x);
  }

  bool has_expired() const {
    return until_ns && std::chrono::steady_clock::now().time_since_epoch() > std::chrono::nanoseconds(until_ns);
  }
};

Memo<Decision>& decisions = *new Memo<Decision>;  // never freed: threads may multiply while the process ends
torch::Library* registrations = nullptr;
thread_local bool inside_product = false;  // torch's bmm may loop over addmm, which must not count again

uint64_t kind_of(const Scalar* scale) {
  if (!scale) return 1;
  if (scale->isComplex()) return 3;
  const double value = scale->toDouble();
  return value == 0 ? 0 : value == 1 ? 1 : 2;
}

uint64_t overlaps(const Operands& x) {
  const bool mirrored = x.a.unsafeGetTensorImpl()->data() == x.b.unsafeGetTensorImpl()->data();
  if (!x.out) return mirrored;
  const auto shares = [&](const Tensor& other) { return other.storage().data() == x.out->storage().data(); };
  const bool in_place = x.addend && x.addend->const_data_ptr() == x.out->const_data_ptr();
  return mirrored | (shares(x.a) || shares(x.b)) << 1 | (x.addend && shares(*x.addend)) << 2 | in_place << 3;
}

// Changes with what torch is set to do with float32. Asking torch takes up to three searches of this map.
template <at::Float32Backend kLibrary>
uint64_t precision_setting(const auto& context) {
  using at::Float32Backend, at::Float32Op;
  if constexpr (requires { context.fp32_precision.at({kLibrary, Float32Op::ALL}); }) {
    static const auto& for_matmul = context.fp32_precision.at({kLibrary, Float32Op::MATMUL});
    static const auto& for_library = context.fp32_precision.at({kLibrary, Float32Op::ALL});
    static const auto& for_all = context.fp32_precision.at({Float32Backend::GENERIC, Float32Op::ALL});
    return uint64_t(for_matmul) << 8 | uint64_t(for_library) << 4 | uint64_t(for_all);
  } else {
    return uint64_t(context.float32Precision(kLibrary, Float32Op::MATMUL));
  }
}

// torch's own, unless a library or the program has registered another.
const c10::KernelFunction& kernel_below(const Site& site, DispatchKeySet below) {
  return site.op.operatorDef_->op.lookup(below);
}

// Null if the call is no product, and torch will say why.
C10_NOINLINE Memo<Decision>::Kept ask_python(const Site& site, const Operands& x, int64_t below, bool no_tf32,
                                             bool no_memory) {
  static const auto ask = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::decide", "");
  const auto optional = [](const auto* value) { return value ? c10::IValue(*value) : c10::IValue(); };
  torch::jit::Stack stack{site.index, below, no_tf32, no_memory, x.a, x.b};
  stack.insert(stack.end(), {optional(x.addend), optional(x.out), optional(x.beta), optional(x.alpha)});
  stack.push_back(optional(x.out_dtype));
  ask.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  const Sizes words = stack[0].toIntVector();
  return words.empty() ? nullptr : std::make_shared<const Decision>(Words{words.data()});
}

// Null if the call is none of our business. `no_memory` says that its launch has just found none.
Memo<Decision>::Kept decide(const Site& site, DispatchKeySet below, const Operands& x, bool no_memory) {
  const DispatchKey backend = below.highestPriorityTypeId();  // or sparse, meta and so on
  const bool cuda = backend == DispatchKey::CUDA;
  if (!(cuda ? site.on_cuda : site.on_cpu && backend == DispatchKey::CPU)) return nullptr;
  static const at::Context& context = at::globalContext();
  const uint64_t precision = cuda ? precision_setting<at::Float32Backend::CUDA>(context)
                                  : precision_setting<at::Float32Backend::MKLDNN>(context);
  const uint64_t threads = cuda ? 0 : at::get_num_threads();
  const bool no_tf32 = precision && at::NoTF32Guard::should_disable_tf32();  // as inside torch.linalg
  const auto kernel = reinterpret_cast<int64_t>(kernel_below(site, below).boxed_kernel_func_.getFunctor());
  const int out_dtype = x.out_dtype ? int(*x.out_dtype) : 0;

  Key key;
  key.add(site.block << 16 | context._deterministic_algorithms << 15 | out_dtype << 8 | site.index);
  key.add(kernel);
  key.add(threads << 32 | precision << 16 | no_tf32 << 8 | overlaps(x) << 4 | kind_of(x.beta) << 2 | kind_of(x.alpha));
  for (const Tensor* one : {&x.a, &x.b, x.addend, x.out})
    if (one) key.add(*one);
  if (no_memory) decisions.clear();  // other kinds of call may have to wait for memory too
  else if (auto found = decisions.find(key); found && !(*found && (*found)->has_expired())) return std::move(*found);
  const auto decision = ask_python(site, x, kernel, no_tf32, no_memory);
  decisions.keep(key, decision);
  return decision;
}

void count(int64_t& calls) { __atomic_fetch_add(&calls, 1, __ATOMIC_RELAXED); }

// The result, or an undefined tensor if the launch was refused or there is `no_memory` for more than the result. Then
// `out` may be partly written, but never where it is the addend, so torch can still do the call.
C10_NOINLINE Tensor run(const Decision& decision, const Operands& x, bool& no_memory) {
  RECORD_FUNCTION(decision.name, c10::ArrayRef<const c10::IValue>{});
  Launch launch(*decision.plan);
  Tensor c = x.out ? *x.out : launch.new_output(0);
  try {
    if (x.out && decision.adds && x.addend->const_data_ptr() == x.out->const_data_ptr()) c = launch.new_output(0);
    auto* on_host = decision.workspace_on_host ? at::globalContext().getPinnedMemoryAllocator(at::kCUDA) : nullptr;
    launch.prepare(std::array{&x.a, &x.b, x.addend}, c, on_host);
  } catch (const c10::Error&) {  // if the cause is another, torch's kernel will meet it too
    if (decision.workspace_on_host) throw;
    no_memory = true;
    return {};
  }
  const char* failure = launch.queue();
  if (decision.workspace_on_host) c10::impl::VirtualGuardImpl(at::kCUDA).getStream(x.a.device()).synchronize();
  if (failure) {
    const bool bits_at_risk = at::globalContext().deterministicAlgorithms() && std::strstr(failure, "out of memory");
    TORCH_CHECK_WITH(OutOfMemoryError, !bits_at_risk, "a kernel could not be launched: ", failure);
    decision.tally->refusal = failure;
    count(decision.tally->refused);
    return {};
  }
  count(decision.tally->calls);

  if (decision.scales) c.mul_(*x.alpha);
  if (!decision.adds) return c;
  Tensor result = x.out ? *x.out : c;
  return at::add_out(result, c, *x.addend, *x.beta);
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
  bool& inside_ = inside_product;
  const bool nested_ = inside_;
};

using In = const Tensor&;
using Scale = const Scalar&;
using Dtype = at::ScalarType;

// A kernel may be unregistered while another thread runs it, so each starts by copying its site.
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

// For any operator. Python decides each hit again, so a key that leaves something out can only cost speed.
struct BoxedHook final : c10::OperatorKernel {
  const Site site_;

  explicit BoxedHook(const Site& site) : site_(site) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    const Site site = site_;
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const auto decision = decide(site, keys, arguments);
    if (decision && decision->name) {
      static const auto serve = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::serve", "");
      const c10::IValue results = ask(serve, {site.index}, arguments);
      if (!results.toListRef().empty()) {
        torch::jit::drop(*stack, arguments.size());
        for (const c10::IValue& result : results.toListRef()) stack->push_back(result.isNone() ? Tensor() : result);
        return;
      }
    } else if (decision) {
      count(decision->tally->calls);
    }
    if (site.composite) op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
    else op.redispatchBoxed(keys & kBelowHook, stack);
  }

  static c10::IValue ask(const c10::OperatorHandle& python, torch::jit::Stack stack, c10::ArrayRef<c10::IValue> given) {
    c10::impl::GenericList arguments(c10::AnyType::get());
    for (const c10::IValue& x : given) arguments.push_back(x);
    stack.push_back(std::move(arguments));
    python.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    return std::move(stack[0]);
  }

  static void add(Key& key, const c10::IValue& x) {
    if (x.isTensor()) key.add(x.toTensor(), x.toTensor().requires_grad());
    else if (x.isList()) for (const c10::IValue& item : x.toListRef()) add(key, item);
    else if (x.isDouble()) key.add(std::bit_cast<uint64_t>(x.toDouble()));
    else key.add(x.isInt() ? x.toInt() : x.isBool() ? x.toBool() : -1);
  }

  static Memo<Decision>::Kept decide(const Site& site, DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) {
    const DispatchKeySet below = (keys & c10::after_ADInplaceOrView_keyset).remove(DispatchKey::BackendSelect);
    const DispatchKey backend = below.highestPriorityTypeId();  // or that of a subclass, a mode, sparse and so on
    if (!(backend == DispatchKey::CUDA ? site.on_cuda : site.on_cpu && backend == DispatchKey::CPU)) return nullptr;
    const auto kernel = reinterpret_cast<int64_t>(kernel_below(site, below).boxed_kernel_func_.getFunctor());
    Key key;
    key.add(site.block << 16 | at::globalContext().deterministicAlgorithms() << 15 | site.index);
    key.add(kernel), key.add(c10::GradMode::is_enabled());
    for (const c10::IValue& x : arguments) add(key, x);
    if (auto found = decisions.find(key); found && !(*found && (*found)->has_expired())) return std::move(*found);
    static const auto python = c10::Dispatcher::singleton().findSchemaOrThrow("gemmsmith_hook::decide_boxed", "");
    const Sizes words = ask(python, {site.index, kernel, false, false}, arguments).toIntVector();
    const auto decision = words.empty() ? nullptr : std::make_shared<const Decision>(Words{words.data()});
    decisions.keep(key, decision);
    return decision;
  }
};

Operands plain(In a, In b) { return {a, b}; }
Operands plain_out(In a, In b, In out) { return {a, b, nullptr, &out}; }
Operands adding(In c, In a, In b, Scale beta, Scale alpha) { return {a, b, &c, nullptr, &beta, &alpha}; }
Operands adding_out(In c, In a, In b, Scale beta, Scale alpha, In out) { return {a, b, &c, &out, &beta, &alpha}; }
Operands adding_in_place(In c, In a, In b, Scale beta, Scale alpha) { return {a, b, &c, &c, &beta, &alpha}; }
Operands typed(In a, In b, const Dtype& dtype) { return {a, b, nullptr, nullptr, nullptr, nullptr, &dtype}; }
Operands typed_out(In a, In b, const Dtype& dtype, In out) { return {a, b, nullptr, &out, nullptr, nullptr, &dtype}; }

template <typename Signature, auto kOperands>
torch::CppFunction unboxed(const Site& site) {
  return torch::CppFunction(Hook<Signature, kOperands>{site});
}

torch::CppFunction kernel_for(Form form, const Site& site) {
  switch (form) {
    case Form::kPlain: return unboxed<Tensor(In, In), plain>(site);
    case Form::kPlainOut: return unboxed<Tensor&(In, In, Tensor&), plain_out>(site);
    case Form::kAdding: return unboxed<Tensor(In, In, In, Scale, Scale), adding>(site);
    case Form::kAddingOut: return unboxed<Tensor&(In, In, In, Scale, Scale, Tensor&), adding_out>(site);
    case Form::kAddingInPlace: return unboxed<Tensor&(Tensor&, In, In, Scale, Scale), adding_in_place>(site);
    case Form::kTyped: return unboxed<Tensor(In, In, Dtype), typed>(site);
    case Form::kTypedOut: return unboxed<Tensor&(In, In, Dtype, Tensor&), typed_out>(site);
    case Form::kOnlyCounted: return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CountingHook>(site));
    default: return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedHook>(site));
  }
}

}  // namespace hook
}  // namespace

// Returns null, or why it failed.
extern "C" const char* hook_install(int block, int index, const char* name, const char* overload, int form, int first,
                                    int composite, int on_cpu, int on_cuda) try {
  using namespace hook;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const Site site{op, index, first, uint64_t(block), composite != 0, on_cpu != 0, on_cuda != 0};
  if (!registrations) registrations = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "gemmsmith", 0);
  const std::string whole_name = c10::toString(op.operator_name());
  for (const DispatchKey key : {DispatchKey::BackendSelect, DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA})
    if (composite || key == DispatchKey::BackendSelect)
      registrations->impl(whole_name.c_str(), torch::dispatch(key, kernel_for(Form(form), site)));
  return nullptr;
} catch (const std::exception& error) {
  static std::string failure;
  return (failure = error.what()).c_str();
}

extern "C" void hook_remove() {
  delete std::exchange(hook::registrations, nullptr);
  hook::decisions.clear();
}

}  // namespace gemmsmith
