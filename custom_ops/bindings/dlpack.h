// The parts of DLPack's C ABI (major version 1) that are read here.
#pragma once

#include "core/request.h"

namespace optext::dlpack {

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
  } kKnown[] = {{kFloat, 32, Dtype::kFloat32},   {kInt, 64, Dtype::kInt64},
                {kBfloat, 16, Dtype::kBfloat16}, {kFloat, 16, Dtype::kFloat16},
                {kFloat, 64, Dtype::kFloat64},   {kInt, 8, Dtype::kInt8},
                {kUint, 8, Dtype::kUint8},       {kInt, 16, Dtype::kInt16},
                {kBool, 8, Dtype::kBool},        {kInt, 32, Dtype::kInt32}};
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

}  // namespace optext::dlpack
