// Turns Python tensor objects into Views.
#pragma once

#include <Python.h>

#include <memory>
#include <vector>

#include "core/request.h"

namespace optext {

struct PythonError {};  // the Python exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

// The parts of DLPack's C ABI (major version 1) that are read here.
namespace dlpack {

struct Tensor {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*borrow)(void* object, Tensor* out);
};

inline Dtype dtype_of(const Tensor& tensor) {
  enum { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kBool = 6 };
  static constexpr struct {
    int code, bits;
    Dtype dtype;
  } kKnown[] = {
      {kFloat, 32, Dtype::kFloat32}, {kInt, 64, Dtype::kInt64},     {kBfloat, 16, Dtype::kBfloat16},
      {kFloat, 16, Dtype::kFloat16}, {kFloat, 64, Dtype::kFloat64}, {kInt, 8, Dtype::kInt8},
      {kUint, 8, Dtype::kUint8},     {kInt, 16, Dtype::kInt16},     {kBool, 8, Dtype::kBool}};
  for (const auto& known : kKnown) {
    if (tensor.code == known.code && tensor.bits == known.bits) return known.dtype;
  }
  return Dtype::kOther;
}

inline View view_of(const Tensor& tensor) {
  View view;
  view.data = tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  view.set_shape(tensor.shape, tensor.rank);
  view.dtype = dtype_of(tensor);
  view.memory = static_cast<Memory>(tensor.device_type);
  view.device = tensor.device_id;
  view.contiguous = true;
  int64_t dense_stride = 1;
  for (int axis = tensor.rank - 1; tensor.strides && axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != dense_stride) view.contiguous = false;
    dense_stride *= tensor.shape[axis];
  }
  return view;
}

}  // namespace dlpack

// `describe(tensor)` returns (address, dtype, shape, contiguous, memory, device). Where the tensor
// type offers DLPack's exchange table, the same facts come from C at a tenth of the cost; that
// call is only safe on an object for which `is_dense(tensor)` holds.
class Viewer {
 public:
  Viewer(PyObject* describe, PyObject* capsule, PyObject* is_dense)
      : describe_(describe), is_dense_(is_dense) {
    if (!PyCapsule_IsValid(capsule, kCapsuleName)) return;
    const auto* api =
        static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, kCapsuleName));
    if (api->major == 1) borrow_ = api->borrow;
  }

  View operator()(PyObject* tensor) const {
    if (tensor == Py_None) return {};
    if (borrow_) {
      const Owned dense(PyObject_CallFunctionObjArgs(is_dense_, tensor, nullptr));
      dlpack::Tensor borrowed;
      if (dense.get() == Py_True && borrow_(tensor, &borrowed) == 0) {
        return dlpack::view_of(borrowed);
      }
      PyErr_Clear();
    }
    return described(tensor);
  }

 private:
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";

  View described(PyObject* tensor) const {
    const Owned facts = own(PyObject_CallFunctionObjArgs(describe_, tensor, nullptr));
    unsigned long long address;
    int dtype, contiguous, memory, device;
    PyObject* shape;
    if (!PyArg_ParseTuple(facts.get(), "KiO!pii", &address, &dtype, &PyList_Type, &shape,
                          &contiguous, &memory, &device)) {
      throw PythonError{};
    }
    std::vector<int64_t> extents(PyList_Size(shape));
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      extents[axis] = PyLong_AsLongLong(PyList_GetItem(shape, axis));
    }
    if (PyErr_Occurred()) throw PythonError{};
    View view;
    view.data = reinterpret_cast<void*>(static_cast<uintptr_t>(address));
    view.set_shape(extents.data(), extents.size());
    const bool known = dtype > int(Dtype::kAbsent) && dtype < int(Dtype::kOther);
    view.dtype = known ? static_cast<Dtype>(dtype) : Dtype::kOther;
    view.memory = static_cast<Memory>(memory);
    view.device = device;
    view.contiguous = contiguous;
    return view;
  }

  PyObject *describe_, *is_dense_;
  int (*borrow_)(void*, dlpack::Tensor*) = nullptr;
};

}  // namespace optext
