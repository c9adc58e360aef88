"""Lion."""

from __future__ import annotations

from collections.abc import Callable

from paddle import Tensor

from ..rules.lion import LION
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class Lion(FusedOptimizer):
    """Lion (Chen et al., arXiv 2302.06675) on fused kernels, with half of AdamW's state.

        w ← w·(1 − ηλ) − η · sign(β₁m + (1−β₁)g)        and then  m ← β₂m + (1−β₂)g

    Every element moves by the whole rate, so it needs a lower rate than AdamW.

    Args:
        beta1: β₁, the momentum's share in the direction.
        beta2: β₂, the decay of the momentum.
    """

    def __init__(
        self,
        learning_rate: args.Rate = 1e-4,
        beta1: args.Number = 0.9,
        beta2: args.Number = 0.99,
        parameters: args.Parameters = None,
        weight_decay: args.Number | None = 0.0,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: args.GradClip = None,
        multi_precision: bool = True,
        name: str | None = None,
        *,
        maximize: bool = False,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        max_learning_rate: float | None = None,
        skip_nonfinite: bool = False,
        backend: args.BackendName = "auto",
        capturable: bool = False,
        moment_format: args.MomentFormat = "float32",
        master_format: args.MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(LION, locals()))
