// Passes tensors and structures between Python and C++.
#pragma once
#include <Python.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Dtype.h>

#include "plan.h"

// From torch/csrc/autograd/python_variable.h, which would take half as long again to compile. `unpack` is checked.
PyObject* THPVariable_Wrap(const at::TensorBase&);
extern PyObject *THPVariableClass, *ParameterClass;
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace gemmsmith {
namespace {

namespace py = pybind11;

const Tensor& unpack(py::handle x) { return *reinterpret_cast<const Tensor*>(x.ptr() + 1); }

py::object wrap(const Tensor& x) {
  PyObject* wrapped = THPVariable_Wrap(x);  // None if it is undefined
  if (!wrapped) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(wrapped);
}

py::tuple wrap_all(c10::ArrayRef<Tensor> tensors) {
  py::tuple all(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) all[i] = wrap(tensors[i]);
  return all;
}

// The fields of a Python structure, each as the type that it is asked for.
struct Field {
  py::object value;

  Field operator[](const char* name) const { return {value.attr(name)}; }
  operator int64_t() const { return value.cast<int64_t>(); }
  operator bool() const { return value.cast<bool>(); }
  operator at::ScalarType() const { return reinterpret_cast<THPDtype*>(value.ptr())->scalar_type; }

  template <typename T>
  std::optional<T> optional() const {
    if (value.is_none()) return std::nullopt;
    T found = *this;
    return found;
  }
  template <typename T>
  std::vector<T> list() const {
    std::vector<T> all;
    for (const py::handle item : value) all.push_back(Field{py::reinterpret_borrow<py::object>(item)});
    return all;
  }
};

// Cheaper than pybind11's, and like it may be nested.
struct WithGil {
  const PyGILState_STATE state = PyGILState_Ensure();
  ~WithGil() { PyGILState_Release(state); }
};

}  // namespace
}  // namespace gemmsmith
