"""The classes that take the place of Paddle's optimizers.

Each derives from Paddle's class and behaves as it does. It adds one thing: once Paddle's
constructor has run, the current installation gets the new optimizer, and may take it over.
"""

from __future__ import annotations

import abc
import copyreg
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

# The open ones, of which the last counts.
installations: list[Any] = []

_FORWARDED = (
    "step",
    "set_lr",
    "state_dict",
    "set_state_dict",
    "load_state_dict",
    "sharded_state_dict",
    "_apply_optimize",
    "_append_optimize_op",
    "_create_accumulators",
    "_finish_update",
)


class _Replacement(abc.ABCMeta):
    """The metaclass. It derives from ABCMeta, so that a user's subclass may be abstract."""

    def __instancecheck__(cls, instance: object) -> bool:
        """Also accepts the optimizers of code that got Paddle's class before it was replaced."""
        stock = vars(cls).get("stock_class")
        if stock is None:  # a user's subclass
            return super().__instancecheck__(instance)
        # All of ours derive from AdamW, so one that was taken over goes by what it was.
        return isinstance(instance, stock) and getattr(instance, "stock_class", stock) is stock


@functools.cache
def replacement_of(stock: Any) -> type:
    """Returns the class that stands in for one of Paddle's."""

    @functools.wraps(stock.__init__)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        if "_paddle_opt_ext" in vars(self):  # it is called again, and the class must change back
            super(cls, self).__init__(*arguments, **keywords)
        else:
            construct(stock.__init__, self, *arguments, **keywords)
        if installations:
            installations[-1].notice(self)

    body = {
        "__init__": initialize,
        "__module__": "paddle.optimizer",
        "__doc__": stock.__doc__,
        "stock_class": stock,
    }
    cls: Any = _Replacement(stock.__name__, (stock,), body)
    for name in _FORWARDED:
        if hasattr(stock, name):
            setattr(cls, name, _forwarding(cls, name))
    cls._as_made = dict(vars(cls))
    return cls


def construct(constructor: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
    """Runs stock's constructor with the `overrides` that it takes, also under Muon's names.

    They go to it, and not to ours, since it deals them out to groups and parameters.
    """
    given = installations[-1].options.overrides if installations else {}
    overrides = {name.removeprefix("adam_"): value for name, value in given.items()}
    call_with(overrides, constructor, *arguments, **keywords)


def call_with(
    overrides: Mapping[str, Any], function: Callable[..., None], /, *arguments: Any, **keywords: Any
) -> None:
    """Calls the function with those overrides that it takes, also over positional arguments."""
    if not overrides:
        return function(*arguments, **keywords)
    signature = inspect.signature(function)
    call = signature.bind_partial(*arguments, **keywords)
    call.arguments.update(
        {name: overrides[name] for name in overrides.keys() & signature.parameters}
    )
    return function(*call.args, **call.kwargs)


def patched_methods(replacement: type) -> set[str]:
    """Returns the names that a program has set on a replacement, as it might on Paddle's class."""
    patched = set()
    for name, value in vars(replacement).items():
        if getattr(value, "__globals__", {}).get("__name__") == "paddle.profiler.utils":
            value = value.__wrapped__  # Paddle's profiler wraps `step` only to time it
        if vars(replacement)["_as_made"].get(name, replacement) is not value:
            patched.add(name)
    return patched


def _forwarding(cls: type, name: str) -> Callable[..., Any]:
    """Returns a method that passes the call on to the next class.

    A subclass may call `AdamW.state_dict(self)` in place of `super()`, and must reach ours too.
    """

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if cls not in type(self).__mro__:
            return getattr(cls.__bases__[0], name)(self, *arguments, **keywords)
        return getattr(super(cls, self), name)(*arguments, **keywords)

    return forward


def _pickled(cls: type) -> Any:
    """Pickles a replacement as whatever class has its name in the process that opens it."""
    stock = vars(cls).get("stock_class")
    if stock is None:
        return cls.__qualname__
    return pkgutil.resolve_name, (f"paddle.optimizer:{stock.__name__}",)


copyreg.pickle(_Replacement, _pickled)
