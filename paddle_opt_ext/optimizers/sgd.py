"""SGD."""

from __future__ import annotations

from ..rules.sgd import PLAIN_SGD
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class SGD(FusedOptimizer):
    """Stochastic gradient descent on fused kernels.

        w ← w − ηg

    It takes the arguments of paddle.optimizer.SGD, with multi_precision=True by default.
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        parameters: args.Parameters = None,
        weight_decay: args.Regularizer = None,
        grad_clip: args.GradClip = None,
        multi_precision: bool = True,
        name: str | None = None,
        *,
        maximize: bool = False,
        skip_nonfinite: bool = False,
        backend: args.BackendName = "auto",
        capturable: bool = False,
        master_format: args.MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(PLAIN_SGD, locals()))
