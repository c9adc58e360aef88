// The Python extension. It uses only Python's stable ABI and no Paddle header, so that one build
// serves every version of both.
#include <Python.h>

#include <cstring>

#include "bindings/entry.h"
#include "bindings/views.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace optext {
namespace {

PyObject* refused_error;

void fail(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError{};
}

void raise_if_failed(const Outcome& outcome) {
  if (outcome.status == Outcome::kFailed) fail(PyExc_RuntimeError, outcome.message);
  if (outcome.status != Outcome::kRefused) return;
  const long long tensor = outcome.tensor;
  PyErr_SetObject(refused_error, own(Py_BuildValue("(Ls)", tensor, outcome.message)).get());
  throw PythonError{};
}

// `memo` is a bytearray that the caller keeps from step to step.
Seen* seen_in(PyObject* memo, Py_ssize_t count) {
  const Py_ssize_t bytes = count * sizeof(Seen);
  if (PyByteArray_Size(memo) != bytes) {
    if (PyByteArray_Resize(memo, bytes) != 0) throw PythonError{};
    std::memset(PyByteArray_AsString(memo), 0, bytes);
  }
  return reinterpret_cast<Seen*>(PyByteArray_AsString(memo));
}

// `tensors` holds a list for each role, or None if no update has it, and
// `settings` the bytes of each update's Settings.
std::vector<Update> read_updates(PyObject* tensors, PyObject* settings, PyObject* memo,
                                 const Viewer& view) {
  const Py_ssize_t count = PyList_Size(checked(PyList_GetItem(tensors, kParam)));
  if (PyList_Size(tensors) != kRoles ||
      PyBytes_Size(settings) != count * Py_ssize_t{sizeof(Settings)}) {
    fail(PyExc_RuntimeError, "the updates do not have the layout of request.h");
  }
  std::vector<Update> updates(count);
  const char* bytes = PyBytes_AsString(settings);
  for (Py_ssize_t index = 0; index < count; ++index) {
    std::memcpy(&updates[index].settings, bytes + index * sizeof(Settings), sizeof(Settings));
  }
  Seen* seen = seen_in(memo, kRoles * count);
  for (int role = 0; role < kRoles; ++role, seen += count) {
    PyObject* list = checked(PyList_GetItem(tensors, role));
    if (list == Py_None) continue;
    auto tensor = [&](Py_ssize_t index) { return checked(PyList_GetItem(list, index)); };
    for (Py_ssize_t index = 0; index < count; ++index) {
      if (const Py_ssize_t ahead = index + 6; ahead < count) prefetch(tensor(ahead), seen[ahead]);
      if (const Py_ssize_t ahead = index + 3; ahead < count) view.prefetch_members(tensor(ahead));
      updates[index].views[role] = view(tensor(index), seen + index, role > kGrad);
    }
  }
  return updates;
}

PyObject* run(PyObject* arguments) {
  PyObject *describe, *capsule, *memo, *tensors, *settings;
  PyObject *sums, *workspace, *rate, *found_inf, *loss_scale;
  long long clip_groups;
  unsigned long long stream;
  int measure, skip_nonfinite, tracks, has_table, is_paddle;
  Request request{};
  if (!PyArg_ParseTuple(arguments, "(OOp)YO!SLOOdOOOpppiipK", &describe, &capsule, &is_paddle,
                        &memo, &PyList_Type, &tensors, &settings, &clip_groups, &sums, &workspace,
                        &request.rate, &rate, &found_inf, &loss_scale, &measure, &skip_nonfinite,
                        &tracks, &request.first_stage, &request.last_stage, &has_table, &stream)) {
    return nullptr;
  }
  const Viewer view(describe, capsule, is_paddle, sums);
  const std::vector<Update> updates = read_updates(tensors, settings, memo, view);
  request.updates = updates.data();
  request.count = updates.size();
  request.clip_groups = clip_groups;
  request.sums = view(sums);
  request.workspace = view(workspace);
  request.device_rate = view(rate);
  request.found_inf = view(found_inf);
  request.loss_scale = view(loss_scale);
  request.measure = measure;
  request.skip_nonfinite = skip_nonfinite;
  request.tracks = tracks;
  request.has_table = has_table;
  request.stream = reinterpret_cast<void*>(static_cast<uintptr_t>(stream));

  Outcome outcome;
  PyThreadState* thread = PyEval_SaveThread();
  run_request(&request, &outcome);
  PyEval_RestoreThread(thread);

  raise_if_failed(outcome);
  return PyLong_FromLongLong(outcome.workspace_bytes);
}

// The three lists have an entry for each average. A master may be None.
PyObject* average(PyObject* arguments) {
  PyObject *describe, *capsule, *memo, *averages, *tensors, *masters;
  unsigned long long stream;
  int is_paddle, only_check;
  AverageRequest request;
  if (!PyArg_ParseTuple(arguments, "(OOp)YO!O!O!ddpK", &describe, &capsule, &is_paddle, &memo,
                        &PyList_Type, &averages, &PyList_Type, &tensors, &PyList_Type, &masters,
                        &request.factors.keep, &request.factors.take, &only_check, &stream)) {
    return nullptr;
  }
  const Py_ssize_t count = PyList_Size(averages);
  if (PyList_Size(tensors) != count || PyList_Size(masters) != count) {
    fail(PyExc_ValueError, "the lists differ in length");
  }
  if (count == 0) Py_RETURN_NONE;
  const Viewer viewer(describe, capsule, is_paddle, PyList_GetItem(averages, 0));
  Seen* seen = seen_in(memo, 3 * count);
  auto view = [&](PyObject* list, Py_ssize_t index) {
    return viewer(checked(PyList_GetItem(list, index)), seen++);
  };
  request.rows.reserve(count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    request.rows.push_back({view(averages, index), view(tensors, index), view(masters, index)});
  }
  request.stream = reinterpret_cast<void*>(static_cast<uintptr_t>(stream));

  Outcome outcome;
  PyThreadState* thread = PyEval_SaveThread();
  run_average(request, only_check, &outcome);
  PyEval_RestoreThread(thread);
  raise_if_failed(outcome);
  Py_RETURN_NONE;
}

PyObject* entry_point(PyObject*) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(Entry{run_request}));
}

