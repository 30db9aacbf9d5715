// A product's gradients, and a layer's, as runtime/product.py and runtime/layer.py work them out.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

#include "shortcut.h"

namespace gemmsmith {
namespace {

using Asked = uint32_t;  // a bit for each argument
constexpr Asked kForA = 1, kForB = 2, kForBias = 4, kForSums = kForA | kForB | kForBias;

// What is saved lines up with the arguments. The sums or the result are kept in the place of the bias.
constexpr int kKept = 2;

// An activation's derivative that is one operator of torch's.
struct ByOperator {
  c10::OperatorHandle handle;
  bool takes_kept;
  std::vector<c10::IValue> constants;

  ByOperator(const Field& x)
      : handle(c10::Dispatcher::singleton().findSchemaOrThrow(x["name"].value.cast<std::string>().c_str(), "")),
        takes_kept(x["takes_kept"]) {
    for (const py::handle one : x["constants"].value)
      if (PyUnicode_Check(one.ptr())) constants.emplace_back(one.cast<std::string>());
      else if (PyFloat_Check(one.ptr())) constants.emplace_back(one.cast<double>());
      else if (PyBool_Check(one.ptr())) constants.emplace_back(one.cast<bool>());
      else constants.emplace_back(one.cast<int64_t>());
  }

  Tensor operator()(const Tensor& grad, const Tensor& kept) const {
    std::vector<c10::IValue> stack{grad};
    if (takes_kept) stack.emplace_back(kept);
    stack.insert(stack.end(), constants.begin(), constants.end());
    handle.callBoxed(stack);
    return stack[0].toTensor();
  }
};

// A chain's derivative, as in runtime/derivative.py.
struct ByKernel {
  py::object shortcut;
  Sizes same_as;

  ByKernel(const Field& x) : shortcut(x["shortcut"].value), same_as(x["same_as"].list<int64_t>()) {}

  // `given` holds what was kept and then the operands. The gradients, and the bits of `asked`, are in the same order.
  Tensors operator()(const Tensor& grad, c10::ArrayRef<Tensor> given, Asked asked, LaunchCounter& counter) const {
    Asked written = 0;
    for (size_t i = 0; i < given.size(); ++i)
      if (asked >> i & 1 && same_as[i] >= 0) written |= 1 << same_as[i];
    Tensors inputs{grad}, outputs, found(given.size());
    inputs.append(given.begin(), given.end());
    if (written) outputs = Shortcut::behind(shortcut).find(inputs, written)->run(inputs, counter);
    for (size_t i = 0; i < given.size(); ++i)
      if (asked >> i & 1) found[i] = same_as[i] < 0 ? grad : outputs[std::popcount(written % (1 << same_as[i]))];
    return found;
  }
};

struct Gradients {
  static inline std::atomic<uint64_t> count = 0;

  const uint64_t number = count++;
  std::string name;
  py::object in_python, grad_a, grad_b;
  std::vector<bool> saves, differentiable;
  Sizes matrices, a_strides, b_strides;
  bool native;
  std::optional<ByOperator> by_operator;
  std::optional<ByKernel> by_kernel;
  std::vector<Sizes> operand_shapes;
  std::vector<at::ScalarType> operand_dtypes;

  Gradients(const Field& x)
      : name(x["name"].value.cast<std::string>()),
        in_python(x["in_python"].value),
        grad_a(x["grad_a"].value),
        grad_b(x["grad_b"].value),
        saves(x["saves"].list<bool>()),
        differentiable(x["differentiable"].list<bool>()),
        matrices(x["matrices"].list<int64_t>()),
        a_strides(x["a_strides"].list<int64_t>()),
        b_strides(x["b_strides"].list<int64_t>()),
        native(x["native"]),
        by_operator(x["by_operator"].optional<ByOperator>()),
        by_kernel(x["by_kernel"].optional<ByKernel>()),
        operand_dtypes(x["operand_dtypes"].list<at::ScalarType>()) {
    for (const Field& shape : x["operand_shapes"].list<Field>()) operand_shapes.push_back(shape.list<int64_t>());
  }

