"""The fused kernels, called directly through the Python extension."""

from __future__ import annotations

import importlib
from typing import Any

from .. import compat
from ..batch import Batch, Refused, Stage
from .base import Backend

_INTERFACE = 3  # as in bindings/extension.cc

kernels: Any
try:
    kernels, import_error = importlib.import_module("paddle_opt_ext._kernels"), None
    if getattr(kernels, "interface", None) != _INTERFACE:
        raise ImportError("they were built from other sources")
except ImportError as error:
    kernels, import_error = None, error


def stream_of(place: Any) -> int | None:
    memory, device = compat.device_of(place)
    return compat.current_stream(device) if memory == compat.CUDA else None


class Fused(Backend):
    """A backend that ends in the compiled kernels."""

    def is_capturing(self, place: Any) -> bool:
        stream = stream_of(place)
        return stream is not None and kernels.is_capturing(stream)


class Native(Fused):
    checks_cheaply = True

    def __init__(self) -> None:
        super().__init__()
        self._memo = bytearray()  # see bindings/views.h

    def run_stages(self, batch: Batch, sums: Any, first: Stage, last: Stage) -> None:
        place = sums.place
        workspace, has_table = self._buffers.get("workspace"), first is not Stage.MEASURE
        try:
            while needed := kernels.run(
                compat.VIEWER,
                self._memo,
                batch.updates.tensors,
                batch.updates.settings.packed,
                batch.clip_groups,
                sums,
                workspace,
                batch.rate,
                batch.device_rate,
                batch.found_inf,
                batch.loss_scale,
                batch.measure,
                batch.skip_nonfinite,
                first,
                last,
                has_table,
                stream_of(place) or 0,
            ):
                workspace, has_table = self.buffer("workspace", needed, batch, place), False
        except kernels.Refused as refusal:
            raise Refused(*refusal.args) from None
