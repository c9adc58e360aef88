"""A callback for paddle.Model.fit that shows what the steps do."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from ..common import checks
from ..optimizers.base import core_of
from ..step.report import StepReport


class OptimizerLogger(paddle.callbacks.Callback):
    """Logs the gradient norm, the skipped steps, and the layers that move the most and the least.

    Every `log_freq` steps it tracks the norms, appends a record to `history`, and passes that to
    `write`. To count skipped steps it reads each step's report, and so waits for the device.

    Args:
        log_freq: The number of steps from one record to the next.
        write: A function of a record, in place of printing it.
        visualdl: A `visualdl.LogWriter`, which also gets each layer's ratio of update to weight.
    """

    visualdl: Any = None  # which the pickles of earlier releases lack

    def __init__(
        self,
        log_freq: int = 10,
        write: Callable[[dict[str, Any]], None] | None = None,
        visualdl: Any = None,
    ) -> None:
        super().__init__()
        self.log_freq = checks.whole_number("log_freq", log_freq, low=1)
        if write is not None:
            self.__dict__["write"] = checks.function("write", write)
        if visualdl is not None and not hasattr(visualdl, "add_scalar"):
            raise TypeError(f"visualdl must be a visualdl.LogWriter(folder), not {visualdl!r}")
        self.visualdl = visualdl
        self.history: list[dict[str, Any]] = []
        self.steps = self.skipped_steps = 0

    def on_train_begin(self, logs: Any = None) -> None:
        core = core_of(self.model._optimizer)
        if core is None:
            raise TypeError("OptimizerLogger needs an optimizer of paddle_opt_ext")
        self._engine = core.engine

    def on_train_batch_begin(self, step: int, logs: Any = None) -> None:
        self._steps_before = self._engine.steps
        if (self.steps + 1) % self.log_freq == 0:
            self._engine.tracks_once = True

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        if self._engine.steps == self._steps_before:  # with accumulation, most batches take no step
            return
        report = self._engine.report()
        assert report is not None
        self.steps += 1
        self.skipped_steps += report.skipped
        if self.steps % self.log_freq == 0:
            self._log(report)

    def _log(self, report: StepReport) -> None:
        norms = report.norms or {}
        # A weight of zeros, as a new bias is, has no ratio.
        ratios = {name: each.update / each.weight for name, each in norms.items() if each.weight}
        record: dict[str, Any] = {
            "step": self.steps,
            "grad_norm": report.grad_norm,
            "skipped_steps": self.skipped_steps,
            "trust_ratios": report.trust_ratios,
        }
        if report.grad_norm is None and norms:  # the user's own clip came before the step's sum
            record["grad_norm"] = math.hypot(*(each.gradient for each in norms.values()))
        has_moved = ratios and not report.skipped
        for key, find in (("highest_ratio", np.argmax), ("lowest_ratio", np.argmin)):
            record[key] = list(ratios.items())[find(list(ratios.values()))] if has_moved else None
        self.history.append(record)
        self.write(record)

        if self.visualdl is not None:
            scalars = {f"optimizer/{key}": record[key] for key in ("grad_norm", "skipped_steps")}
            scalars |= {f"update_ratio/{name}": ratio for name, ratio in ratios.items()}
            for tag, value in scalars.items():
                if value is not None:
                    self.visualdl.add_scalar(tag, value, self.steps)

    def write(self, record: dict[str, Any]) -> None:
        parts = [f"step {record['step']}", f"skipped {record['skipped_steps']}"]
        if record["grad_norm"] is not None:
            parts.append(f"gradient norm {record['grad_norm']:.4g}")
        if record.get("highest_ratio"):
            ends = (*record["lowest_ratio"], *record["highest_ratio"])
            parts.append("update/weight from {1:.2g} ({0}) to {3:.2g} ({2})".format(*ends))
        if record["trust_ratios"]:
            ratios = list(record["trust_ratios"].values())
            low, middle, high = min(ratios), statistics.median(ratios), max(ratios)
            parts.append(f"trust ratio min {low:.3g} median {middle:.3g} max {high:.3g}")
        print(" - ".join(parts))
