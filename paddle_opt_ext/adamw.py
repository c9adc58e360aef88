"""AdamW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import options, quantization
from .batch import Rule
from .optimizer import FusedOptimizer
from .parameters import Slot
from .planner import Options


class AdamWFamily(FusedOptimizer):
    """The arguments of paddle.optimizer.AdamW, which AdamWCustom and AdamWMini share."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        parameters: Any = None,
        weight_decay: Any = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Any], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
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
        backend: str = "auto",
        capturable: bool = False,
        moment_format: str = "float32",
        master_format: str = "float32",
        rounding_seed: int = 0,
    ) -> None:
        if options.flag("use_lowprecision_moment", use_lowprecision_moment):
            if moment_format == "int8":
                raise ValueError("use_lowprecision_moment=True means moment_format='bfloat16'")
            moment_format = "bfloat16" if moment_format == "float32" else moment_format
        super().__init__(
            learning_rate,
            parameters,
            {
                "beta1": beta1,
                "beta2": beta2,
                "epsilon": epsilon,
                "weight_decay": weight_decay,
                "lr_ratio": lr_ratio,
                "apply_decay_param_fun": apply_decay_param_fun,
                "grad_clip": grad_clip,
                "lazy_mode": lazy_mode,
                "amsgrad": amsgrad,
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
        decays, ratio = group.apply_decay_param_fun, group.lr_ratio
        return (
            group.weight_decay if decays is None or decays(slot.name) else 0.0,
            1.0 if ratio is None else ratio(slot.param),
            False,
        )

    def _rule_settings(self, group: Options) -> dict[str, Any]:
        return {"amsgrad": group.amsgrad}


class AdamWCustom(AdamWFamily):
    """AdamW (Loshchilov and Hutter, arXiv 1711.05101) on fused kernels.

        m ← β₁m + (1−β₁)g        v ← β₂v + (1−β₂)g²
        w ← w·(1 − ηλ) − η · (m / (1−β₁ᵗ)) / (√(v / (1−β₂ᵗ)) + ε)

    It takes the arguments of paddle.optimizer.AdamW, with multi_precision=True by default, and the
    keywords in docs/api.md.

    Args:
        quantization_config: A list of QuantizedWeight, or PaddleFormers' QuantizationConfig.
        tensorwise_offload_optimizer: Keeps the masters and moments of GPU parameters in pinned
            host memory. Those of CPU parameters are in host memory already.

    Example:
        >>> import paddle
        >>> from paddle_opt_ext import AdamWCustom
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = AdamWCustom(1e-3, parameters=model.named_parameters())
        >>> model(paddle.ones([3, 4])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    _rule = Rule.ADAMW

    def __init__(
        self,
        *arguments: Any,
        quantization_config: Any = None,
        tensorwise_offload_optimizer: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._offload = options.flag("tensorwise_offload_optimizer", tensorwise_offload_optimizer)
        self._quantized = quantization.read_config(quantization_config, self._own_parameter_list)
        if self._offload and any(param.is_dist() for param in self._own_parameter_list):
            raise ValueError("tensorwise_offload_optimizer does not work on DistTensor parameters")

    __init__.__signature__ = options.forwarding_signature(__init__, AdamWFamily.__init__)  # type: ignore[attr-defined]
