"""RMSProp."""

from __future__ import annotations

from ..rules.rmsprop import RMSPROP
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class RMSProp(FusedOptimizer):
    """RMSProp (Tieleman and Hinton, 2012) on fused kernels.

        v ← ρv + (1−ρ)g²        a ← ρa + (1−ρ)g  if centered, and else a = 0
        m ← μm + ηg / √(v − a² + ε)        w ← w − m

    It takes the arguments of paddle.optimizer.RMSProp, and has a default for the rate.

    Args:
        rho: ρ, the decay of the mean square.
        momentum: μ.
        centered: Divide by the gradient's deviation, in place of its root mean square.
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        rho: args.Number = 0.95,
        epsilon: args.Number = 1e-6,
        momentum: args.Number = 0.0,
        centered: bool = False,
        parameters: args.Parameters = None,
        weight_decay: args.Regularizer = None,
        grad_clip: args.GradClip = None,
        name: str | None = None,
        *,
        multi_precision: bool = True,
        maximize: bool = False,
        caution: bool = False,
        skip_nonfinite: bool = False,
        backend: args.BackendName = "auto",
        capturable: bool = False,
        moment_format: args.MomentFormat = "float32",
        master_format: args.MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(RMSPROP, locals()))