  // Of the result and, in a second derivative, of the kept sums. Needs no GIL.
  std::vector<Tensor> operator()(c10::ArrayRef<Tensor> grads, Tensors saved, Asked asked) const {
    if (!(asked & kForB)) saved[0].reset();
    if (!(asked & kForA)) saved[1].reset();
    const bool first_order = !c10::GradMode::is_enabled() && (grads.size() == 1 || !grads[1].defined());
    if (!native || !first_order || !are_ordinary(grads) || !are_ordinary(saved) || !are_as_saved(saved))
      return by_python(grads, saved, asked);
    std::vector<Tensor> found(differentiable.size());
    for (size_t i = 0; i < found.size(); ++i) asked &= ~(Asked(!differentiable[i]) << i);
    if (!grads[0].defined() || !asked) return found;

    LaunchCounter counter{Shortcut::behind(grad_a).kernels};
    Tensor grad = as_matrices(grads[0]);
    if (by_operator) grad = (*by_operator)(grad, saved[kKept].defined() ? as_matrices(saved[kKept]) : Tensor());
    if (by_kernel) {
      const Asked of_chain = (asked >> kKept & ~1) | bool(asked & kForSums);
      const Tensors all = (*by_kernel)(grad, c10::ArrayRef<Tensor>(saved).slice(kKept), of_chain, counter);
      for (size_t i = 1; i < all.size(); ++i)
        if (all[i].defined()) found[kKept + i] = all[i].sum_to_size(operand_shapes[i - 1]);
      grad = all[0];
    }
    if (asked & kForBias) found[2] = grad.sum(c10::IntArrayRef(Sizes{0, 1}).slice(0, grad.dim() - 1));
    if (asked & kForA) found[0] = laid_out(multiply(grad_a, {grad, adjoint(saved[1])}, counter), a_strides);
    if (asked & kForB) found[1] = laid_out(multiply(grad_b, {adjoint(saved[0]), grad}, counter), b_strides);
    return found;
  }

  std::vector<Tensor> by_python(c10::ArrayRef<Tensor> grads, const Tensors& saved, Asked asked) const {
    const WithGil gil;
    std::vector<Tensor> found;
    for (const py::handle one : in_python(wrap_all(grads), wrap_all(saved), bool(asked & kForBias)))
      found.push_back(one.is_none() ? Tensor() : unpack(one));
    found.resize(differentiable.size());
    return found;
  }

  // An operand may have been given other data since.
  bool are_as_saved(const Tensors& saved) const {
    for (size_t i = 0; i < operand_shapes.size(); ++i) {
      const Tensor& x = saved[kKept + 1 + i];
      if (x.defined() && (x.sizes() != operand_shapes[i] || x.scalar_type() != operand_dtypes[i])) return false;
    }
    return true;
  }

  Tensor as_matrices(const Tensor& x) const { return x.sizes() == matrices ? x : x.reshape(matrices); }

  static Tensor adjoint(const Tensor& x) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    return x.is_complex() ? x.transpose(-1, -2).conj() : x.transpose(-1, -2);
  }

  static Tensor multiply(py::handle role, c10::ArrayRef<Tensor> operands, LaunchCounter& counter) {
    const auto decision = Shortcut::behind(role).find(operands);
    TORCH_CHECK(decision, "a saved tensor has become empty");
    return decision->run(operands, counter)[0];
  }

  static Tensor laid_out(const Tensor& grad, c10::IntArrayRef strides) {
    if (grad.strides() == strides || std::count(strides.begin(), strides.end(), 0)) return grad;
    return strides[strides.size() - 2] == 1 && strides.back() != 1 ? grad.mT().contiguous().mT() : grad.contiguous();
  }
};

std::shared_ptr<const Gradients> gradients_from(const Field& x) { return shared_from<Gradients>(x); }

}  // namespace
}  // namespace gemmsmith
