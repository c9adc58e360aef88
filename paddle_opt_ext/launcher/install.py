"""Putting our classes in the place of Paddle's."""

from __future__ import annotations

import atexit
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import paddle

from ..common import checks
from ..common.errors import Unsupported
from . import command as launch
from . import replacements
from .loop_patches import LoopPatches
from .startup import paddle_opt_ext_startup as startup

_NAMES = ("AdamW", "Adam", "Momentum", "Lamb", "SGD", "RMSProp")


def _late(module: str) -> Any:
    """Imports a module only when it is needed: the launcher calls us amid any `import paddle`."""
    return importlib.import_module(f".{module}", __package__)


class Installation:
    """What `install` returns. Leaving its `with` block gives Paddle its classes back."""

    current: Installation | None = None

    def __init__(self, options: launch.Options) -> None:
        self.options = options
        self.replaced = 0  # the optimizers that were taken over
        self._has_seen_any = False
        self._outer = Installation.current
        self._before: list[tuple[object, str, object]] = []
        Installation.current = self
        replacements.listeners.append(self._take_over)
        self._replace_classes()
        if self._outer is None:
            # Every optimizer passes one of these two: AdamW's constructor skips its base's.
            for cls in (paddle.optimizer.Optimizer, paddle.optimizer.adamw.AdamW):
                self._patch(cls, "__init__", _noticing(vars(cls)["__init__"]))
        if "Muon" not in vars(paddle.optimizer):
            self._patch(paddle.optimizer, "__getattr__", _supply)
            strategy = paddle.distributed.fleet.DistributedStrategy
            self._patch(strategy, "use_muon_sharding", property(lambda _: False, _keep_sharding))
        self._loop_patches = None if self._outer else LoopPatches()
        if options.grad_format == "bfloat16":
            for patch in importlib.import_module("..trainers.main_grad", __package__).PATCHES:
                self._patch(*patch)

    def _replace_classes(self) -> None:
        aliases = getattr(paddle, "optim", None)  # after Paddle 3.3, under torch's name
        for name in _NAMES:
            stock = getattr(importlib.import_module(f"paddle.optimizer.{name.lower()}"), name)
            replacement = replacements.replacement_of(stock)
            self._patch(paddle.optimizer, name, replacement)
            if getattr(aliases, name, None) is stock:
                self._patch(aliases, name, replacement)

    def _take_over(self, optimizer: Any) -> None:
        self._has_seen_any = True  # one that stays stock has said why
        if _late("take_over").take_over(optimizer, optimizer.stock_class, self.options):
            self.count(optimizer)

    def _patch(self, owner: object, name: str, value: object) -> None:
        self._before.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, value)

    def count(self, optimizer: Any) -> None:
        self.replaced += 1
        startup.call_off_warning()
        if self.options.mini or self.options.muon:
            self._rule_option.watch(optimizer)

    @functools.cached_property
    def _rule_option(self) -> Any:
        return _late("rule_option").RuleOption("mini" if self.options.mini else "muon")

    def warn_if_idle(self) -> None:
        if not (self.replaced or self._has_seen_any):
            warnings.warn(
                f"paddle_opt_ext: {startup.NOTHING_REPLACED}. Call install() before importing "
                "code that names Paddle's classes.",
                stacklevel=2,
            )

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        Installation.current = self._outer
        replacements.listeners.remove(self._take_over)
        for owner, name, before in self._before:
            if before is None:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        if self._loop_patches:
            self._loop_patches.undo()
        atexit.unregister(self.warn_if_idle)
        if error[0] is None:
            self.warn_if_idle()


def _noticing(constructor: Callable[..., None]) -> Callable[..., None]:
    """Returns Paddle's constructor, made to tell us of optimizers whose class was not replaced."""

    @functools.wraps(constructor)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        constructor(self, *arguments, **keywords)
        installation = Installation.current
        if installation is None or hasattr(type(self), "stock_class"):
            return
        if _late("take_over").notice_unreplaced(self, installation.options):
            installation.count(self)

    return initialize


def _supply(name: str) -> Any:
    """Is the `__getattr__` of paddle.optimizer."""
    installation = Installation.current
    if name != "Muon" or installation is None:
        raise AttributeError(f"module 'paddle.optimizer' has no attribute {name!r}")
    return _late("supplied_muon").muon_class(installation.options, installation.count)


def _keep_sharding(strategy: Any, wanted: bool) -> None:
    """PaddleFormers asks for a sharding that is made for Muon. Ours works under the usual ones."""


def install(
    *,
    moment_format: str = "float32",
    master_format: str = "float32",
    skip_nonfinite: bool = False,
    mini: bool = False,
    muon: bool = False,
    grad_format: str = "float32",
) -> Installation:
    """Replaces AdamW, Adam, Momentum, SGD, RMSProp and Lamb in paddle.optimizer. Supplies Muon.

    It also fuses the suites' weight averages.
    Without options, the results and the checkpoints are stock Paddle's, and what cannot be served
    stays stock, with a warning. With any, that is an error. `mini` turns AdamW into Adam-mini,
    and `muon` turns it into Muon; with either, a step before any AdamW is built is an error.
    `grad_format="bfloat16"` keeps the gradients of bfloat16 weights out of a float32 `main_grad`.
    """
    options = launch.Options(
        checks.choice("moment_format", moment_format, launch.MOMENT_FORMATS),
        checks.choice("master_format", master_format, launch.MASTER_FORMATS),
        checks.flag("skip_nonfinite", skip_nonfinite),
        checks.flag("mini", mini),
        checks.flag("muon", muon),
        grad_format=checks.choice("grad_format", grad_format, launch.GRAD_FORMATS),
    )
    if mini and muon:
        raise Unsupported("mini and muon both replace AdamW: choose one")
    installation = Installation(options)
    atexit.register(installation.warn_if_idle)
    return installation


def install_for_launcher() -> None:
    Installation(launch.Options(**startup.settings()["options"]))
