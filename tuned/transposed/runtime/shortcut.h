// Remembers what Python has decided about each kind of call to one function.
#pragma once
#include <ATen/Parallel.h>

#include <mutex>
#include <unordered_map>

#include "launch.h"

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

bool is_within(DispatchKeySet keys, DispatchKeySet allowed) { return !(keys.raw_repr() & ~allowed.raw_repr()); }

// Whether no dispatch mode, transform or tracer is active, and all have memory that holds their values and no tangent.
bool are_ordinary(c10::ArrayRef<Tensor> tensors) {
  constexpr DispatchKeySet kOrdinary({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU,
                                      DispatchKey::AutogradCUDA, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
                                      DispatchKey::ADInplaceOrView, DispatchKey::Conjugate});
  for (const Tensor& x : tensors)
    if (x.defined() && (!is_within(x.key_set(), kOrdinary) || !x.has_storage() || x._fw_grad(0).defined()))
      return false;
  return is_within(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set);
}

// All that a decision may depend on.
struct Key {
  c10::SmallVector<uint64_t, 48> words;
  uint64_t hash = 0;

  explicit Key(c10::ArrayRef<Tensor> tensors) {
    add(c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr());  // which says whether autocast is on
    add(tensors[0].defined() && tensors[0].is_cpu() ? at::get_num_threads() : 0);
    const bool recording = c10::GradMode::is_enabled();
    for (const Tensor& x : tensors) {
      add(x.key_set().raw_repr());
      if (!x.defined()) continue;
      const int flags = misalignment(x) << 1 | (recording && x.requires_grad());
      add(x.dim() << 24 | uint8_t(x.get_device()) << 16 | int(x.scalar_type()) << 8 | flags);
      for (const int64_t size : x.sizes()) add(size);
      for (const int64_t stride : x.strides()) add(stride);
    }
  }

  void add(uint64_t word) {
    words.push_back(word);
    hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15;
  }

  bool operator==(const Key&) const = default;

  struct Hash {
    size_t operator()(const Key& key) const { return key.hash; }
  };
};

struct View {
  bool transposed, reshaped;
  Sizes expanded, shape;

  View(const Field& x)
      : transposed(x["transposed"]),
        reshaped(x["reshaped"]),
        expanded(x["expanded"].list<int64_t>()),
        shape(x["shape"].list<int64_t>()) {}

  // Autograd records these as it would in Python.
  void apply(Tensor& x) const {
    if (transposed) x = x.t();
    if (reshaped) x = (x.sizes() == expanded ? x : x.expand(expanded)).reshape(shape);
  }
};

struct Gradients;
std::shared_ptr<const Gradients> gradients_from(const Field&);

struct Decision {
  std::vector<View> views;
  Launch launch;
  std::shared_ptr<const Gradients> gradients;

  Decision(const Field& x)
      : views(x["views"].list<View>()), launch(x["launch"]), gradients(gradients_from(x["gradients"])) {}
};

// It holds Python's objects, and its last owner may be an autograd node, on any thread.
template <typename T>
std::shared_ptr<const T> shared_from(const Field& x) {
  if (x.value.is_none()) return nullptr;
  return {new T(x), [](const T* held) {
            if (!Py_IsInitialized()) return;
            const WithGil gil;
            delete held;
          }};
}

class Shortcut {
 public:
  const py::object kernels;

  Shortcut(py::object decide, py::object kernels) : kernels(kernels), decide_(decide) {}

  static Shortcut& behind(py::handle function) { return in(PyCFunction_GET_SELF(function.ptr())); }
  static Shortcut& in(PyObject* capsule) { return *static_cast<Shortcut*>(PyCapsule_GetPointer(capsule, nullptr)); }

  // For ordinary tensors. Null leaves the call to Python. The GIL is never waited for with the mutex held.
  std::shared_ptr<const Decision> find(c10::ArrayRef<Tensor> tensors) {
    const Key key(tensors);
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = decisions_.find(key); found != decisions_.end()) return found->second;
    }
    const WithGil gil;
    const auto decision = shared_from<Decision>({decide_(*wrap_all(tensors))});
    decltype(decisions_) forgotten;
    const std::lock_guard lock(mutex_);
    if (decisions_.size() >= MOST_ROUTES) forgotten.swap(decisions_);
    decisions_.emplace(key, decision);
    return decision;
  }

 private:
  const py::object decide_;
  std::mutex mutex_;
  std::unordered_map<Key, std::shared_ptr<const Decision>, Key::Hash> decisions_;
};

}  // namespace
