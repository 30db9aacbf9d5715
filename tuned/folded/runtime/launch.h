// Carries out a launch as kernel.py would. decisions.py has the same structures, and says what their fields mean.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Dtype.h>

#include "../include/call.h"

// From torch/csrc/autograd/python_variable.h, which would take half as long again to compile. `unpack` is checked.
PyObject* THPVariable_Wrap(const at::TensorBase&);
extern PyObject *THPVariableClass, *ParameterClass;
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace {

namespace py = pybind11;
using at::Tensor;
using Sizes = std::vector<int64_t>;
using Tensors = c10::SmallVector<Tensor, 3 + MOST_OPERANDS>;  // A, B, the bias and the epilogue's operands
using Entry = const char* (*)(const Call*);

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
  T* address() const {
    return reinterpret_cast<T*>(value.cast<uintptr_t>());
  }
  template <typename T>
  std::optional<T> optional() const {
    return value.is_none() ? std::nullopt : std::optional<T>(std::in_place, *this);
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

int misalignment(const Tensor& x) { return reinterpret_cast<uintptr_t>(x.const_data_ptr()) % ALIGNMENT_BYTES; }

// Where the kernels of one device get their memory and their stream.
struct Place {
  c10::Device device;
  c10::Allocator* allocator;  // it may be plugged in
  int32_t (*find_stream)(int32_t device, void** stream);

  Place(const Field& x)
      : device(unpack(x["example"].value).device()),
        allocator(unpack(x["example"].value).storage().allocator()),
        find_stream(x["find_stream"].address<int32_t(int32_t, void**)>()) {}

  Tensor empty(c10::IntArrayRef sizes, at::ScalarType dtype, c10::IntArrayRef strides = {}) const {
    const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    return strides.empty() ? at::detail::empty_generic(sizes, allocator, keys, dtype, {})
                           : at::detail::empty_strided_generic(sizes, strides, allocator, keys, dtype);
  }

  void set_stream(Call& call) const {
    TORCH_CHECK(!find_stream || !find_stream(call.device, &call.stream), "there is no current stream");
  }
};

struct Copy {
  bool needed, shared;
  Sizes strides;
  at::ScalarType dtype;

  Copy(const Field& x)
      : needed(x["needed"]), shared(x["shared"]), strides(x["strides"].list<int64_t>()), dtype(x["dtype"]) {}

  Tensor of(const Tensor& given, const Place& place) const {
    const Tensor x = shared ? given.select(0, 0) : given;
    return place.empty(x.sizes(), dtype, strides).copy_(x);
  }
};

struct Results {
  Tensor c, sums;
};

struct Launch {
  py::object name, lend;
  Place place;
  Entry entry;
  Call call;
  int64_t workspace_bytes;
  bool swapped, mirrored;
  std::vector<Copy> copies;
  Sizes shape, strides, sums_shape;
  at::ScalarType written_dtype, dtype;

  Launch(const Field& x)
      : name(x["name"].value),
        lend(x["lend"].value),
        place(x["place"]),
        entry(x["entry"].address<const char*(const Call*)>()),
        call(*reinterpret_cast<const Call*>(PyBytes_AsString(x["call"].value.ptr()))),
        workspace_bytes(x["workspace_bytes"]),
        swapped(x["swapped"]),
        mirrored(x["mirrored"]),
        copies(x["copies"].list<Copy>()),
        shape(x["shape"].list<int64_t>()),
        strides(x["strides"].list<int64_t>()),
        sums_shape(x["sums_shape"].list<int64_t>()),
        written_dtype(x["written_dtype"]),
        dtype(x["dtype"]) {}

  // Needs no GIL. Copies and workspace are freed on return: torch reuses their memory only behind this stream's work.
  Results operator()(c10::ArrayRef<Tensor> x) const {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::DeviceGuard on_device(place.device);
    Tensors copied;
    void* places[3 + MOST_OPERANDS] = {};
    for (size_t i = 0; i < x.size(); ++i) {
      if (!x[i].defined()) continue;
      const Tensor& read = copies[i].needed ? copied.emplace_back(copies[i].of(x[i], place)) : x[i];
      places[i] = const_cast<void*>(read.const_data_ptr());
    }
    Results made{place.empty(shape, written_dtype, strides)};
    if (!sums_shape.empty()) made.sums = place.empty(sums_shape, written_dtype);
    const c10::DataPtr workspace = workspace_bytes ? place.allocator->allocate(workspace_bytes) : c10::DataPtr();

    Call filled = call;
    filled.a = places[swapped], filled.b = places[!swapped], filled.bias = places[2], filled.operands = places + 3;
    if (call.b_odd) filled.b_odd = places[x.size() - 1];
    filled.c = made.c.mutable_data_ptr(), filled.workspace = workspace.get();
    filled.sums = made.sums.defined() ? made.sums.mutable_data_ptr() : nullptr;
    filled.symmetric = mirrored && x[0].const_data_ptr() == x[1].const_data_ptr();
    place.set_stream(filled);
    lend.is_none() ? queue(filled) : queue_on_loan(filled, x[0], x[1]);
    if (dtype == written_dtype) return made;
    return {made.c.to(dtype), made.sums.defined() ? made.sums.to(dtype) : Tensor()};
  }

  void queue(const Call& filled) const {
    const char* failure = entry(&filled);
    TORCH_CHECK(!failure, "a matmul kernel could not be launched: ", failure);
  }

  // With the packed weights of runtime/packed.py.
  void queue_on_loan(Call& filled, const Tensor& a, const Tensor& b) const {
    const WithGil gil;
    const py::object loans = lend(reinterpret_cast<uintptr_t>(&filled), wrap(a), wrap(b));
    {
      const py::gil_scoped_release no_gil;
      queue(filled);
    }
    for (const py::handle loan : loans) loan.attr("filled") = true;
  }
};

// Adds to a module's `launches` as it goes out of scope, so that a backward node takes the GIL once.
struct Tally {
  const py::handle kernels;
  c10::SmallVector<py::handle, 3> names;

  ~Tally() {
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

}  // namespace
