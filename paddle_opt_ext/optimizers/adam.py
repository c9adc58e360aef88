"""Adam."""

from __future__ import annotations

from ..rules.adam import ADAM
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class Adam(FusedOptimizer):
    """Adam (Kingma and Ba, arXiv 1412.6980) on fused kernels.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)g²
        w ← w − η · (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε)

    It takes the arguments of paddle.optimizer.Adam, with multi_precision=True by default.
    AdamWCustom has the decoupled kind of weight decay.
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        beta1: args.Number = 0.9,
        beta2: args.Number = 0.999,
        epsilon: args.Number = 1e-8,
        parameters: args.Parameters = None,
        weight_decay: args.Regularizer = None,
        grad_clip: args.GradClip = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
        caution: bool = False,
        skip_nonfinite: bool = False,
        backend: args.BackendName = "auto",
        capturable: bool = False,
        moment_format: args.MomentFormat = "float32",
        master_format: args.MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(ADAM, locals()))
