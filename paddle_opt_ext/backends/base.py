"""What the backends share."""

from __future__ import annotations

import dataclasses
import math

import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..request import (
    FLOAT_DTYPES,
    WEIGHT_DTYPES,
    Batch,
    ClipKind,
    Matrices,
    Refused,
    SettingsColumn,
    Spec,
    Stage,
    Table,
    TensorSum,
)
from . import orthogonal


class Backend:
    # Whether it checks tensors at so little cost that callers may skip their own preparation and
    # wait for a refusal.
    checks_cheaply = False

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._retired: list[Tensor] = []

    def run(self, batch: Batch, place: compat.Place) -> Tensor:
        """Takes the step and returns its sums, or raises Refused and changes nothing."""
        if not self.checks_cheaply:
            check_batch(batch)
        sums = self.buffer("sums", batch.sums_size, batch, place)
        if batch.exchange is None:
            self.run_stages(batch, sums, Stage.MEASURE, Stage.APPLY)
        else:
            for stage in Stage:
                self.run_stages(batch, sums, stage, stage)
                batch.exchange(batch, stage, sums)
        if waves := batch.table.settings.waves(place.is_cpu_place()):
            with paddle.amp.auto_cast(enable=False):
                for wave in waves:
                    self._run_wave(batch, sums, place, *wave)
        return sums

    def _run_wave(
        self,
        batch: Batch,
        all_sums: Tensor,
        place: compat.Place,
        layout: Matrices,
        rows: list[int],
        settings: SettingsColumn,
    ) -> None:
        """Muon's passes for some matrices, which the step has so far only checked and measured."""
        columns = [column and [column[row] for row in rows] for column in batch.table.columns]
        wave = dataclasses.replace(batch, table=Table(columns, settings), exchange=None)
        shared = compat.flat_view(all_sums, 0, batch.index_of(0))
        own = [compat.zeros([wave.sums_size - shared.shape[0]], "float64", all_sums.place)]
        if any(each.clip.kind is ClipKind.NORM for each in settings):
            own[:0] = [
                compat.flat_view(all_sums, at, at + 1)
                for at in map(batch.index_of, [TensorSum.GRAD_SQUARES] * len(rows), rows)
            ]
        sums, size = paddle.concat([shared, *own]), math.prod(layout.shape)

        def run(stage: Stage, directions: Tensor) -> None:
            views = [
                compat.flat_view(directions, i * size, (i + 1) * size) for i in range(len(rows))
            ]
            columns[2 + settings[0].roles.index("direction")] = views
            self.run_stages(dataclasses.replace(wave), sums, stage, stage)

        dtype = settings[0].real
        if dtype == "float32" and not layout.in_float32 and compat.has_bfloat16_matmul(place):
            dtype = "bfloat16"
        run(Stage.NORM, directions := self._scratch(len(rows) * size, dtype, place))
        run(Stage.APPLY, orthogonal.orthogonalized(directions, layout))

    def _scratch(self, size: int, dtype: str, place: compat.Place) -> Tensor:
        """A device's allocator lends it for one step. New pages on the CPU would cost a pass."""
        if not place.is_cpu_place():
            return compat.moved(paddle.empty([size], dtype), place)
        if (name := f"directions in {dtype}") not in self._buffers or self._buffers[name].shape[
            0
        ] < size:
            self._buffers[name] = compat.zeros([size], dtype, place)
        return compat.flat_view(self._buffers[name], 0, size)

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
        return sum(buffer.shape[0] * buffer.element_size() for buffer in self._buffers.values())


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
    offloaded = param.place.is_gpu_place() and tensor.place.is_cuda_pinned_place()
    if not (offloaded or tensor.place._equals(param.place)):
        return "is on another device than the parameter"
    return None
