"""Adam."""

from __future__ import annotations

from ..backends import BackendName
from ..rules.adam import ADAM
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
class Adam(FusedOptimizer):
    """Adam (Kingma and Ba, arXiv 1412.6980) on fused kernels.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)g²
        w ← w − η · (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε)

    It takes the arguments of paddle.optimizer.Adam, with multi_precision=True by default.

    Args:
        weight_decay: A term in g, for the parameters that have no regularizer of their own:
            L1Decay, L2Decay, or a number for L2Decay. AdamWCustom has the decoupled kind.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import Adam
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = Adam(1e-3, parameters=model.named_parameters())
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        epsilon: Number = 1e-8,
        parameters: Parameters = None,
        weight_decay: Regularizer = None,
        grad_clip: GradClip = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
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
        super().__init__(Arguments.of(ADAM, locals()))
