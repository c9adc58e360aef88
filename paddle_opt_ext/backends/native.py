"""The fused kernels, called directly through the Python extension."""

from __future__ import annotations

import hashlib
import importlib
from pathlib import Path
from typing import Any

from paddle import Tensor

from ..common.request import Batch, Refused, Stage
from ..paddle_api import compat
from .base import Backend

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the sources that are needed at run time; in a checkout they lie beside it.
SOURCES = (_PACKAGE if (_PACKAGE / "custom_ops").is_dir() else _PACKAGE.parent) / "custom_ops"
_INTERFACE = hashlib.sha256((SOURCES / "core/request.h").read_bytes()).hexdigest()

kernels: Any
try:
    kernels, import_error = importlib.import_module("paddle_opt_ext._kernels"), None
    if getattr(kernels, "interface", None) != _INTERFACE:
        raise ImportError("they were built from other sources")
except ImportError as error:
    kernels, import_error = None, error


def stream_of(place: compat.Place) -> int | None:
    """Returns the CUDA stream on which Paddle queues work for that place, if it is a GPU."""
    memory, device = compat.device_of(place)
    return compat.current_stream(device) if memory == compat.CUDA else None


class Fused(Backend):
    """A backend that ends in the compiled kernels."""

    def is_capturing(self, place: compat.Place) -> bool:
        stream = stream_of(place)
        return stream is not None and kernels.is_capturing(stream)


class Native(Fused):
    checks_cheaply = True

    def __init__(self) -> None:
        super().__init__()
        self._memo = bytearray()  # see bindings/views.h

    def run_stages(self, batch: Batch, sums: Tensor, first: Stage, last: Stage) -> None:
        # Between the stages of one step, the workspace still holds the table of tensors.
        has_table = first is not Stage.MEASURE and batch.exchange is not None
        needed_bytes = self._run_kernels(batch, sums, first, last, has_table)
        while needed_bytes:
            self.buffer("workspace", needed_bytes, "uint8", batch, sums.place)
            needed_bytes = self._run_kernels(batch, sums, first, last, has_table=False)

    def _run_kernels(
        self, batch: Batch, sums: Tensor, first: Stage, last: Stage, has_table: bool
    ) -> int:
        """Returns 0, or, without having run, the size that the workspace must have."""
        try:
            return kernels.run(
                compat.VIEWER,
                self._memo,
                batch.table.columns,
                batch.table.settings.packed,
                batch.clip_groups,
                sums,
                self._buffers.get("workspace"),
                batch.rate,
                batch.device_rate,
                batch.found_inf,
                batch.loss_scale,
                batch.measure,
                batch.skip_nonfinite,
                batch.tracks,
                first,
                last,
                has_table,
                stream_of(sums.place) or 0,
            )
        except kernels.Refused as refusal:
            raise Refused(*refusal.args) from None
