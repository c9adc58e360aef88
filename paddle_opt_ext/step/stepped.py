"""The guard on a parameter that `step_in_backward` has stepped, until the block ends.

Its gradient is freed, so Paddle would answer with None, and a clip would silently do nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import paddle
from paddle import Tensor

from ..common.errors import Unsupported

READ_TOO_LATE = (
    "the backward pass has read a weight after it was stepped. List in `keep` each weight that "
    "recompute segments share, or that one of them reads through detach() or under no_grad."
)

_set_class = vars(object)["__class__"].__set__  # past a parameter's own, slow `__setattr__`


def can_guard(param: Tensor) -> bool:
    """Returns False for a plain tensor, whose class Python cannot change."""
    return type(param) is not paddle.Tensor


def guard(params: Iterable[Tensor]) -> None:
    for param in filter(can_guard, params):
        own: type = type(param)
        _set_class(param, _guarded_class(own))


def unguard(params: Iterable[Tensor]) -> None:
    for param in params:
        if hasattr(param, "_unguarded"):
            _set_class(param, param._unguarded)


@functools.cache
def _guarded_class(own: type) -> type:
    gradients = dict.fromkeys(("grad", "grad_", "main_grad"), property(_refuse_gradient))
    members = {"__slots__": (), "_unguarded": own, "numpy": _numpy, **gradients}
    return type(own.__name__, (own,), members)


def _refuse_gradient(param: Tensor) -> NoReturn:
    raise Unsupported(
        f"the gradient of parameter {param.name} is gone, since step_in_backward has stepped it. "
        "To clip, give the optimizer a ClipGradByNorm or ClipGradByValue. To read a gradient or "
        "to add to it, list its parameter in `keep`."
    )


def _numpy(param: Tensor, *arguments: Any) -> Any:
    """Unlike the operators, Paddle's `numpy` does not raise for a weight that is hidden."""
    if not param._is_initialized():
        raise Unsupported(f"{param.name}: {READ_TOO_LATE}")
    return paddle.Tensor.numpy(param, *arguments)
