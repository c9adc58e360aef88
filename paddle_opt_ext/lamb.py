"""Lamb."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .batch import Rule
from .optimizer import FusedOptimizer
from .parameters import Slot
from .planner import Options


class Lamb(FusedOptimizer):
    """Lamb (You et al., arXiv 1904.00962, Algorithm 2): Adam's step, scaled to each layer's norm.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)g²
        u = (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε) + λw
        w ← w − η · φ(‖w‖)/‖u‖ · u            (the ratio is 1 if either norm is 0)

    It takes the arguments of paddle.optimizer.Lamb, with multi_precision=True by default, and the
    keywords in docs/api.md. Unlike Paddle's, it adapts every tensor also when λ is 0.

    Args:
        exclude_from_weight_decay_fn: The parameters it names get no decay, and no trust ratio
            either, unless `always_adapt` or the next argument says otherwise.
        exclude_from_layer_adaptation_fn: Names the parameters that get no trust ratio.
        trust_clip: Caps the ratio at 1.
        weight_norm_bounds: (low, high) makes φ a clamp; by default it is the identity.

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

    _rule = Rule.LAMB
    _decay_key = "lamb_weight_decay"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        lamb_weight_decay: Any = 0.01,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-6,
        parameters: Any = None,
        grad_clip: Any = None,
        exclude_from_weight_decay_fn: Callable[[Any], bool] | None = None,
        multi_precision: bool = True,
        always_adapt: bool = False,
        name: str | None = None,
        *,
        exclude_from_layer_adaptation_fn: Callable[[Any], bool] | None = None,
        trust_clip: bool = False,
        weight_norm_bounds: tuple[float, float] | None = None,
        maximize: bool = False,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        max_learning_rate: float | None = None,
        skip_nonfinite: bool = False,
        backend: str = "auto",
        capturable: bool = False,
        moment_format: str = "float32",
        master_format: str = "float32",
        rounding_seed: int = 0,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            {
                "lamb_weight_decay": lamb_weight_decay,
                "beta1": beta1,
                "beta2": beta2,
                "epsilon": epsilon,
                "grad_clip": grad_clip,
                "exclude_from_weight_decay_fn": exclude_from_weight_decay_fn,
                "always_adapt": always_adapt,
                "exclude_from_layer_adaptation_fn": exclude_from_layer_adaptation_fn,
                "trust_clip": trust_clip,
                "weight_norm_bounds": weight_norm_bounds,
                "maximize": maximize,
                "caution": caution,
                "corrected_weight_decay": corrected_weight_decay,
                "max_learning_rate": max_learning_rate,
                "moment_format": moment_format,
                "master_format": master_format,
            },
            multi_precision=multi_precision,
            name=name,
            skip_nonfinite=skip_nonfinite,
            backend=backend,
            capturable=capturable,
            rounding_seed=rounding_seed,
        )

    def _treatment(self, slot: Slot, group: Options) -> tuple[float, Any, bool]:
        no_decay, no_ratio = (
            group.exclude_from_weight_decay_fn,
            group.exclude_from_layer_adaptation_fn,
        )
        decays = no_decay is None or not no_decay(slot.param)
        adapts = not no_ratio(slot.param) if no_ratio else decays or group.always_adapt
        return group.lamb_weight_decay if decays else 0.0, 1.0, adapts

    def _rule_settings(self, group: Options) -> dict[str, Any]:
        return trust_settings(group.trust_clip, group.weight_norm_bounds)


def trust_settings(trust_clip: bool, bounds: tuple[float, float] | None) -> dict[str, Any]:
    low, high = bounds or (0.0, math.inf)
    return {"norm_low": low, "norm_high": high, "trust_limit": 1.0 if trust_clip else math.inf}
