// A module's calls, with an autograd node of their own. Python keeps all that is unusual.
#pragma once
#include <ATen/record_function.h>
#include <Python.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "gradients.h"

namespace gemmsmith {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

class Backward : public autograd::Node {
 public:
  const std::shared_ptr<const Gradients> gradients;
  c10::SmallVector<autograd::SavedVariable, 3> saved;

  Backward(std::shared_ptr<const Gradients> gradients, autograd::edge_list&& edges)
      : Node(std::move(edges)), gradients(std::move(gradients)) {}

  std::string name() const override { return gradients->name; }

  variable_list apply(variable_list&& grads) override { return (*gradients)(grads, unpacked(), asked()); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& one : saved) one.reset_data();
  }

  // For compiled autograd, which calls the gradients unread.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(gradients->number), args.collect(asked());
    for (size_t i = 0; i < saved.size(); ++i) args.collect(saved[i], i == kKept);
  }

  variable_list apply_with_saved(const variable_list& grads, compiled::SwapSavedVariables& swap) override {
    const auto function = [of = gradients, asked = asked()](const variable_list& grads, const auto& given) {
      const auto saved = compiled::PackedArgs(given).template unpack<variable_list>();
      return (*of)(grads, Tensors(saved.begin(), saved.end()), asked);
    };
    for (auto& one : saved) swap.before(one);
    const Tensors proxies = unpacked();
    compiled::PackedArgs packed;
    packed.pack(variable_list(proxies.begin(), proxies.end()));
    const auto arguments = std::move(packed).vec();
    const auto outputs = compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
        compiled::get_input_metadata(next_edges()));
    const auto& compiler = compiled::getPyCompilerInterface();
    PyObject* graph = swap.get_py_compiler();
    const std::string bound = compiler->bind_function(graph, name(), function, {arguments[0].type()},
                                                      /*is_custom_function=*/true, /*is_traceable=*/false);
    variable_list results = compiler->call_function(graph, "apply_functional", bound, grads, arguments, outputs);
    for (auto& one : saved) swap.after(one);
    return results;
  }

 private:
  Tensors unpacked() {
    const std::lock_guard lock(mutex_);
    Tensors all;
    for (size_t i = 0; i < saved.size(); ++i) all.push_back(i == kKept ? saved[i].unpack(getptr()) : saved[i].unpack());
    return all;
  }

  Asked asked() const {
    Asked bits = 0;
    for (size_t i = 0; i < num_outputs(); ++i) bits |= task_should_compute_output(i) << i;
    return bits;
  }
};

// torch's releases differ in how they hold a node.
template <typename T, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>)
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  else
    return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...), [](T* node) { deleteNode(node); });
}

// Saves in the order that Python does, since checkpointing may run one path first and the other again.
void record(const std::shared_ptr<const Gradients>& gradients, const Tensors& x, const Tensors& results) {
  autograd::edge_list edges;
  edges.reserve(x.size());
  for (const Tensor& one : x) edges.push_back(one.defined() ? autograd::impl::gradient_edge(one) : autograd::Edge());
  const auto node = make_node<Backward>(gradients, std::move(edges));
  for (const Tensor& one : results) autograd::impl::set_gradient_edge(one, {node, node->add_input_metadata(one)});
  node->saved.resize(gradients->saves.size());
  for (size_t i = 0; i < node->saved.size(); ++i) {
    if (gradients->saves[i]) node->saved[i] = autograd::SavedVariable(i == kKept ? results.back() : x[i], i == kKept);
  }
}

// The result, or None if Python must compute it.
PyObject* call(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) try {
  if (count < 2) Py_RETURN_NONE;
  Tensors x(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(arguments[i]));
    if (type == THPVariableClass || type == ParameterClass) x[i] = unpack(arguments[i]);
    else if (arguments[i] != Py_None || i != 2) Py_RETURN_NONE;
  }
  Shortcut& shortcut = Shortcut::in(capsule);
  const auto decision = are_ordinary(x) ? shortcut.find(x) : nullptr;
  if (!decision) Py_RETURN_NONE;

  Tensors results;
  {
    RECORD_FUNCTION("TunedMatmul", c10::ArrayRef<const c10::IValue>());
    LaunchCounter counter{shortcut.kernels};
    for (size_t i = 0; i < decision->views.size(); ++i) decision->views[i].apply(x[i]);
    const py::gil_scoped_release no_gil;
    results = decision->run(x, counter);
  }
  if (decision->gradients) record(decision->gradients, x, results);
  return THPVariable_Wrap(results[0]);
} catch (const std::exception&) {
  torch::translate_exception_to_python(std::current_exception());
  return nullptr;
}

}  // namespace

// What Python can compare with the tensor's `_cdata`.
extern "C" const void* gemmsmith_unpacked(PyObject* tensor) { return unpack(tensor).unsafeGetTensorImpl(); }

// A function of tensors, which asks `decide` about each kind of call, and counts in the `launches` of `kernels`.
extern "C" PyObject* gemmsmith_shortcut(PyObject* decide, PyObject* kernels) {
  static PyMethodDef method = {"shortcut", reinterpret_cast<PyCFunction>(call), METH_FASTCALL};
  const auto borrow = [](PyObject* x) { return py::reinterpret_borrow<py::object>(x); };
  const py::capsule owner(new Shortcut(borrow(decide), borrow(kernels)),
                          +[](PyObject* capsule) { delete &Shortcut::in(capsule); });
  return PyCFunction_New(&method, owner.ptr());
}

}  // namespace gemmsmith
