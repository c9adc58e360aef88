"""What the backends share: the order of the stages, and the buffers that last between steps."""

from __future__ import annotations

from paddle import Tensor

from ..common.request import Batch, Stage
from ..paddle_api import compat
from .check import check_batch


class Backend:
    # Whether it checks tensors at so little cost that callers may skip their own preparation and
    # wait for a refusal.
    checks_cheaply = False

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._retired: list[Tensor] = []

    def run(self, batch: Batch, place: compat.Place) -> Tensor:
        """Takes the step and returns its sums, or raises Refused and changes nothing.

        Muon's matrices are only checked and measured here. Waves updates them afterwards.
        """
        if not self.checks_cheaply:
            check_batch(batch)
        sums = self.sums_for(batch, place)
        if batch.exchange is None:
            self.run_stages(batch, sums, Stage.MEASURE, Stage.APPLY)
            return sums
        for stage in Stage:
            self.run_stages(batch, sums, stage, stage)
            batch.exchange(batch, stage, sums)
        return sums

    def run_stages(self, batch: Batch, sums: Tensor, first: Stage, last: Stage) -> None:
        """Runs the stages from `first` to `last`, both included."""
        raise NotImplementedError

    def is_capturing(self, place: compat.Place) -> bool:
        """Returns whether work for `place` is being recorded into a CUDA graph."""
        return False

    def sums_for(self, batch: Batch, place: compat.Place) -> Tensor:
        return self.buffer("sums", batch.sums_size, "float64", batch, place)

    def buffer(self, name: str, size: int, dtype: str, batch: Batch, place: compat.Place) -> Tensor:
        """Returns a buffer that is kept from step to step and only ever grows."""
        old = self._buffers.get(name)
        if old is None or old.shape[0] < size or not old.place._equals(place):
            if batch.device_rate is not None:
                self._retired.append(old)  # a captured graph may still use it
            self._buffers[name] = compat.zeros([size], dtype, place)
        return self._buffers[name]

    def buffer_bytes(self) -> int:
        return sum(buffer.shape[0] * buffer.element_size() for buffer in self._buffers.values())
