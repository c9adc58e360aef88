"""Putting our classes in the place of Paddle's."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from ..common import checks
from . import launch
from .loop_patches import LoopPatches

_NAMES = ("AdamW", "Adam", "Momentum", "Lamb", "SGD", "RMSProp")
_FORWARDED = (
    *("step", "set_lr", "state_dict", "set_state_dict", "load_state_dict", "sharded_state_dict"),
    *("_apply_optimize", "_append_optimize_op", "_create_accumulators", "_finish_update"),
)


def _late() -> Any:
    """Not before it is needed: the launcher calls us in the midst of any `import paddle`."""
    return importlib.import_module(".take_over", __package__)


class _Replacement(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Also for optimizers of code that got Paddle's class before it was replaced."""
        stock = vars(cls).get("stock_class")
        is_stock = (
            stock and isinstance(instance, stock) and not hasattr(type(instance), "stock_class")
        )
        return bool(is_stock) or super().__instancecheck__(instance)


class Installation:
    """What `install` returns. Leaving its `with` block gives Paddle its classes back."""

    current: Installation | None = None

    def __init__(
        self,
        options: launch.Options,
    ) -> None:
        self.options, self.replaced = options, 0
        self._outer, Installation.current = Installation.current, self
        self._before: list[tuple[object, str, object]] = []
        for name in _NAMES:
            stock = getattr(importlib.import_module(f"paddle.optimizer.{name.lower()}"), name)
            self._patch(paddle.optimizer, name, _replacement(stock))
        if "Muon" not in vars(paddle.optimizer):
            self._patch(paddle.optimizer, "__getattr__", _supply)
            strategy = paddle.distributed.fleet.DistributedStrategy
            self._patch(strategy, "use_muon_sharding", property(lambda _: False, _keep_sharding))
        self._loop_patches = None if self._outer else LoopPatches()

    def _patch(self, owner: object, name: str, value: object) -> None:
        self._before.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, value)

    def count(self) -> None:
        self.replaced += 1
        _tell_launcher()

    def warn_if_idle(self) -> None:
        if not self.replaced:
            warnings.warn(
                f"paddle_opt_ext: {launch.NOTHING_REPLACED}. Call install() before importing "
                "code that names Paddle's classes.",
                stacklevel=2,
            )

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        Installation.current = self._outer
        for owner, name, before in self._before:
            setattr(owner, name, before) if before else delattr(owner, name)
        if self._loop_patches:
            self._loop_patches.undo()
        atexit.unregister(self.warn_if_idle)
        if error[0] is None:
            self.warn_if_idle()


@functools.cache
def _replacement(stock: Any) -> type:
    """Stock's class, whose instances turn into ours once stock's constructor has run."""

    @functools.wraps(stock.__init__)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        if vars(type(self)).get("is_joined"):  # as in type(optimizer)(...)
            self.__class__ = type(self).__bases__[0]
        stock.__init__(self, *arguments, **keywords)
        if installation := Installation.current:
            _late().take_over(self, installation.options, installation.count)

    body = {"__init__": initialize, "__module__": "paddle.optimizer", "__doc__": stock.__doc__}
    cls = _Replacement(stock.__name__, (stock,), {**body, "stock_class": stock})
    for name in filter(functools.partial(hasattr, stock), _FORWARDED):
        setattr(cls, name, _forwarding(cls, name))
    return cls


def _forwarding(cls: type, name: str) -> Callable[..., Any]:
    """A subclass may call AdamW.state_dict(self) in place of super(), and must reach ours too."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if cls not in type(self).__mro__:
            return getattr(cls.__bases__[0], name)(self, *arguments, **keywords)
        return getattr(super(cls, self), name)(*arguments, **keywords)

    return forward


def _supply(name: str) -> Any:
    if name != "Muon" or not (installation := Installation.current):
        raise AttributeError(f"module 'paddle.optimizer' has no attribute {name!r}")
    return _late().muon_class(installation.options, installation.count)


def _keep_sharding(strategy: Any, wanted: bool) -> None:
    """PaddleFormers asks for a sharding that is made for Muon. Ours works under the usual ones."""


def install(
    *,
    moment_format: str = "float32",
    master_format: str = "float32",
    skip_nonfinite: bool = False,
    mini: bool = False,
) -> Installation:
    """Replaces AdamW, Adam, Momentum and Lamb in paddle.optimizer, and supplies Muon.

    It also folds GradScaler's pass into the step, and fuses the suites' weight averages.
    Without options, the results and the checkpoints are stock Paddle's, and what cannot be served
    stays stock, with a warning. With any, that is an error. `mini` turns AdamW into Adam-mini.
    """
    options = launch.Options(
        checks.choice("moment_format", moment_format, launch.MOMENT_FORMATS),
        checks.choice("master_format", master_format, launch.MASTER_FORMATS),
        checks.flag("skip_nonfinite", skip_nonfinite),
        checks.flag("mini", mini),
    )
    installation = Installation(options)
    atexit.register(installation.warn_if_idle)
    return installation


def install_for_launcher() -> None:
    if settings := os.environ.get(launch.VARIABLE):
        Installation(launch.Options(**json.loads(settings)["options"]))


def _tell_launcher() -> None:
    if settings := os.environ.get(launch.VARIABLE):
        with contextlib.suppress(FileNotFoundError):  # it has ended, or is on another machine
            Path(json.loads(settings)["marker"]).touch()
