"""What a step found out along the way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle import Tensor

from ..common.request import Batch, TensorSum
from ..paddle_api import compat
from ..state.parameters import Slot


@dataclass(frozen=True)
class StepReport:
    """What the latest step found.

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
    has_norm: bool
    trust_ratios_at: int
    slots: Sequence[Slot]

    @classmethod
    def of(
        cls, batch: Batch, sums: Tensor, slots: Sequence[Slot], has_raw_gradients: bool
    ) -> PendingReport:
        has_norm = batch.measure and has_raw_gradients
        return cls(sums, has_norm, batch.index_of(TensorSum.TRUST_RATIO), slots)

    @classmethod
    def without_sums(cls, skipped: bool) -> PendingReport:
        sums = compat.full([1], float(skipped), "float64", compat.default_place())
        return cls(sums, has_norm=False, trust_ratios_at=1, slots=[])

    def skipped(self) -> Tensor:
        """Returns a flag that stays on the device."""
        return self.sums[Batch.SKIPPED : Batch.SKIPPED + 1].astype("bool")

    def read(self, with_trust_ratios: bool) -> StepReport:
        """Waits for the device, and returns the report."""
        sums = compat.to_numpy(self.sums)
        skipped = bool(sums[Batch.SKIPPED])
        grad_norm = float(sums[Batch.GRAD_NORM]) if self.has_norm else None
        if not with_trust_ratios:
            return StepReport(grad_norm, skipped)
        names = [] if skipped else [slot.structured_name or slot.name for slot in self.slots]
        ratios = dict(zip(names, sums[self.trust_ratios_at :].tolist()))
        return StepReport(grad_norm, skipped, ratios)


class JoinedReport(NamedTuple):
    """The report of a step that was taken in buckets, which is never skipped."""

    parts: Sequence[PendingReport]

    @property
    def slots(self) -> list[Slot]:
        return [slot for part in self.parts for slot in part.slots]

    def read(self, with_trust_ratios: bool) -> StepReport:
        reports = [part.read(with_trust_ratios) for part in self.parts]
        norms = [report.grad_norm for report in reports if report.grad_norm is not None]
        has_norm = bool(reports) and len(norms) == len(reports)
        grad_norm = math.hypot(*norms) if has_norm else None
        if not with_trust_ratios:
            return StepReport(grad_norm)
        ratios: dict[str, float] = {}
        for report in reports:
            ratios.update(report.trust_ratios or {})
        return StepReport(grad_norm, trust_ratios=ratios)
