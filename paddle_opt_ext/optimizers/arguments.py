"""The arguments that the optimizers share: their types, their documentation, and their bundle."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, Union

from paddle import Tensor
from paddle.nn.clip import GradientClipBase
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import WeightDecayRegularizer

from ..backends import BackendName
from ..common import checks
from ..common.errors import Unsupported
from ..rules.base import Algorithm

Rate = Union[float, LRScheduler]
Number = Union[float, Tensor]  # a tensor is read at every step
Parameters = Union[Iterable[Tensor], Iterable[tuple[str, Tensor]], Iterable[dict[str, Any]], None]
GradClip = Union[GradientClipBase, None]
Regularizer = Union[float, WeightDecayRegularizer, None]
MomentFormat = Literal["float32", "bfloat16", "int8"]
MasterFormat = Literal["float32", "split32", "split24", "stochastic"]


@dataclass(frozen=True)
class Arguments:
    """What a constructor was given, on its way to the base class."""

    algorithm: Algorithm
    options: Mapping[str, Any]  # the algorithm's own
    learning_rate: Rate
    parameters: Parameters
    grad_clip: GradClip
    multi_precision: bool
    name: str | None
    maximize: bool
    skip_nonfinite: bool
    backend: BackendName
    master_format: MasterFormat
    rounding_seed: int
    moment_format: MomentFormat = "float32"
    use_lowprecision_moment: bool = False
    capturable: bool = False
    offload: bool = False
    quantization_config: Any = None
    routing: Mapping[str, Any] = field(default_factory=dict)  # the fields of the algorithm's Router
    structured_names: Mapping[str, str] = field(default_factory=dict)  # by generated name

    @classmethod
    def of(cls, algorithm: Algorithm, given: Mapping[str, Any], **others: Any) -> Arguments:
        """Picks the algorithm's options and the fields above from a constructor's `locals()`."""
        options = {name: given[name] for name in algorithm.options}
        shared = {each.name: given[each.name] for each in fields(cls) if each.name in given}
        return cls(algorithm, options, **(shared | others))

    def group_options(self) -> dict[str, Any]:
        """Returns the optimizer's value of each option that a group may override."""
        moment_format = self.moment_format
        if checks.flag("use_lowprecision_moment", self.use_lowprecision_moment):
            if moment_format not in ("float32", "bfloat16"):
                raise Unsupported("use_lowprecision_moment=True means moment_format='bfloat16'")
            moment_format = "bfloat16"
        return {
            **self.options,
            "grad_clip": self.grad_clip,
            "maximize": self.maximize,
            "moment_format": moment_format,
            "master_format": self.master_format,
        }


_SHARED = {
    "learning_rate": "η, or in an optimizer also a scheduler.",
    "beta1": "β₁, the decay of the first moment.",
    "beta2": "β₂, the decay of the second moment.",
    "epsilon": "ε.",
    "parameters": "Parameters, (name, parameter) pairs, or groups of either. Prefer pairs.",
    "weight_decay": "λ, which is decoupled from the gradient.",
    "use_lowprecision_moment": "The same as moment_format='bfloat16'.",
    "lr_ratio": "A function of a parameter that gives its factor on the rate.",
    "apply_decay_param_fun": "A function of a parameter's name, of either kind: whether it decays.",
    "grad_clip": "A clip object. Paddle's three classes are fused into the step.",
    "lazy_mode": "With a sparse gradient, update only the rows that it has.",
    "multi_precision": "Keep a master for each float16 or bfloat16 parameter.",
    "use_multi_tensor": "Has no effect: a step always takes all tensors at once.",
    "amsgrad": "Use the largest second moment so far.",
    "name": "A prefix in the keys of the state.",
    "maximize": "Ascend.",
    "caution": "Move only where momentum and gradient agree.",
    "corrected_weight_decay": "Scale λ by the rate over its peak.",
    "max_learning_rate": "That peak, which no rate may pass. By default the scheduler tells it.",
    "skip_nonfinite": "An inf or NaN in any gradient skips the whole step.",
    "backend": "'auto' takes the fused kernels, or Paddle ops where they cannot run.",
    "capturable": "Keep the rate on the device, for CUDA graphs.",
    "moment_format": "How each buffer is stored: in 4, 2 or about 1 byte an element.",
    "master_format": "How a bfloat16 weight's master is stored: in 4, 2, 1 or 0 bytes.",
    "rounding_seed": "Seeds the stochastic rounding of the compact formats.",
    "trust_clip": "Cap the trust ratio at 1.",
    "weight_norm_bounds": "(low, high) makes φ a clamp; by default it is the identity.",
    "momentum": "μ, the decay of the velocity.",
    "use_nesterov": "Step along g + μv in place of v.",
    "rescale_grad": "A factor on the clipped gradient.",
    "params": "The tensors to update in place.",
    "grads": "Their gradients, of any floating dtype. They are never written.",
    "moments1": "The first moments: float32, or float64 for float64 parameters.",
    "moments2": "The second moments, likewise.",
    "moments2_max": "The largest second moments so far, which turns on AMSGrad.",
    "steps": "For each parameter an int64 tensor of shape [1]: the steps taken so far.",
    "masters": "For each parameter a float32 master, or None.",
}
_COUPLED_DECAY = (
    "A term in the gradient: L1Decay, L2Decay, or a number for L2Decay. In an optimizer it is for "
    "the parameters that have no regularizer of their own."
)
_EXAMPLE = """Example:
    >>> import paddle
    >>> from paddle_opt_ext import {name}
    >>> model = paddle.nn.Linear(4, 2)
    >>> optimizer = {name}({rate}, parameters=model.named_parameters())
    >>> model(paddle.ones([3, 4])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.clear_grad()"""

_Documented = TypeVar("_Documented", bound=Callable[..., Any])


def documented(target: _Documented) -> _Documented:
    """Completes the "Args:" of a docstring with the shared arguments, in the signature's order.

    A class that has no example gets the usual one.
    """
    summary, _, rest = inspect.cleandoc(target.__doc__ or "").partition("\n\nArgs:\n")
    own_lines, _, example = rest.partition("\n\n")
    one_line_each = textwrap.dedent(own_lines).replace("\n    ", " ").splitlines()
    texts = _SHARED | dict(line.split(": ", 1) for line in one_line_each)
    names = inspect.signature(target).parameters
    if "weight_decay" in names and names["weight_decay"].annotation.endswith("Regularizer"):
        texts["weight_decay"] = _COUPLED_DECAY
    if isinstance(target, type) and not example:
        example = _EXAMPLE.format(name=target.__name__, rate=names["learning_rate"].default)

    wrapper = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    # Under python -OO there is no docstring, and so no text for the target's own arguments.
    lines = [wrapper.fill(f"{name}: {texts[name]}") for name in names if name in texts]
    target.__doc__ = "\n".join([summary, "", "Args:", *lines, "", example])
    return target
