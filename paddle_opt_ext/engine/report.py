"""What a step found out along the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle import Tensor

from ..request import Batch, TensorSum
from .parameters import Slot


@dataclass(frozen=True)
class StepReport:
    """
    Attributes:
        grad_norm: The L2 norm of all gradients before clipping. None unless the step took it,
            which it does for a fused clip by norm, for `skip_nonfinite` and for our GradScaler.
            None also if the step had to call a clip or a regularizer of your own.
        skipped: Whether the step changed nothing because of an overflow.
        trust_ratios: Lamb's ratio for each updated parameter, by name. None for the other rules.
    """

    grad_norm: float | None = None
    skipped: bool = False
    trust_ratios: dict[str, float] | None = None


class PendingReport(NamedTuple):
    """A report that is still on the device. It holds no gradient, so none outlives its step."""

    sums: Tensor
    measured: bool
    trust_ratios_at: int
    slots: Sequence[Slot]

    @classmethod
    def of(cls, batch: Batch, sums: Tensor, slots: Sequence[Slot], raw: bool) -> PendingReport:
        """`raw`: no clip or regularizer was called on the gradients before they were measured."""
        return cls(sums, batch.measure and raw, batch.index_of(TensorSum.TRUST_RATIO), slots)

    def read(self, with_trust_ratios: bool) -> StepReport:
        sums = self.sums.numpy()
        skipped = bool(sums[Batch.SKIPPED])
        names = [] if skipped else [slot.structured_name or slot.name for slot in self.slots]
        ratios = (
            dict(zip(names, sums[self.trust_ratios_at :].tolist())) if with_trust_ratios else None
        )
        return StepReport(float(sums[Batch.GRAD_NORM]) if self.measured else None, skipped, ratios)
