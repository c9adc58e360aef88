"""SGD."""

from __future__ import annotations

from ..backends import BackendName
from ..rules.sgd import PLAIN_SGD
from .arguments import Arguments, GradClip, MasterFormat, Parameters, Rate, Regularizer, documented
from .base import FusedOptimizer


@documented
class SGD(FusedOptimizer):
    """Stochastic gradient descent on fused kernels.

        w ← w − ηg

    It takes the arguments of paddle.optimizer.SGD, with multi_precision=True by default.

    Args:
        weight_decay: A term in g, for the parameters that have no regularizer of their own:
            L1Decay, L2Decay, or a number for L2Decay.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import SGD
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = SGD(0.01, parameters=model.named_parameters())
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters = None,
        weight_decay: Regularizer = None,
        grad_clip: GradClip = None,
        multi_precision: bool = True,
        name: str | None = None,
        *,
        maximize: bool = False,
        skip_nonfinite: bool = False,
        backend: BackendName = "auto",
        capturable: bool = False,
        master_format: MasterFormat = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(Arguments.of(PLAIN_SGD, locals()))
