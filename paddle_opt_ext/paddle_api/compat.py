"""Tensors, places and modes."""

from __future__ import annotations

import contextlib
import functools
import math
import typing
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from ..common.request import DTYPE_CODES

core: Any = paddle.base.core
_Function = typing.TypeVar("_Function", bound=Callable[..., Any])
Place = Any  # a core.Place

CPU, CUDA, CUDA_PINNED, OTHER_MEMORY = 1, 2, 3, 0  # as in DLPack

# Paddle 3 has two dtype enums, and which one a tensor reports depends on a flag.
_DTYPE_NAMES = {"fp32": "float32", "fp64": "float64", "fp16": "float16", "bf16": "bfloat16"}
_known_dtypes: dict[tuple[type, int], tuple[str, object]] = {}
_names_by_id: dict[int, str] = {}  # of the dtype objects that the dict above keeps alive


def dtype_name(tensor: Tensor) -> str:
    """Returns the dtype as a string. Asking Paddle for its name would cost 10 µs."""
    dtype = tensor.dtype
    name = _names_by_id.get(id(dtype))
    if name is not None:  # before Paddle 3.3, each access makes a new object
        return name
    key = type(dtype), int(dtype)
    if key not in _known_dtypes:
        name = dtype.name.lower()
        name = _names_by_id[id(dtype)] = _DTYPE_NAMES.get(name, name)
        _known_dtypes[key] = name, dtype
    return _known_dtypes[key][0]


_served_by_cpu_kernels: set[str] = set()


def serve_with_cpu_kernels(device_type: str) -> None:
    """Lets the CPU kernels step the tensors of a custom device whose memory is the host's.

    It is for the simulated device of the tests, where they stand in for the CUDA kernels.
    """
    global VIEWER
    _served_by_cpu_kernels.add(device_type)
    VIEWER = (describe, None, True)  # DLPack would go on calling that memory a device's


def device_of(place: Place) -> tuple[int, int]:
    """Returns a place as (kind of memory, device number)."""
    if place.is_cpu_place():
        return CPU, 0
    if place.is_gpu_place():
        return CUDA, place.gpu_device_id()
    if place.is_cuda_pinned_place():
        return CUDA_PINNED, 0
    if place.is_xpu_place():
        return OTHER_MEMORY, place.xpu_device_id()
    if place.custom_device_type() in _served_by_cpu_kernels:
        # Not the host's number, so that the kernels refuse a mix, as they do on a GPU.
        return CPU, 1 + place.custom_device_id()
    return OTHER_MEMORY, place.custom_device_id()


def describe(tensor: object) -> tuple[int, int, list[int], bool, int, int]:
    """Returns what the kernels need to know of a tensor: see custom_ops/bindings/views.h."""
    if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
        return 0, 0, [], False, OTHER_MEMORY, 0
    code, shape = DTYPE_CODES.get(dtype_name(tensor), 0), tensor.shape
    if not tensor._is_initialized():
        return 0, code, shape, False, OTHER_MEMORY, 0
    return (tensor.data_ptr(), code, shape, tensor.is_contiguous(), *device_of(tensor.place))


VIEWER = (describe, getattr(paddle.Tensor, "__dlpack_c_exchange_api__", None), True)


def has_storage(tensor: Tensor) -> bool:
    """Returns False for a tensor that is lazy, released, or on another rank."""
    if tensor._is_initialized():
        return True
    if tensor.is_dist() and paddle.distributed.get_rank() in tensor.process_mesh.process_ids:
        with contextlib.suppress(NotImplementedError):  # a cleared gradient has no shape
            return 0 in tensor._local_shape  # an empty shard counts
    return 0 in tensor.shape and not (tensor.is_selected_rows() or tensor.is_dist())


def addresses_of(tensor: Tensor) -> tuple[int, int]:
    """Returns where the memory of a contiguous tensor begins and ends."""
    begin = tensor.data_ptr()
    return begin, begin + math.prod(tensor.shape) * tensor.element_size()


def place_of(tensor: Tensor) -> Place:
    """Returns the tensor's place, or the default one for a tensor that has no memory."""
    return tensor.place if tensor._is_initialized() else default_place()


def default_place() -> Place:
    return _general(paddle.framework._current_expected_place())


def _general(special: Place) -> Place:
    place = core.Place()
    place.set_place(special)
    return place


def moved(tensor: Tensor, place: Place) -> Tensor:
    """Returns the tensor itself if it is on `place`, and else a copy there."""
    if tensor.place._equals(place) or 0 in tensor.shape:
        return tensor
    return _blocking_copy(tensor, place)


def _blocking_copy(tensor: Tensor, place: Place) -> Tensor:
    if place.is_cpu_place() and tensor.place.is_cpu_place():  # which a load takes thousands of
        return tensor._copy_to(place, True)
    with _in_stream_order(tensor.place, place):
        return tensor._copy_to(place, True)


