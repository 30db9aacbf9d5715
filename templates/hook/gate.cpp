// Stands between torch's dispatcher and the Python hook on one operator. A call that looks like one which the hook has
// left to torch for good is counted here, and goes to torch's kernel without entering Python.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <utility>

namespace {

constexpr size_t kMostBypasses = 4096;

using Looks = c10::SmallVector<int64_t, 32>;

// Tensors by their type, sizes and strides, and addmm's two scales by whether they are 1.
Looks looks_of(c10::ArrayRef<c10::IValue> arguments) {
  Looks looks;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      looks.append({int64_t(tensor.scalar_type()), tensor.get_device(), tensor.dim()});
      looks.append(tensor.sizes().begin(), tensor.sizes().end());
      looks.append(tensor.strides().begin(), tensor.strides().end());
    } else {
      looks.push_back(argument.toScalar().toComplexDouble() == 1.0);
    }
  }
  return looks;
}

// The hook's answer about the call that it is returning from: where to count the likes of it, if anywhere.
thread_local int64_t* answer = nullptr;

class Gate final : public c10::OperatorKernel {
 public:
  explicit Gate(c10::SafeKernelFunction hook) : hook_(std::move(hook)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto alive = c10::intrusive_ptr<Gate>::reclaim_copy(this);  // another thread may end the block meanwhile
    const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    const auto backend = below.highestPriorityTypeId();
    if (backend != c10::DispatchKey::CPU && backend != c10::DispatchKey::CUDA) return op.redispatchBoxed(below, stack);
    const Looks looks = looks_of(torch::jit::last(*stack, op.schema().arguments().size()));
    if (bypasses(looks)) return op.redispatchBoxed(below, stack);
    answer = nullptr;
    hook_.callBoxed(op, keys, stack);
    if (int64_t* count = std::exchange(answer, nullptr)) {
      const std::lock_guard lock(mutex_);
      if (counts_.size() < kMostBypasses) counts_.emplace(looks, count);
    }
  }

 private:
  bool bypasses(const Looks& looks) {
    const std::lock_guard lock(mutex_);
    const auto found = counts_.find(looks);
    if (found != counts_.end()) __atomic_fetch_add(found->second, 1, __ATOMIC_RELAXED);  // gates may share a count
    return found != counts_.end();
  }

  const c10::SafeKernelFunction hook_;
  std::mutex mutex_;
  std::map<Looks, int64_t*> counts_;
};

// One overload on one kind of device. The gate stands for as long as this does.
struct Site {
  const std::string overload;
  const c10::DispatchKey key;
  torch::Library library{torch::Library::IMPL, "aten", key, __FILE__, __LINE__};

  c10::SafeKernelFunction current_kernel() const {
    const c10::OperatorName name = torch::jit::parseName("aten::" + overload);
    return c10::Dispatcher::singleton().findOp(name)->getComputedKernelForDispatchKey(key);
  }
};

}  // namespace

// Before the hook is registered.
extern "C" void* gate_prepare(const char* overload, const char* key) {
  return new Site{overload, c10::parseDispatchKey(key)};
}

// After it is.
extern "C" void gate_install(void* prepared) {
  Site& site = *static_cast<Site*>(prepared);
  auto gate = std::make_unique<Gate>(site.current_kernel());
  site.library.impl(site.overload.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(gate)));
}

extern "C" void gate_remove(void* prepared) { delete static_cast<Site*>(prepared); }

// The hook's last act in a call. `count` must outlive the gate.
extern "C" void gate_bypass(int64_t* count) { answer = count; }
