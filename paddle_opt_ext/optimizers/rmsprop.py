"""RMSProp."""

from __future__ import annotations

from ..backends import BackendName
from ..rules.rmsprop import RMSPROP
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
class RMSProp(FusedOptimizer):
    """RMSProp (Tieleman and Hinton, 2012) on fused kernels.

        v ← ρv + (1−ρ)g²        a ← ρa + (1−ρ)g  if centered, and else a = 0
        m ← μm + ηg / √(v − a² + ε)        w ← w − m

    It takes the arguments of paddle.optimizer.RMSProp, and has a default for the rate.

    Args:
        rho: ρ, the decay of the mean square.
        momentum: μ.
        centered: Divide by the gradient's deviation, in place of its root mean square.
        weight_decay: A term in g, for the parameters that have no regularizer of their own:
            L1Decay, L2Decay, or a number for L2Decay.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import RMSProp
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = RMSProp(0.01, parameters=model.named_parameters())
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: Number = 0.95,
        epsilon: Number = 1e-6,
        momentum: Number = 0.0,
        centered: bool = False,
        parameters: Parameters = None,
        weight_decay: Regularizer = None,
        grad_clip: GradClip = None,
        name: str | None = None,
        *,
        multi_precision: bool = True,
        maximize: bool = False,
        caution: bool = False,
        skip_nonfinite: bool = False,
        backend: BackendName = "auto",
        capturable: bool = False,
        moment_format: MomentFormat = "float32",
        master_format: MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(RMSPROP, locals()))
