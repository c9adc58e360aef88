"""Turning a stock optimizer that has just been built into one of ours."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .. import backends
from ..adamw import AdamWCustom
from ..adamw_mini import AdamWMini
from ..common.errors import Unsupported
from ..facade.from_model import showing, shown_model
from ..muon import Muon
from ..optimizer import FusedOptimizer, own_core
from ..paddle_api import compat, discovery
from ..paddle_api.optimizers import parameters_of
from . import main_grad, trainer
from .as_stock import rebuild_as, warn_of_fallback
from .launch import Options
from .stock_groups import ADAM_OPTIONS, SERVED


def take_over(optimizer: Any, options: Options, count: Callable[[], None]) -> None:
    if isinstance(optimizer, FusedOptimizer):
        return
    first, before = type(optimizer), dict(vars(optimizer))
    try:
        _become_ours(optimizer, options)
        _announce(optimizer, options)
    except Unsupported as error:
        optimizer.__class__, optimizer.__dict__ = first, before
        if options != Options():
            raise
        return warn_of_fallback(optimizer, error)
    count()


def _become_ours(optimizer: Any, options: Options) -> None:
    params = parameters_of(optimizer)
    ours, model = SERVED[optimizer.stock_class.__name__].ours, None
    if not paddle.in_dynamic_mode():
        raise Unsupported("it is in a static graph")
    if options == Options():
        backends.choose("native", {compat.device_of(compat.place_of(param)) for param in params})
    if options.mini and ours is AdamWCustom:
        ours, model = AdamWMini, _owner_of(params)
    rebuild_as(ours, optimizer, _keywords(options), options == Options(), model)


def _keywords(options: Options) -> dict[str, Any]:
    return {
        key: value for key, value in options._asdict().items() if key not in ("mini", "grad_format")
    }


def _announce(optimizer: FusedOptimizer, options: Options) -> None:
    """It raises for what would otherwise fail at the first step or save."""
    core = own_core(optimizer)
    inventory, groups = core.inventory, core.resolved_groups()
    params = [slot.param for slot in inventory.registry.slots]
    size = inventory.planned_bytes(groups)
    backend = backends.choose("auto", {compat.device_of(compat.place_of(p)) for p in params})
    if options.grad_format == "bfloat16":
        main_grad.watch(optimizer)
    if caller := _calling_trainer():
        trainer.check_arguments(caller.args, {**groups[0], **_keywords(options)})
        trainer.adopt(caller)
    print(
        f"paddle_opt_ext: {type(optimizer).__name__} runs as {inventory.algorithm.name}, "
        f"{type(backend).__name__.lower()} backend, "
        f"{sum(int(param._numel()) for param in params):,} parameters in {len(params)} tensors, "
        f"{size:,} bytes of state",
        file=sys.stderr,
        flush=True,
    )


def _calling_trainer() -> Any:
    callers = discovery.callers_running("create_optimizer")
    return next((caller for caller in callers if hasattr(caller, "_wrap_model")), None)


def _owner_of(params: list[Tensor]) -> paddle.nn.Layer:
    """No optimizer is shown the model, so the outermost layers with these parameters are sought."""
    wanted = set(map(id, params))
    layers = discovery.live_layers()
    inner = {id(child) for layer in layers for child in layer.children()}
    roots = [layer for layer in layers if id(layer) not in inner]
    roots = [layer for layer in roots if wanted & set(map(id, layer.parameters()))]
    whole = [layer for layer in roots if wanted <= set(map(id, layer.parameters()))]
    model = whole[0] if len(whole) == 1 else paddle.nn.LayerList(roots)
    if strays := wanted - set(map(id, model.parameters())):
        warnings.warn(
            f"paddle_opt_ext could not find the layers of {len(strays)} of {len(wanted)} "
            "parameters, and treats those by their generated names and shapes alone",
            stacklevel=5,
        )
    return model


@functools.cache
def muon_class(options: Options, count: Callable[[], None]) -> type:
    """For Paddles that have none. Theirs takes any keyword, and PaddleFormers counts on that."""

    def initialize(
        self: Muon, learning_rate: Any = 0.02, parameters: Any = None, *more: Any, **keywords: Any
    ) -> None:
        keywords |= {f"adam_{key}": keywords.pop(key) for key in ADAM_OPTIONS if key in keywords}
        for read_by_the_model in ("muon_qkv_update_mode", "muon_ffn_split"):
            keywords.pop(read_by_the_model, None)
        if isinstance(patterns := keywords.get("muon_exclude_patterns"), list):
            # PaddleFormers' pattern for routers, which must not take in mlp.gate_proj.
            patterns = [f"{text}." if text == "mlp.gate" else text for text in patterns]
            keywords["muon_exclude_patterns"] = patterns
        parameters = list(parameters or ())
        groups = [each["params"] if isinstance(each, dict) else [each] for each in parameters]
        model = shown_model()
        if model is None:
            model = _owner_of([param for group in groups for param in group])
        with showing(model):
            Muon.__init__(self, learning_rate, parameters, *more, **(_keywords(options) | keywords))
        _announce(self, options)
        if paddle.distributed.get_rank() == 0:
            print(self.routing_summary(), file=sys.stderr, flush=True)
        count()

    return type("Muon", (Muon,), {"__init__": initialize, "__module__": "paddle.optimizer"})
