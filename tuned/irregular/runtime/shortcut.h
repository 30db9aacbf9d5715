// One function of a module: it finds the decision for a call's tensors, and launches it.
// runtime/decisions.py has the same structures, and says what their fields mean.
#pragma once
#include <ATen/Parallel.h>

#include "memo.h"
#include "python.h"

namespace gemmsmith {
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

// Adds to a module's `launches` as it goes out of scope, so that a backward node takes the GIL once.
struct LaunchCounter {
  const py::handle kernels;
  c10::SmallVector<py::handle, 3> names;  // interned, so they outlive their decisions

  ~LaunchCounter() {
    if (names.empty()) return;
    const WithGil gil;
    static PyObject* const attribute = PyUnicode_InternFromString("launches");
    const auto launches = py::reinterpret_steal<py::object>(PyObject_GetAttr(kernels.ptr(), attribute));
    for (const py::handle name : names) {
      PyObject* before = PyDict_GetItem(launches.ptr(), name.ptr());
      PyDict_SetItem(launches.ptr(), name.ptr(), py::int_(before ? PyLong_AsLongLong(before) + 1 : 1).ptr());
    }
  }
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
  py::object name, lend;
  LaunchPlan plan;
  std::optional<at::ScalarType> dtype;
  std::vector<View> views;
  std::shared_ptr<const Gradients> gradients;

  Decision(const Field& x)
      : name(x["name"].value),
        lend(x["lend"].value),
        plan(Words{x["plan"].list<int64_t>().data()}),
        dtype(x["dtype"].optional<at::ScalarType>()),
        views(x["views"].list<View>()),
        gradients(gradients_from(x["gradients"])) {}

  // Returns the plan's outputs. Needs no GIL.
  Tensors run(c10::ArrayRef<Tensor> inputs, LaunchCounter& counter) const {
    Launch launch(plan);
    Tensors outputs;
    for (size_t i = 0; i < plan.outputs.size(); ++i) outputs.push_back(launch.new_output(i));
    launch.prepare(inputs, outputs);
    if (lend.is_none()) {
      check(launch.queue());
    } else {  // with the packed weights of runtime/packed.py
      const WithGil gil;
      const py::object failure = lend(wrap(inputs[0]), wrap(inputs[1]), uintptr_t(launch.parameters()));
      check(failure.is_none() ? nullptr : PyBytes_AsString(failure.ptr()));
    }
    counter.names.push_back(name);
    if (dtype)
      for (Tensor& one : outputs) one = one.to(*dtype);
    return outputs;
  }

  static void check(const char* failure) { TORCH_CHECK(!failure, "a kernel could not be launched: ", failure); }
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

  // For ordinary tensors. Null leaves the call to Python. `bits`, unless it is 0, is a further argument of `decide`.
  std::shared_ptr<const Decision> find(c10::ArrayRef<Tensor> x, uint32_t bits = 0) {
    Key key;
    key.add(c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr());  // which says whether autocast is on
    const uint64_t threads = x[0].is_cpu() ? at::get_num_threads() : 0;
    key.add(threads << 33 | uint64_t(bits) << 1 | (x[1].defined() && x[0].const_data_ptr() == x[1].const_data_ptr()));
    const bool recording = c10::GradMode::is_enabled();
    for (const Tensor& one : x) key.add(one, recording && one.requires_grad());
    if (auto found = decisions_.find(key)) return std::move(*found);

    const WithGil gil;
    const auto decision = shared_from<Decision>({bits ? decide_(*wrap_all(x), bits) : decide_(*wrap_all(x))});
    decisions_.keep(key, decision);
    return decision;
  }

 private:
  const py::object decide_;
  Memo<Decision> decisions_;
};

}  // namespace
}  // namespace gemmsmith