@contextlib.contextmanager
def _in_stream_order(source: Place, target: Place) -> Iterator[None]:
    """Surrounds a blocking copy, which on a GPU ignores the stream that `stream_guard` has set.

    It may also return before the GPU has all the data.
    """
    wait_for_gpu(source)
    wait_for_gpu(target)
    yield
    wait_for_gpu(target)


def wait_for_gpu(place: Place) -> None:
    """Waits for all streams of the GPU that may be using memory on `place`, if there is one."""
    if place.is_cuda_pinned_place():
        place = own_gpu()
    if place.is_gpu_place():
        core._device_synchronize(place.gpu_device_id())


def contiguous(tensor: Tensor) -> Tensor:
    """Returns the tensor or a contiguous copy. Paddle's contiguous() would move the original."""
    if tensor.is_contiguous():
        return tensor
    return tensor.transpose(list(range(tensor.ndim))).contiguous()


def copied(tensor: Tensor, place: Place) -> Tensor:
    if 0 in tensor.shape:
        return zeros(list(tensor.shape), dtype_name(tensor), place)
    return _blocking_copy(contiguous(tensor.detach()), place)


def flattened(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor with one axis, in the same memory.

    `reshape` runs a kernel, so it would copy a pinned tensor to the device.
    """
    if tensor.ndim == 1:
        return tensor
    flat = sharing(tensor.get_tensor())
    flat.get_tensor()._set_dims([math.prod(tensor.shape)])
    return flat


def flat_view(flat: Tensor, begin: int, end: int) -> Tensor:
    """Returns a run of the tensor's first axis that shares its memory.

    Indexing shares memory only under some of Paddle's flags. `Tensor._slice` copies a tensor that
    is not on the default place, and leaks a list at each call.
    """
    if end <= begin:
        return zeros([0], dtype_name(flat), place_of(flat))
    return sharing(flat.get_tensor()._slice(begin, end))


def sharing(storage: Any) -> Tensor:
    """Returns a new tensor on that memory. Unlike a `detach()`, it can be emptied by itself."""
    tensor = paddle.Tensor.__new__(paddle.Tensor)  # the constructor is slow, and in 3.3 it leaks
    placeholder(1)._share_buffer_to(tensor)  # which gives it a `get_tensor()`
    tensor.get_tensor()._share_data_with(storage)  # which also takes its dtype, shape and place
    return tensor


@functools.cache
def placeholder(size: int) -> Tensor:
    return zeros([size], "float32", host_place())


def equal_views(tensor: Tensor, count: int) -> list[Tensor]:
    """Returns views of `count` equal parts of the tensor's first axis."""
    if count == 1:
        return [tensor]
    size = tensor.shape[0] // count
    return [flat_view(tensor, part * size, (part + 1) * size) for part in range(count)]


def own_gpu() -> Place:
    return _general(paddle.CUDAPlace(paddle.distributed.ParallelEnv().device_id))


@functools.cache
def host_place() -> Place:
    return _general(paddle.CPUPlace())


def offload_place(place: Place) -> Place:
    """Returns where the offloaded state of a parameter on `place` is kept."""
    return _general(paddle.CUDAPinnedPlace()) if place.is_gpu_place() else host_place()


@functools.cache
def _dtype_named(name: str) -> Any:
    return paddle.zeros([0], name).dtype


def full(shape: list[int], value: float, dtype: str, place: Place) -> Tensor:
    """Returns a tensor that is filled on `place` itself, so the host need not wait for a copy."""
    if place.is_cuda_pinned_place():  # no kernel runs there
        return moved(full(shape, value, dtype, host_place()), place)
    return paddle._C_ops.full(shape, value, _dtype_named(dtype), place)


def zeros(shape: list[int], dtype: str, place: Place) -> Tensor:
    return full(shape, 0, dtype, place)


def scalar_like(like: Tensor, value: float) -> Tensor:
    """Returns an exact scalar of that tensor's dtype and place.

    Paddle's arithmetic with Python numbers rounds them to float32, integers too.
    """
    return full([], value, dtype_name(like), like.place)


def arange(count: int, place: Place) -> Tensor:
    """Returns 0 to count - 1 as int64, without a wait for the device.

    Paddle's own waits, and on a GPU so does `cumsum` along a tensor's only long axis.
    """
    side = math.isqrt(count) + 2
    ones = full([side, side], 1, "int64", place)
    columns = ones.cumsum(1) - ones
    rows = ones.cumsum(0) - ones
    return flat_view(flattened(scaled(rows, side) + columns), 0, count)


def ordered_sum(values: Tensor) -> Tensor:
    """Adds up a vector, on the CPU from first to last. Two rows spare a GPU the wait of one."""
    return paddle.stack([values, values]).cumsum(1)[0, -1]


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Reads a tensor with one wait for its device, where `numpy()` takes two."""
    return moved(tensor, host_place()).numpy()


def item(tensor: Tensor) -> Any:
    """Reads a tensor of one element. Paddle's own `item` and `bool` ignore `stream_guard`."""
    return to_numpy(tensor).item()


def from_numpy(array: ArrayLike, dtype: str | None, place: Place) -> Tensor:
    with _in_stream_order(host_place(), place):
        return paddle.to_tensor(np.asarray(array, dtype), place=place)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if dtype_name(tensor) == dtype else tensor.astype(dtype)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Returns x * factor, with the factor at the precision of x."""
    return x * scalar_like(x, factor)


def long_sum(tensor: Tensor, axis: int | None = None) -> Tensor:
    """Adds up many numbers. Only a GPU is known to add them in a tree, which loses few digits."""
    if not tensor.place.is_gpu_place():
        tensor = cast(tensor, "float64")
    return tensor.sum(axis=axis)


def add_product(c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    """Returns beta c + alpha a b for stacks of matrices. Paddle's own has float32 factors."""
    if hasattr(paddle, "baddbmm") and dtype_name(c) != "float64":  # from 3.1
        return paddle.baddbmm(c, a, b, beta=beta, alpha=alpha)
    times = scaled if dtype_name(c) == "float64" else paddle.scale
    return times(c, beta) + times(paddle.matmul(a, b), alpha)


def has_float16_matmul(place: Place) -> bool:
    """Returns whether `place` has tensor cores, which came with sm_70."""
    return (
        place.is_gpu_place()
        and paddle.device.cuda.get_device_capability(place.gpu_device_id())[0] >= 7
    )


@contextlib.contextmanager
def summing_products_in_float32(place: Place) -> Iterator[None]:
    """Suspends a flag under which cuBLAS adds up in float16, and baddbmm misreads its factors."""
    flag = "FLAGS_gemm_use_half_precision_compute_type"  # which only GPU builds have
    with contextlib.ExitStack() as stack:
        if place.is_gpu_place():
            stack.callback(paddle.set_flags, paddle.get_flags(flag))
            paddle.set_flags({flag: False})
        yield


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copies values into the target's own storage, be it strided or part of a fused buffer."""
    if 0 in target.shape:
        return
    source = source.reshape(target.shape)
    if not target.is_contiguous():
        target.detach()[...] = source
    elif source.place._equals(target.place):  # the stream keeps the order, with no wait
        target.detach().copy_(source, False)
    else:
        with _in_stream_order(source.place, target.place):
            target.detach().copy_(source, True)


def gradients_of(params: list[Tensor]) -> list[Tensor | None]:
    """Returns each parameter's `main_grad`, or else its `grad`, or else None."""
    grad_of = paddle.Tensor._grad_ivar
    mains = map(getattr, params, repeat("main_grad"), repeat(None))
    return [grad_of(param) if main is None else main for param, main in zip(params, mains)]


def clear_gradients(param: Tensor, set_to_zero: bool) -> None:
    """Zeroes or frees a parameter's `grad` and its `main_grad`."""
    param.clear_gradient(set_to_zero)
    if getattr(param, "main_grad", None) is None:
        return
    if not set_to_zero:
        param.main_grad = None
    elif param.main_grad._is_initialized():
        param.main_grad.detach().zero_()


def sparse_rows(grad: Tensor) -> tuple[np.ndarray, Tensor]:
    """Returns the row numbers of a SelectedRows gradient, which may repeat, and their values."""
    return np.asarray(grad.rows(), "int64"), grad._get_tensor_from_selected_rows()


def as_parameter(tensor: Tensor) -> Tensor:
    param = paddle.base.framework.EagerParamBase(tensor.shape, tensor.dtype)
    param.get_tensor()._share_data_with(tensor.get_tensor())
    return param


def synchronize() -> None:
    if not default_place().is_cpu_place():
        paddle.device.synchronize()


def current_stream(device: int) -> int:
    return core._get_current_stream(device).cuda_stream


def run_custom_op(name: str, *arguments: object) -> object:
    run = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
    return run(name, *arguments)


def in_pir_mode() -> bool:
    return bool(paddle.framework.in_pir_mode())


def in_to_static_mode() -> bool:
    return bool(paddle.base.dygraph.base.in_to_static_mode())


def untraced(function: _Function) -> _Function:
    """Makes `paddle.jit.to_static` end its graph at this function, and run it as it is."""

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        tracer = core.set_eval_frame(None)
        try:
            return function(*arguments, **keywords)
        finally:
            core.set_eval_frame(tracer)

    return typing.cast(_Function, run)


def unscale_in_place(grads: list[Tensor], scale: Tensor) -> Tensor:
    """Divides gradients of one dtype by `scale`, and returns whether any is not finite."""
    return paddle._C_ops.check_finite_and_unscale_(grads, scale)[1]
