"""`install`: putting our classes in the place of Paddle's, and theirs back again.

The launcher runs this in the midst of any `import paddle`, which may be that of one of our own
modules. So the optimizers are imported only once they are needed.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import paddle

from ..common import checks
from ..common.attributes import replace_attribute
from ..common.errors import Unsupported
from ..trainers import main_grad
from ..trainers.suite_calls import CALLS
from .command import GRAD_FORMATS, MASTER_FORMATS, MOMENT_FORMATS, Options
from .replacements import construct, installations, replacement_of
from .startup import paddle_opt_ext_process as process

_NAMES = ("AdamW", "Adam", "Momentum", "Lamb", "SGD", "RMSProp")


class Installation:
    """What `install` returns. Leaving its `with` block gives Paddle its classes back."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._has_seen_any = False
        # Holds "mini" or "muon" until that option has met an AdamW.
        self._idle_options = {name for name in ("mini", "muon") if getattr(options, name)}
        self._undo = undo = contextlib.ExitStack()

        aliases = getattr(paddle, "optim", None)  # after Paddle 3.3, under torch's name
        for name in _NAMES:
            stock = getattr(importlib.import_module(f"paddle.optimizer.{name.lower()}"), name)
            replace_attribute(undo, paddle.optimizer, name, replacement_of(stock))
            if getattr(aliases, name, None) is stock:
                replace_attribute(undo, aliases, name, replacement_of(stock))
        if "Muon" not in vars(paddle.optimizer):
            replace_attribute(undo, paddle.optimizer, "__getattr__", self._supply_muon)
            # PaddleFormers asks for a sharding that is made for Muon. Ours needs none.
            strategy = paddle.distributed.fleet.DistributedStrategy
            always_off = property(lambda _: False, lambda _, wanted: None)
            replace_attribute(undo, strategy, "use_muon_sharding", always_off)
        if options.grad_format == "bfloat16":
            undo.enter_context(main_grad.without_main_grad())

        if not installations:  # or an outer installation has done this
            # Every optimizer passes one of these two: AdamW's constructor skips its base's.
            for cls in (paddle.optimizer.Optimizer, paddle.optimizer.adamw.AdamW):
                replace_attribute(undo, cls, "__init__", _noticing(vars(cls)["__init__"]))
            for name in CALLS.keys() & sys.modules.keys():
                self._fuse_averages(sys.modules[name])
            undo.enter_context(process.AfterImport(CALLS, self._fuse_averages))
        installations.append(self)
        undo.callback(installations.remove, self)

    def notice(self, optimizer: Any) -> None:
        """Takes over, if it can, an optimizer that Paddle's constructor has just built."""
        from .as_stock import Launched
        from .take_over import take_over

        self._has_seen_any |= hasattr(optimizer, "stock_class")  # if that stays stock, it says why
        take_over(optimizer, self.options, self._idle_options)
        self._has_seen_any |= isinstance(optimizer, Launched)  # as the supplied Muon is too

    def _supply_muon(self, name: str) -> type:
        """Is the `__getattr__` of paddle.optimizer."""
        if name != "Muon":
            raise AttributeError(f"module 'paddle.optimizer' has no attribute {name!r}")
        return self._muon

    @functools.cached_property
    def _muon(self) -> type:
        from .supplied_muon import muon_class

        return muon_class(self.options, self._idle_options)

    def _fuse_averages(self, suite: ModuleType) -> None:
        from ..trainers.suite_averages import fuse_averages

        fuse_averages(suite, self._undo)

    def warn_if_idle(self) -> None:
        if not self._has_seen_any:
            warnings.warn(
                f"paddle_opt_ext: {process.NOTHING_REPLACED}. Call install() before importing "
                "code that names Paddle's classes.",
                stacklevel=2,
            )

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        atexit.unregister(self.warn_if_idle)
        if error[0] is None:
            self.warn_if_idle()


def _noticing(constructor: Callable[..., None]) -> Callable[..., None]:
    """Returns Paddle's constructor, made to tell us of optimizers whose class was not replaced."""

    @functools.wraps(constructor)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        if not installations or hasattr(type(self), "stock_class"):
            return constructor(self, *arguments, **keywords)
        from ..trainers.subclasses import paddleformers_name

        if paddleformers_name(type(self)):
            construct(constructor, self, *arguments, **keywords)
        else:
            constructor(self, *arguments, **keywords)
        installations[-1].notice(self)

    return initialize


def install(
    *,
    moment_format: str = "float32",
    master_format: str = "float32",
    skip_nonfinite: bool = False,
    mini: bool = False,
    muon: bool = False,
    grad_format: str = "float32",
    overrides: Mapping[str, Any] | None = None,
) -> Installation:
    """Replaces AdamW, Adam, Momentum, SGD, RMSProp and Lamb in paddle.optimizer. Supplies Muon.

    It also fuses the suites' weight averages.
    Without options, the results and the checkpoints are stock Paddle's, and what cannot be served
    stays stock, with a warning. With any, that is an error. `mini` turns AdamW into Adam-mini,
    and `muon` turns it into Muon; with either, a step before any AdamW is built is an error.
    `grad_format="bfloat16"` keeps the gradients of bfloat16 weights out of a float32 `main_grad`.
    `overrides` are keywords of the class that serves, which go over the program's own. A name that
    this class lacks is an error.
    """
    options = Options(
        checks.choice("moment_format", moment_format, MOMENT_FORMATS),
        checks.choice("master_format", master_format, MASTER_FORMATS),
        checks.flag("skip_nonfinite", skip_nonfinite),
        checks.flag("mini", mini),
        checks.flag("muon", muon),
        grad_format=checks.choice("grad_format", grad_format, GRAD_FORMATS),
        overrides=dict(overrides or {}),
    )
    if mini and muon:
        raise Unsupported("mini and muon both replace AdamW: choose one")
    installation = Installation(options)
    atexit.register(installation.warn_if_idle)
    return installation
