// What the hooks of `gemmsmith.use` share: their sites, Python's decisions, and the launch of a hit.
#pragma once
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <chrono>

#include "memo.h"
#include "plan.h"

namespace gemmsmith {
namespace {
namespace hook {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kBelowHook(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

// A kernel may be unregistered while another thread runs it, so each starts by copying its site.
struct Site {
  c10::OperatorHandle op;
  int64_t index;  // in Python's table
  int64_t first;  // which argument of a product is A
  uint64_t block;  // which `use` block it stands for
  bool on_cpu, on_cuda;

  // The others are sparse, meta and so on.
  bool takes(DispatchKey backend) const {
    return backend == DispatchKey::CUDA ? on_cuda : on_cpu && backend == DispatchKey::CPU;
  }
};

// This thread's calls go straight to torch. They are part of a product, as when torch's bmm loops over addmm, or of a
// comparison. A thread_local is slower to read than a global, so other hooks than a product's first look at the count.
thread_local bool unseen = false;
std::atomic<int> comparing_threads = 0;

// serving/stats.py has the same structure.
struct Tally {
  int64_t calls, refused;
  const char* refusal;  // why the last launch was refused
};

// serving/native.py writes the words, and serving/server.py says what they mean.
struct Decision {
  Tally* tally;
  int64_t until_ns;
  const char* name;    // for the profiler. Null leaves the call to torch
  int64_t number = 0;  // by which Python knows a hit that has no plan
  int64_t workspace_on_host = 0;
  Sizes steps;  // around the launch. Each hook says how it reads them
  std::optional<LaunchPlan> plan;

  Decision(Words x) : tally(x.address<Tally>()), until_ns(x), name(x.address<const char>()) {
    if (name && !(number = x)) workspace_on_host = x, steps = x.list<int64_t>(), plan.emplace(x);
  }

  bool has_expired() const {
    return until_ns && std::chrono::steady_clock::now().time_since_epoch() > std::chrono::nanoseconds(until_ns);
  }
};

using Decided = Memo<Decision>::Kept;  // null if the call is none of our business

Memo<Decision>& decisions = *new Memo<Decision>;  // never freed: threads may multiply while the process ends

// `ask` gives Python's words. `no_memory` says that this call's launch has just found none.
C10_ALWAYS_INLINE Decided remembered(const Key& key, bool no_memory, const auto& ask) {
  if (no_memory) decisions.clear();  // other kinds of call may have to wait for memory too
  else if (auto found = decisions.find(key); found && !(*found && (*found)->has_expired())) return std::move(*found);
  const Sizes words = ask();
  const Decided decision = words.empty() ? nullptr : std::make_shared<const Decision>(Words{words.data()});
  decisions.keep(key, decision);
  return decision;
}

// torch's own, unless a library or the program has registered another.
const c10::KernelFunction& kernel_below(const Site& site, DispatchKeySet below) {
  return site.op.operatorDef_->op.lookup(below);
}

int64_t identity_of(const c10::KernelFunction& kernel) {
  return reinterpret_cast<int64_t>(kernel.boxed_kernel_func_.getFunctor());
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

C10_ALWAYS_INLINE uint64_t precision_setting(const at::Context& context, bool cuda) {
  return cuda ? precision_setting<at::Float32Backend::CUDA>(context)
              : precision_setting<at::Float32Backend::MKLDNN>(context);
}

void count(int64_t& calls) { __atomic_fetch_add(&calls, 1, __ATOMIC_RELAXED); }

enum class Outcome { kQueued, kRefused, kNoMemory };

// Counts the call, unless memory is short. `prepare` takes the workspace's allocator, and calls Launch::prepare.
C10_ALWAYS_INLINE Outcome queue(const Decision& decision, Launch& launch, const auto& prepare) {
  try {
    prepare(decision.workspace_on_host ? at::globalContext().getPinnedMemoryAllocator(at::kCUDA) : nullptr);
  } catch (const c10::Error&) {  // if the cause is another, torch's kernel will meet it too
    if (decision.workspace_on_host) throw;
    return Outcome::kNoMemory;
  }
  const char* failure = launch.queue();
  if (decision.workspace_on_host) c10::impl::VirtualGuardImpl(at::kCUDA).getStream(decision.plan->device).synchronize();
  if (failure) {
    TORCH_CHECK(!std::strstr(failure, "an input is partly overwritten"), "a kernel could not be launched: ", failure);
    const bool bits_at_risk = at::globalContext().deterministicAlgorithms() && std::strstr(failure, "out of memory");
    TORCH_CHECK_WITH(OutOfMemoryError, !bits_at_risk, "a kernel could not be launched: ", failure);
    decision.tally->refusal = failure;
  }
  count(failure ? decision.tally->refused : decision.tally->calls);
  return failure ? Outcome::kRefused : Outcome::kQueued;
}

}  // namespace hook
}  // namespace
}  // namespace gemmsmith