PyObject* instruction_sets(PyObject*) {
  Owned names = own(PyList_New(0));
  for (const std::string& name : cpu::instruction_sets()) {
    if (PyList_Append(names.get(), own(PyUnicode_FromString(name.c_str())).get())) return nullptr;
  }
  return names.release();
}

PyObject* instruction_set(PyObject* arguments) {
  const char* name = nullptr;
  if (!PyArg_ParseTuple(arguments, "|s", &name)) return nullptr;
  if (name && !cpu::use_instruction_set(name)) {
    return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set '%s'", name);
  }
  return PyUnicode_FromString(cpu::instruction_set().c_str());
}

PyObject* threads(PyObject* arguments) {
  int count = 0;
  if (!PyArg_ParseTuple(arguments, "|i", &count)) return nullptr;
  if (count > 0) cpu::set_thread_count(count);
  return PyLong_FromLong(cpu::thread_count());
}

#ifdef OPTEXT_WITH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

PyObject* is_capturing(PyObject* arguments) {
  unsigned long long stream;
  if (!PyArg_ParseTuple(arguments, "K", &stream)) return nullptr;
  if constexpr (kHasCuda) {
    if (cuda::is_capturing(reinterpret_cast<void*>(static_cast<uintptr_t>(stream)))) Py_RETURN_TRUE;
  }
  Py_RETURN_FALSE;
}

PyObject* cuda_obstacle(PyObject* arguments) {
  int device;
  if (!PyArg_ParseTuple(arguments, "i", &device)) return nullptr;
  std::string obstacle = "this build has no CUDA kernels";
  if constexpr (kHasCuda) obstacle = cuda::obstacle(device);
  return PyUnicode_FromString(obstacle.c_str());
}

template <PyObject* (*kFunction)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* arguments) {
  try {
    return kFunction(arguments);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

PyMethodDef methods[] = {
    {"run", guarded<run>, METH_VARARGS,
     "Runs a step and returns 0, or runs nothing and returns the workspace bytes it needs."},
    {"average", guarded<average>, METH_VARARGS, "Moves averages toward their tensors."},
    {"entry_point", guarded<entry_point>, METH_VARARGS, "The address that the op calls."},
    {"instruction_sets", guarded<instruction_sets>, METH_VARARGS, "Those that this CPU runs."},
    {"instruction_set", guarded<instruction_set>, METH_VARARGS, "Gets or sets the one in use."},
    {"threads", guarded<threads>, METH_VARARGS, "Gets or sets the number of threads."},
    {"is_capturing", guarded<is_capturing>, METH_VARARGS, "Whether a stream records a graph."},
    {"cuda_obstacle", guarded<cuda_obstacle>, METH_VARARGS, "Why a GPU cannot run them, or ''."},
    {}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_kernels", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace optext

PyMODINIT_FUNC PyInit__kernels() {
  using namespace optext;
  Owned module(PyModule_Create(&definition));
  refused_error = PyErr_NewException("_kernels.Refused", PyExc_ValueError, nullptr);
  if (!module || !refused_error) return nullptr;
  if (PyObject_SetAttrString(module.get(), "Refused", refused_error) ||
      PyModule_AddStringConstant(module.get(), "interface", OPTEXT_INTERFACE) ||
      PyModule_AddIntConstant(module.get(), "has_cuda", kHasCuda)) {
    return nullptr;
  }
  return module.release();
}
