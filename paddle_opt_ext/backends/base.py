"""What the backends share."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..request import FLOAT_DTYPES, WEIGHT_DTYPES, Batch, Refused, Spec, Stage
from .waves import Waves


class Backend:
    # Whether it checks tensors at so little cost that callers may skip their own preparation and
    # wait for a refusal.
    checks_cheaply = False

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._retired: list[Tensor] = []
        self._waves: Waves | None = None

    def run(self, batch: Batch, place: compat.Place) -> Tensor:
        """Takes the step and returns its sums, or raises Refused and changes nothing."""
        if not self.checks_cheaply:
            check_batch(batch)
        if self._waves is None or self._waves.settings is not batch.table.settings:
            self._waves = Waves(batch.table.settings, place)
        sums = self.buffer("sums", batch.sums_size, batch, place)
        if batch.exchange is None:
            self.run_stages(batch, sums, Stage.MEASURE, Stage.APPLY)
        else:
            for stage in Stage:
                self.run_stages(batch, sums, stage, stage)
                batch.exchange(batch, stage, sums)
        self._waves.run(batch, sums, self.run_stages)
        return sums

    def run_stages(self, batch: Batch, sums: Tensor, first: Stage, last: Stage) -> None:
        raise NotImplementedError

    def is_capturing(self, place: compat.Place) -> bool:
        """Whether work for `place` is being recorded into a CUDA graph."""
        return False

    def buffer(self, name: str, size: int, batch: Batch, place: compat.Place) -> Tensor:
        """A buffer that is kept from step to step and only ever grows."""
        old = self._buffers.get(name)
        if old is None or old.shape[0] < size or not old.place._equals(place):
            if batch.device_rate is not None:
                self._retired.append(old)  # a captured graph may still use it
            dtype = "float64" if name == "sums" else "uint8"
            self._buffers[name] = compat.zeros([size], dtype, place)
        return self._buffers[name]

    def buffer_bytes(self) -> int:
        buffers = {**self._buffers, **(self._waves.buffers if self._waves else {})}
        return sum(buffer.shape[0] * buffer.element_size() for buffer in buffers.values())


def check_batch(batch: Batch) -> None:
    """The kernels' checks of dtype, shape and place, for the backends that go through Paddle."""
    written = []
    for index, update in enumerate(batch.updates):
        param, shape = update.param, list(update.param.shape)
        specs = update.settings.specs(shape)
        specs["param"] = (WEIGHT_DTYPES[update.settings.weights][0], shape)
        tensors = {"param": param, "grad": update.grad, **update.state}
        for role in {**tensors, **specs}:
            if fault := _fault(tensors.get(role), role, specs.get(role), param):
                name = {"param": "parameter", "grad": "gradient"}.get(role, role)
                raise Refused(index, f"the {name} {fault}")
        for role in specs if 0 not in shape else ():
            tensor = tensors[role]
            size = math.prod(tensor.shape) * tensor.element_size()
            written.append((str(tensor.place), tensor.data_ptr(), size, index))
    written.sort()
    for (place, start, size, _), (next_place, next_start, _, index) in zip(written, written[1:]):
        if place == next_place and next_start < start + size:
            raise Refused(index, "it shares memory with another tensor that the step writes")


def _fault(tensor: object, role: str, spec: Spec | None, param: Tensor) -> str | None:
    if role == "grad":
        if not isinstance(tensor, paddle.Tensor) or compat.dtype_name(tensor) not in FLOAT_DTYPES:
            return "is not a dense floating-point tensor"
        spec = (compat.dtype_name(tensor), list(param.shape))
    if spec is None:
        return None if tensor is None else "is present, expected absent"
    dtype, shape = spec
    if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
        return f"is not a dense tensor, expected {dtype}"
    if compat.dtype_name(tensor) != dtype:
        return f"is {compat.dtype_name(tensor)}, expected {dtype}"
    if list(tensor.shape) != shape:
        return f"has shape {list(tensor.shape)}, expected {shape}"
    if 0 in shape or 0 in param.shape:
        return None
    if not compat.has_storage(tensor):
        return "has no dense storage"
    if not tensor.is_contiguous():
        return "is not contiguous"
    offloaded = role != "grad" and tensor.place._equals(compat.offload_place(param.place))
    if not (offloaded or tensor.place._equals(param.place)):
        return "is on another device than the parameter"
    return None
