// Turns Python tensor objects into Views.
#pragma once

#include <algorithm>
#include <cstring>
#include <iterator>
#include <optional>
#include <tuple>

#include "bindings/dlpack.h"
#include "bindings/python.h"

namespace optext {

inline void read_shape(PyObject* list, View& view) {
  int64_t extents[16];  // Paddle has at most 9 axes
  const Py_ssize_t rank = std::min<Py_ssize_t>(PyList_Size(list), std::size(extents));
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    extents[axis] = PyLong_AsLongLong(PyList_GetItem(list, axis));
  }
  if (PyErr_Occurred()) throw PythonError{};
  view.set_shape(extents, rank);
}

// What was found in one role of one update at the last step. It starts as zeros.
struct Seen {
  View view;
  long element_size, dtype;  // as Paddle numbers it
  uintptr_t shape;           // where DLPack had it
};

// After a backward pass no tensor is in cache, and waiting for each is much of a step on small
// ones. A tensor's description lies around its shape. Nothing is read, so a stale address does no
// harm. Unless it is inlined, GCC drops a function that only prefetches.
__attribute__((always_inline)) inline void prefetch(PyObject* tensor, const Seen& seen) {
  auto fetch = [](uintptr_t base, int line) __attribute__((always_inline)) {
    __builtin_prefetch(reinterpret_cast<void*>(base + 64 * line));
  };
  for (int line : {0, 1}) fetch(reinterpret_cast<uintptr_t>(tensor), line);
  for (int line : {-1, 0, 1, 2, 3}) fetch(seen.shape, line);
}

// Reads a dense tensor through its methods, for Paddle before 3.3. There, asking for its place or
// dtype costs as much as all the rest. So while address and layout stay as they were, the place is
// taken to be the same, and so is the dtype of state, which nobody but the optimizer converts.
class MethodReader {
 public:
  explicit MethodReader(PyObject* sample)
      : is_initialized_(sample, "_is_initialized"),
        is_contiguous_(sample, "is_contiguous"),
        data_ptr_(sample, "data_ptr"),
        element_size_(sample, "element_size") {}

  template <class Describe>
  View read(PyObject* tensor, bool is_state, Seen& seen, Describe describe) const {
    if (!is_initialized_.holds_for(tensor) || !is_contiguous_.holds_for(tensor)) return describe();
    Seen now{};
    now.view.data = PyLong_AsVoidPtr(data_ptr_(tensor).get());
    if (is_state) {
      now.element_size = PyLong_AsLong(element_size_(tensor).get());
    } else {
      now.dtype = PyLong_AsLong(own(PyObject_GetAttr(tensor, dtype_.get())).get());
    }
    read_shape(own(PyObject_GetAttr(tensor, shape_.get())).get(), now.view);
    if (!now.view.data || facts(now) != facts(seen)) {
      now.view = describe();
      seen = now;
    }
    return seen.view;
  }

 private:
  static std::tuple<void*, int64_t, uint64_t, long, long> facts(const Seen& of) {
    return {of.view.data, of.view.size, of.view.shape_hash, of.element_size, of.dtype};
  }

  Method is_initialized_, is_contiguous_, data_ptr_, element_size_;
  Owned dtype_ = name_of("dtype"), shape_ = name_of("shape");
};

// `describe(tensor)` returns (address, dtype, shape, contiguous, memory, device), for anything.
// Where the tensor type offers DLPack's exchange table in `capsule`, the same facts come from C at
// a tenth of the cost. `sample` is any tensor.
class Viewer {
 public:
  Viewer(PyObject* describe, PyObject* capsule, bool is_paddle, PyObject* sample)
      : describe_(describe), tensor_type_(Py_TYPE(sample)) {
    if (PyCapsule_IsValid(capsule, kCapsuleName)) {
      const auto* api =
          static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, kCapsuleName));
      if (api->major == 1) borrow_ = api->borrow;
    }
    const Owned size =
        own(PyObject_GetAttrString(reinterpret_cast<PyObject*>(tensor_type_), "__basicsize__"));
    members_ =
        std::min(kMostMembers, (PyLong_AsSize_t(size.get()) - sizeof(PyObject)) / sizeof(void*));
    if (is_paddle) is_dense_.emplace(sample, "is_dense");
    if (is_paddle && !borrow_) reader_.emplace(sample);
  }

  View operator()(PyObject* tensor, Seen* seen = nullptr, bool is_state = false) const {
    if (tensor == Py_None) return {};
    // Paddle crashes when asked for DLPack of a tensor that is not dense.
    if (!PyObject_TypeCheck(tensor, tensor_type_) || (is_dense_ && !is_dense_->holds_for(tensor))) {
      return described(tensor);
    }
    if (reader_ && seen)
      return reader_->read(tensor, is_state, *seen, [&] { return described(tensor); });
    dlpack::Tensor facts;
    if (borrow_ && borrow_(tensor, &facts) == 0) {
      if (seen) seen->shape = reinterpret_cast<uintptr_t>(facts.shape);
      return dlpack::view_of(facts);
    }
    PyErr_Clear();  // it fails for a tensor without storage, for one
    return described(tensor);
  }

  // Paddle copies a tensor's handle to describe it, which touches all that the handle points to.
  // So the object's first words are fetched as addresses. One that is none does no harm.
  __attribute__((always_inline)) void prefetch_members(PyObject* tensor) const {
    if (!PyObject_TypeCheck(tensor, tensor_type_)) return;
    for (size_t i = 0; i < members_; ++i) {
      void* address;
      std::memcpy(&address, reinterpret_cast<char*>(tensor + 1) + i * sizeof address,
                  sizeof address);
      __builtin_prefetch(address);
    }
  }

 private:
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";
  static constexpr size_t kMostMembers = 5;  // two shared pointers and the name

  View described(PyObject* tensor) const {
    const Owned facts = own(PyObject_CallFunctionObjArgs(describe_, tensor, nullptr));
    unsigned long long address;
    int dtype, contiguous, memory, device;
    PyObject* shape;
    if (!PyArg_ParseTuple(facts.get(), "KiO!pii", &address, &dtype, &PyList_Type, &shape,
                          &contiguous, &memory, &device)) {
      throw PythonError{};
    }
    View view;
    view.data = reinterpret_cast<void*>(static_cast<uintptr_t>(address));
    read_shape(shape, view);
    const bool known = dtype > int(Dtype::kAbsent) && dtype < int(Dtype::kOther);
    view.dtype = known ? static_cast<Dtype>(dtype) : Dtype::kOther;
    view.memory = static_cast<Memory>(memory);
    view.device = device;
    view.contiguous = contiguous;
    return view;
  }

  PyObject* describe_;
  PyTypeObject* tensor_type_;
  size_t members_;
  std::optional<Method> is_dense_;
  std::optional<MethodReader> reader_;
  int (*borrow_)(void*, dlpack::Tensor*) = nullptr;
};

}  // namespace optext
