"""A callback for paddle.Model.fit."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import paddle

from ..common import checks
from ..optimizers.base import core_of


class OptimizerLogger(paddle.callbacks.Callback):
    """Logs the gradient norm, the number of skipped steps, and Lamb's trust ratios.

    Every `log_freq` steps it appends a record to `history` and passes it to `write`, which prints
    it by default. To count skipped steps it reads each step's report, and so waits for the device.
    """

    def __init__(
        self, log_freq: int = 10, write: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        super().__init__()
        self.log_freq = checks.whole_number("log_freq", log_freq, low=1)
        if write is not None:
            self.__dict__["write"] = checks.function("write", write)
        self.history: list[dict[str, Any]] = []
        self.steps = self.skipped_steps = 0

    def on_train_begin(self, logs: Any = None) -> None:
        core = core_of(self.model._optimizer)
        if core is None:
            raise TypeError("OptimizerLogger needs an optimizer of paddle_opt_ext")
        self._engine = core.engine
        self._steps_seen = core.engine.steps

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        if self._engine.steps == self._steps_seen:  # with accumulation, most batches take no step
            return
        self._steps_seen = self._engine.steps
        report = self._engine.report()
        assert report is not None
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

    def write(self, record: dict[str, Any]) -> None:
        parts = [f"step {record['step']}", f"skipped {record['skipped_steps']}"]
        if record["grad_norm"] is not None:
            parts.append(f"gradient norm {record['grad_norm']:.4g}")
        if record["trust_ratios"]:
            ratios = list(record["trust_ratios"].values())
            low, middle, high = min(ratios), statistics.median(ratios), max(ratios)
            parts.append(f"trust ratio min {low:.3g} median {middle:.3g} max {high:.3g}")
        print(" - ".join(parts))
