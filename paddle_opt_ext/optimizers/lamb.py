"""Lamb."""

from __future__ import annotations

from collections.abc import Callable

from paddle import Tensor

from ..rules.lamb import LAMB
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class Lamb(FusedOptimizer):
    """Lamb (You et al., arXiv 1904.00962, Algorithm 2): Adam's step, scaled to each layer's norm.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)g²
        u = (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε) + λw
        w ← w − η · φ(‖w‖)/‖u‖ · u            (the ratio is 1 if either norm is 0)

    It takes the arguments of paddle.optimizer.Lamb, with multi_precision=True by default.
    Unlike Paddle's, it adapts every tensor also when λ is 0.

    Args:
        exclude_from_weight_decay_fn: The parameters it names get no decay, and no trust ratio
            either, unless `always_adapt` or the like says otherwise.
        exclude_from_layer_adaptation_fn: Names the parameters that get no trust ratio.
        lamb_weight_decay: λ.
        always_adapt: Give a trust ratio also to the parameters that get no decay.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import Lamb
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = Lamb(1e-2, parameters=model.named_parameters())
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
        >>> sorted(optimizer.last_step.trust_ratios)
        ['bias', 'weight']
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        lamb_weight_decay: args.Number | None = 0.01,
        beta1: args.Number = 0.9,
        beta2: args.Number = 0.999,
        epsilon: args.Number = 1e-6,
        parameters: args.Parameters = None,
        grad_clip: args.GradClip = None,
        exclude_from_weight_decay_fn: Callable[[Tensor], bool] | None = None,
        multi_precision: bool = True,
        always_adapt: bool = False,
        name: str | None = None,
        *,
        exclude_from_layer_adaptation_fn: Callable[[Tensor], bool] | None = None,
        trust_clip: bool = False,
        weight_norm_bounds: tuple[float, float] | None = None,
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
        super().__init__(Arguments.of(LAMB, locals()))
