// Gives the second device the kernels of Paddle's CPU, and the few that the CPU lacks.
// Paddle's own fallback to the CPU copies, so views and in-place ops would not hold.
#include <map>
#include <vector>

#include "device.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace second_device {
namespace {

using phi::DenseTensor;

// Off the host, autograd frees the factor that a gradient does not need. The CPU's kernel asks for
// its address anyway.
void multiply_grad(const phi::DeviceContext& context, const DenseTensor& x, const DenseTensor& y,
                   const DenseTensor& grad, int axis, DenseTensor* dx, DenseTensor* dy);
std::map<phi::DataType, decltype(&multiply_grad)> cpu_multiply_grads;

void multiply_grad(const phi::DeviceContext& context, const DenseTensor& x, const DenseTensor& y,
                   const DenseTensor& grad, int axis, DenseTensor* dx, DenseTensor* dy) {
  const auto with_storage = [&](const DenseTensor& factor) {
    if (factor.capacity() > 0) return factor;
    DenseTensor stand_in;
    context.Alloc(&stand_in.Resize(factor.dims()), grad.dtype());
    return stand_in;
  };
  cpu_multiply_grads.at(grad.dtype())(context, with_storage(x), with_storage(y), grad, axis, dx,
                                      dy);
}

// The CPU's kernel, with `function` in its place in dygraph.
template <class Function>
phi::Kernel wrapped(const phi::Kernel& cpu, Function function) {
  phi::Kernel kernel([cpu](phi::KernelContext* context) { cpu(context); },
                     reinterpret_cast<void*>(function));
  *kernel.mutable_args_def() = cpu.args_def();
  return kernel;
}

phi::Kernel with_multiply_grad(const phi::Kernel& cpu, phi::DataType dtype) {
  cpu_multiply_grads[dtype] = cpu.GetVariadicKernelFn<decltype(&multiply_grad)>();
  return wrapped(cpu, multiply_grad);
}

phi::DataType dtype_of(const DenseTensor& tensor) { return tensor.dtype(); }
phi::DataType dtype_of(const std::vector<const DenseTensor*>& all) { return all[0]->dtype(); }

// The CPU's concat and split make blocking copies, where a GPU's launch one kernel. Those waits
// would be the simulation's own, so they are not counted.
template <class Input, class... Rest>
struct Uncounted {
  static void run(const phi::DeviceContext& context, const Input& input, Rest... rest) {
    const long waits = counters.waits;
    cpu_kernels.at(dtype_of(input))(context, input, rest...);
    counters.waits = waits;
  }

  static phi::Kernel wrap(const phi::Kernel& cpu, phi::DataType dtype) {
    cpu_kernels[dtype] = cpu.GetVariadicKernelFn<decltype(&run)>();
    return wrapped(cpu, run);
  }

  static inline std::map<phi::DataType, decltype(&run)> cpu_kernels;
};
using Concat = Uncounted<std::vector<const DenseTensor*>, const phi::Scalar&, DenseTensor*>;
using Split =
    Uncounted<DenseTensor, const phi::IntArray&, const phi::Scalar&, std::vector<DenseTensor*>>;

// A GPU hands a running sum along the only long axis to Thrust, which waits for the device.
void cumsum(const phi::DeviceContext& context, const DenseTensor& x, const phi::Scalar& axis,
            bool flatten, bool exclusive, bool reverse, DenseTensor* out);
std::map<phi::DataType, decltype(&cumsum)> cpu_cumsums;

void cumsum(const phi::DeviceContext& context, const DenseTensor& x, const phi::Scalar& axis,
            bool flatten, bool exclusive, bool reverse, DenseTensor* out) {
  const int rank = x.dims().size();
  if (flatten || rank == 0 || x.numel() == x.dims()[(axis.to<int>() + rank) % rank]) {
    ++counters.waits;
  }
  cpu_cumsums.at(x.dtype())(context, x, axis, flatten, exclusive, reverse, out);
}

phi::Kernel with_cumsum(const phi::Kernel& cpu, phi::DataType dtype) {
  cpu_cumsums[dtype] = cpu.GetVariadicKernelFn<decltype(&cumsum)>();
  return wrapped(cpu, cumsum);
}

// The CPU cannot add half precision, which accumulating gradients needs. This does not broadcast.
template <class Half>
void add_halves(const phi::DeviceContext& context, const DenseTensor& x, const DenseTensor& y,
                DenseTensor* out) {
  if (x.numel() != y.numel()) die("there is no half-precision add that broadcasts");
  const Half *left = x.data<Half>(), *right = y.data<Half>();
  Half* sum = static_cast<Half*>(context.Alloc(out, x.dtype()));
  for (int64_t i = 0; i < x.numel(); ++i) sum[i] = Half(float(left[i]) + float(right[i]));
}

// Registers `function` as a kernel for `dtype`, with the arguments of the float32 one in `kernels`.
template <class Function>
void supply(phi::KernelKeyMap& kernels, phi::Backend device, phi::DataType dtype,
            Function* function) {
  constexpr auto kLayout = phi::DataLayout::ALL_LAYOUT;
  phi::Kernel kernel([](phi::KernelContext*) { die("this kernel is for dygraph only"); },
                     reinterpret_cast<void*>(function));
  *kernel.mutable_args_def() = kernels.at({device, kLayout, phi::DataType::FLOAT32}).args_def();
  for (auto& input : kernel.mutable_args_def()->input_defs()) input.dtype = dtype;
  kernel.OutputAt(0).dtype = dtype;
  kernels.emplace(phi::KernelKey(device, kLayout, dtype), kernel);
}

phi::Kernel moved_to(phi::Backend device, phi::Kernel kernel) {
  for (auto& input : kernel.mutable_args_def()->input_defs()) {
    if (input.backend == phi::Backend::CPU) input.backend = device;
  }
  for (auto& output : kernel.mutable_args_def()->output_defs()) {
    if (output.backend == phi::Backend::CPU) output.backend = device;
  }
  return kernel;
}

void lend(const std::string& name, phi::KernelKeyMap& kernels, phi::Backend device) {
  std::vector<std::pair<phi::KernelKey, phi::Kernel>> lent;
  for (const auto& [key, cpu_kernel] : kernels) {
    if (key.backend() != phi::Backend::CPU) continue;
    phi::Kernel kernel = moved_to(device, cpu_kernel);
    if (name == "multiply_grad") kernel = with_multiply_grad(kernel, key.dtype());
    if (name == "cumsum") kernel = with_cumsum(kernel, key.dtype());
    if (name == "concat") kernel = Concat::wrap(kernel, key.dtype());
    if (name == "split") kernel = Split::wrap(kernel, key.dtype());
    lent.emplace_back(phi::KernelKey(device, key.layout(), key.dtype()), kernel);
  }
  for (const auto& entry : lent) kernels.insert(entry);
  if (name == "add") {
    supply(kernels, device, phi::DataType::BFLOAT16, add_halves<phi::dtype::bfloat16>);
    supply(kernels, device, phi::DataType::FLOAT16, add_halves<phi::dtype::float16>);
  }
}

}  // namespace
}  // namespace second_device

extern "C" void lend_cpu_kernels() {
  const phi::Backend device = paddle::experimental::StringToBackend("npu");
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    second_device::lend(name, kernels, device);
  }
}
