"""Which subclasses of Paddle's optimizers the launcher can take over."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from ..common.errors import Unsupported
from ..optimizers.base import FusedOptimizer
from .replacements import added_to

UPDATE_HOOK = "_append_optimize_op"

# PaddleFormers' own optimizers, with the methods in which they spell out a rule that we have.
# Only a copy that is known to have the same rules counts: PaddleNLP's AdamWMini has another.
_PADDLEFORMERS_MODULES = ("paddleformers.utils.optimizer", "paddlefleet.utils.optimizer")
_PADDLEFORMERS_METHODS = {
    "AdamWMini": {UPDATE_HOOK, "_add_moments_pows"},
    "AdamWCustom": {
        UPDATE_HOOK,
        "_add_moments_pows",
        "_create_accumulators",
        "_create_master_weight",
        "_is_dtype_fp16_or_bf16",
    },
}


def paddleformers_name(cls: type) -> str | None:
    """Returns "AdamWCustom" or "AdamWMini" for those classes of PaddleFormers, and else None."""
    if cls.__module__ in _PADDLEFORMERS_MODULES and cls.__name__ in _PADDLEFORMERS_METHODS:
        return cls.__name__
    return None


def paddleformers_methods(cls: type) -> set[str]:
    """Returns the methods of such a class that our step replaces. Raises if it has others."""
    known = _PADDLEFORMERS_METHODS[cls.__name__]
    refuse_overrides(cls, apart_from=known)
    return known


def overridden_methods(cls: type) -> list[str]:
    """Returns the names of Paddle's, and of ours, that a subclass defines anew."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("paddle.optimizer."):
            paddles = base
            break
        names |= added_to(base)
    is_taken = [name for name in names if hasattr(paddles, name) or hasattr(FusedOptimizer, name)]
    return sorted(name for name in is_taken if not name.startswith("__"))


def refuse_overrides(cls: type, apart_from: Collection[str] = ()) -> None:
    """Raises if a subclass overrides more than the constructor, and so may compute anything."""
    others = [name for name in overridden_methods(cls) if name not in apart_from]
    if others:
        raise Unsupported(f"it overrides {', '.join(others)}")


def refuse_own_rule(cls: type) -> None:
    """Raises if a subclass updates parameters without Paddle's update, and so without ours."""
    if UPDATE_HOOK not in overridden_methods(cls):
        return
    users_classes = [base for base in cls.__mro__ if not base.__module__.startswith("paddle.")]
    methods = [value for base in users_classes for value in vars(base).values()]
    if not any(_mentions(method, UPDATE_HOOK) for method in methods):
        raise Unsupported(f"it has a rule of its own: its {UPDATE_HOOK} never calls Paddle's")


def _mentions(function_or_code: Any, name: str) -> bool:
    code = function_or_code
    if inspect.isfunction(code):
        code = inspect.unwrap(code).__code__
    if not inspect.iscode(code):
        return False
    return name in code.co_names or any(_mentions(inner, name) for inner in code.co_consts)
