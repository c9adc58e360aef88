"""What a step found out along the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .batch import Batch, TensorSum


@dataclass(frozen=True)
class StepReport:
    """
    Attributes:
        grad_norm: The L2 norm of all gradients before clipping. None unless the step took it,
            which it does for a fused clip by norm, for `skip_nonfinite` and for our GradScaler.
        skipped: Whether the step changed nothing because of an overflow.
        trust_ratios: Lamb's ratio for each updated parameter, by name. None for the other rules.
    """

    grad_norm: float | None = None
    skipped: bool = False
    trust_ratios: dict[str, float] | None = None


class PendingReport(NamedTuple):
    """A report that is still on the device. It holds no gradient, so none outlives its step."""

    sums: Any
    measured: bool
    trust_ratios_at: int

    @classmethod
    def of(cls, batch: Batch, sums: Any) -> PendingReport:
        return cls(sums, batch.measure, batch.index_of(TensorSum.TRUST_RATIO))

    def read(self, trust_names: Sequence[str] | None) -> StepReport:
        sums = self.sums.numpy()
        skipped = bool(sums[Batch.SKIPPED])
        ratios = None
        if trust_names is not None:
            ratios = (
                {} if skipped else dict(zip(trust_names, sums[self.trust_ratios_at :].tolist()))
            )
        return StepReport(float(sums[Batch.GRAD_NORM]) if self.measured else None, skipped, ratios)
