"""The updates as functions over lists of tensors, for callers who keep the state themselves.

Each updates `params`, the buffers, the masters and `steps` in place, and never the gradients. All
tensors must be dense, contiguous and on one device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional, get_args

from paddle import Tensor

from .backends import BackendName
from .backends.average import Averager, Columns
from .common import checks
from .common.request import Refused
from .optimizers.arguments import GradClip, Regularizer, documented
from .rules import ADAM, ADAM_MINI, ADAMW, LAMB, LION, MOMENTUM, PLAIN_SGD, RMSPROP
from .step.bare_step import checked_lists, step_lists

__all__ = [
    "adam_",
    "adamw_",
    "adamw_mini_",
    "average_",
    "lamb_",
    "lion_",
    "momentum_",
    "rmsprop_",
    "sgd_",
]

Tensors = Sequence[Tensor]
Masters = Optional[Sequence[Optional[Tensor]]]


@documented
def adamw_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    moments2_max: Tensors | None = None,
    epsilon: float = 1e-8,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One AdamW step."""
    step_lists(ADAMW, locals())


@documented
def adam_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    moments2_max: Tensors | None = None,
    epsilon: float = 1e-8,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: Regularizer = None,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Adam step."""
    step_lists(ADAM, locals())


@documented
def adamw_mini_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    moments2_max: Tensors | None = None,
    epsilon: float = 1e-8,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Adam-mini step.

    Args:
        moments2: Their shapes give the blocks. For a parameter of shape [rows, columns], [rows, 1]
            is by row, [1, columns] by column, [1, heads] by runs of adjacent columns, [1] the whole
            tensor, and [rows, columns] by element. [rows + columns] is factored, with the rows'
            moments first, and so is [matrices, rows + columns] for a stack of matrices.
    """
    step_lists(ADAM_MINI, locals())


@documented
def lamb_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    moments2: Tensors,
    steps: Tensors,
    *,
    trust_clip: bool = False,
    weight_norm_bounds: tuple[float, float] | None = None,
    epsilon: float = 1e-6,
    masters: Masters = None,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Lamb step, with a trust ratio for every tensor."""
    step_lists(LAMB, {**locals(), "lamb_weight_decay": weight_decay})


@documented
def lion_(
    params: Tensors,
    grads: Tensors,
    moments1: Tensors,
    steps: Tensors,
    *,
    masters: Masters = None,
    learning_rate: float = 1e-4,
    beta1: float = 0.9,
    beta2: float = 0.99,
    weight_decay: float = 0.0,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One Lion step.

    Args:
        beta1: β₁, the momentum's share in the direction.
        beta2: β₂, the decay of the momentum.
    """
    step_lists(LION, locals())


@documented
def momentum_(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    steps: Tensors,
    *,
    masters: Masters = None,
    learning_rate: float = 0.001,
    momentum: float = 0.9,
    use_nesterov: bool = False,
    rescale_grad: float = 1.0,
    weight_decay: Regularizer = None,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One step of SGD with momentum.

    Args:
        velocities: float32, or float64 for float64 parameters.
    """
    step_lists(MOMENTUM, locals())


@documented
def rmsprop_(
    params: Tensors,
    grads: Tensors,
    mean_squares: Tensors,
    steps: Tensors,
    *,
    momentums: Tensors | None = None,
    mean_grads: Tensors | None = None,
    masters: Masters = None,
    learning_rate: float = 0.001,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    momentum: float = 0.0,
    weight_decay: Regularizer = None,
    maximize: bool = False,
    caution: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One RMSProp step.

    Args:
        mean_squares: float32, or float64 for float64 parameters.
        momentums: The buffers that a momentum above 0 needs, likewise.
        mean_grads: The mean gradients, which make the step centered.
        rho: ρ, the decay of the mean square.
        momentum: μ.
    """
    step_lists(RMSPROP, locals())


@documented
def sgd_(
    params: Tensors,
    grads: Tensors,
    steps: Tensors,
    *,
    masters: Masters = None,
    learning_rate: float = 0.001,
    weight_decay: Regularizer = None,
    maximize: bool = False,
    grad_clip: GradClip = None,
    skip_nonfinite: bool = False,
    backend: BackendName = "auto",
) -> None:
    """One step of plain gradient descent."""
    step_lists(PLAIN_SGD, locals())


@documented
def average_(
    averages: Tensors,
    tensors: Tensors,
    decay: float,
    *,
    masters: Masters = None,
    backend: BackendName = "auto",
) -> None:
    """Sets each average e to d·e + (1−d)·w, for its tensor w. Integers are copied.

    Args:
        averages: The tensors to update in place: float32 for half-precision tensors, and
            otherwise of their tensors' dtypes.
        tensors: Their weights. They are never written.
        decay: d, from 0 to 1.
        masters: For each tensor its master in any format, which is read in its place, or None.
    """
    decay = checks.fraction("decay", decay)
    checks.choice("backend", backend, get_args(BackendName))
    checked_lists({"averages": averages, "tensors": tensors, "masters": masters})
    if not averages:
        return
    columns = Columns(list(averages), list(tensors), list(masters or [None] * len(averages)))
    first = next((each for each in averages if 0 not in each.shape), averages[0])
    try:
        Averager(backend, first).move(columns, decay)
    except Refused as refusal:
        raise ValueError(f"averages[{refusal.index}]: {refusal.reason}") from None
