"""AdamW."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from ..rules.adam import ADAMW
from ..state.quantization import QuantizedWeight
from . import arguments as args
from .arguments import Arguments, documented
from .base import FusedOptimizer


@documented
class AdamWCustom(FusedOptimizer):
    """AdamW (Loshchilov and Hutter, arXiv 1711.05101) on fused kernels.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)g²
        w ← w·(1 − ηλ) − η · (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε)

    It takes the arguments of paddle.optimizer.AdamW, with multi_precision=True by default.

    Args:
        quantization_config: A list of QuantizedWeight, or PaddleFormers' QuantizationConfig.
        tensorwise_offload_optimizer: Keeps the masters and moments of GPU parameters in pinned
            host memory. Those of CPU parameters are in host memory already.
    """

    def __init__(
        self,
        learning_rate: args.Rate = 0.001,
        beta1: args.Number = 0.9,
        beta2: args.Number = 0.999,
        epsilon: args.Number = 1e-8,
        parameters: args.Parameters = None,
        weight_decay: args.Number | None = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: args.GradClip = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        amsgrad: bool = False,
        name: str | None = None,
        *,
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
        quantization_config: Sequence[QuantizedWeight] | Any = None,
        tensorwise_offload_optimizer: bool = False,
    ) -> None:
        super().__init__(Arguments.of(ADAMW, locals(), offload=tensorwise_offload_optimizer))
