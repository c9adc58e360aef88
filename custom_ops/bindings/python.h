// References, errors and calls of Python's stable ABI.
#pragma once

#include <Python.h>

#include <memory>

namespace optext {

struct PythonError {};  // the Python exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline PyObject* checked(PyObject* object) {
  if (!object) throw PythonError{};
  return object;
}

inline Owned own(PyObject* object) { return Owned(checked(object)); }

inline Owned name_of(const char* text) { return own(PyUnicode_InternFromString(text)); }

// A method without arguments. Where Paddle has written it in C, it is called without a lookup.
class Method {
 public:
  Method(PyObject* sample, const char* name) : name_(name_of(name)) {
    const Owned method = own(PyObject_GetAttr(sample, name_.get()));
    if (PyCFunction_Check(method.get()) && PyCFunction_GetSelf(method.get()) == sample &&
        PyCFunction_GetFlags(method.get()) == (METH_VARARGS | METH_KEYWORDS)) {
      const auto function = reinterpret_cast<void (*)()>(PyCFunction_GetFunction(method.get()));
      function_ = reinterpret_cast<PyCFunctionWithKeywords>(function);
    }
  }

  Owned operator()(PyObject* self) const {
    return own(function_ ? function_(self, no_arguments_.get(), nullptr)
                         : PyObject_CallMethodObjArgs(self, name_.get(), nullptr));
  }

  bool holds_for(PyObject* self) const { return (*this)(self).get() == Py_True; }

 private:
  Owned name_, no_arguments_ = own(PyTuple_New(0));
  PyCFunctionWithKeywords function_ = nullptr;
};

}  // namespace optext
