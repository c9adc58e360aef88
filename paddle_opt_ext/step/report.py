"""What a step found out along the way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle import Tensor

from ..common.request import Batch
from ..paddle_api import compat
from ..rules.base import WithTrustRatio
from ..state.inventory import Inventory
from ..state.parameters import Slot
from .norms import Norms, PendingNorms


@dataclass(frozen=True)
class StepReport:
    """What the latest step found.

    Attributes:
        grad_norm: The L2 norm of all gradients before clipping. None unless the step took it,
            which it does for `track_norms`, a fused clip by norm, `skip_nonfinite` and our
            GradScaler. None also if the step had to call a clip or a regularizer of your own.
        skipped: Whether the step changed nothing because of an overflow.
        trust_ratios: Lamb's ratio for each updated parameter, by name. None for the other rules.
        norms: The norms of each parameter that had a gradient, by name. None without `track_norms`.
    """

    grad_norm: float | None = None
    skipped: bool = False
    trust_ratios: dict[str, float] | None = None
    norms: dict[str, Norms] | None = None


class PendingReport(NamedTuple):
    """A report that is still on the device. It holds no gradient, so none outlives its step."""

    sums: Tensor
    has_norm: bool = False
    trust_ratios_at: int = 1
    slots: Sequence[Slot] = ()


def read_report(
    parts: Sequence[PendingReport], tracked: PendingNorms | None, inventory: Inventory
) -> StepReport:
    """Waits for the device, and returns the report. A step has one part, or one for each bucket."""
    with_trust_ratios = inventory.algorithm.has(WithTrustRatio)
    names = inventory.registry.distinct_names() if tracked or with_trust_ratios else []
    skipped = False
    norms: list[float] = []
    ratios: dict[str, float] = {}
    for part in parts:
        sums = compat.to_numpy(part.sums)
        skipped |= bool(sums[Batch.SKIPPED])
        if part.has_norm:
            norms.append(float(sums[Batch.GRAD_NORM]))
        if with_trust_ratios and not skipped:
            own_names = [names[slot.position] for slot in part.slots]
            ratios.update(zip(own_names, sums[part.trust_ratios_at :].tolist()))
    grad_norm = math.hypot(*norms) if norms and len(norms) == len(parts) else None
    trust_ratios = ratios if with_trust_ratios else None
    return StepReport(grad_norm, skipped, trust_ratios, tracked.read(names) if tracked else None)
