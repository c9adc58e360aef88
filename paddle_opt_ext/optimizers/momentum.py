"""Momentum."""

from __future__ import annotations

from ..backends import BackendName
from ..rules.momentum import MOMENTUM
from .arguments import (
    Arguments,
    GradClip,
    MasterFormat,
    MomentFormat,
    Number,
    Parameters,
    Rate,
    Regularizer,
    documented,
)
from .base import FusedOptimizer


@documented
class Momentum(FusedOptimizer):
    """SGD with momentum on fused kernels.

        v ← μv + g        w ← w − ηv,  or with Nesterov's look-ahead  w ← w − η(g + μv)

    It takes the arguments of paddle.optimizer.Momentum, with multi_precision=True by default.

    Args:
        weight_decay: A term in g, for the parameters that have no regularizer of their own:
            L1Decay, L2Decay, or a number for L2Decay.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import Momentum
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = Momentum(0.1, parameters=model.named_parameters())
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: Number = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: Regularizer = None,
        grad_clip: GradClip = None,
        multi_precision: bool = True,
        rescale_grad: Number = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
        caution: bool = False,
        skip_nonfinite: bool = False,
        backend: BackendName = "auto",
        capturable: bool = False,
        moment_format: MomentFormat = "float32",
        master_format: MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(MOMENTUM, locals()))
