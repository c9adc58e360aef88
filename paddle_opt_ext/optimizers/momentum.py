"""Momentum."""

from __future__ import annotations

from ..rules.momentum import MOMENTUM
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class Momentum(FusedOptimizer):
    """SGD with momentum on fused kernels.

        v ← μv + g        w ← w − ηv,  or with Nesterov's look-ahead  w ← w − η(g + μv)

    It takes the arguments of paddle.optimizer.Momentum, with multi_precision=True by default.
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        momentum: args.Number = 0.9,
        parameters: args.Parameters = None,
        use_nesterov: bool = False,
        weight_decay: args.Regularizer = None,
        grad_clip: args.GradClip = None,
        multi_precision: bool = True,
        rescale_grad: args.Number = 1.0,
        use_multi_tensor: bool = False,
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
        super().__init__(Arguments.of(MOMENTUM, locals()))
