"""A callback for paddle.Model.fit."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import paddle

from . import options
from .distributed import wrappers
from .optimizer import FusedOptimizer


class OptimizerLogger(paddle.callbacks.Callback):
    """Logs the gradient norm, the number of skipped steps, and Lamb's trust ratios.

    Every `log_freq` steps it appends a record to `history` and passes it to `write`, which prints
    it by default. To count skipped steps it reads each step's report, and so waits for the device.
    """

    def __init__(
        self, log_freq: int = 10, write: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        super().__init__()
        self.log_freq = options.whole_number("log_freq", log_freq, low=1)
        self.write = options.function("write", write) or _print
        self.history: list[dict[str, Any]] = []
        self.steps = self.skipped_steps = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizer = wrappers.innermost(self.model._optimizer)
        if not isinstance(self._optimizer, FusedOptimizer):
            raise TypeError("OptimizerLogger needs AdamWCustom, AdamWMini or Lamb")
        self._seen = self._optimizer._stepper.steps

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        # With gradient accumulation, most batches take no step.
        seen, self._seen = self._seen, self._optimizer._stepper.steps
        if seen == self._seen:
            return
        report = self._optimizer.last_step
        self.steps += 1
        self.skipped_steps += report.skipped
        if self.steps % self.log_freq == 0:
            record = {
                "step": self.steps,
                "grad_norm": report.grad_norm,
                "skipped_steps": self.skipped_steps,
                "trust_ratios": report.trust_ratios,
            }
            self.history.append(record)
            self.write(record)


def _print(record: dict[str, Any]) -> None:
    parts = [f"step {record['step']}", f"skipped {record['skipped_steps']}"]
    if record["grad_norm"] is not None:
        parts.append(f"gradient norm {record['grad_norm']:.4g}")
    if ratios := list((record["trust_ratios"] or {}).values()):
        low, middle, high = min(ratios), statistics.median(ratios), max(ratios)
        parts.append(f"trust ratio min {low:.3g} median {middle:.3g} max {high:.3g}")
    print(" - ".join(parts))
