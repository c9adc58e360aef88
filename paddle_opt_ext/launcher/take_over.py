"""Deciding what becomes of a stock optimizer that has just been built."""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple, cast

import paddle
from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..optimizers.adamw import AdamWCustom
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.from_model import showing
from ..optimizers.muon import Muon
from ..paddle_api import compat, discovery
from ..paddle_api.optimizers import PaddleAttributes, parameters_of
from ..state import offloading
from ..state.groups import attribute_of
from ..trainers import main_grad, trainer
from . import subclasses
from .as_stock import rebuild_as
from .command import Options
from .hand_over import warn_of_stock
from .layerwise import LayerwiseRates, is_layerwise
from .stock_groups import SERVED, StockGroups

_OFFLOAD = "tensorwise_offload_optimizer"
# Paddle's classes that derive from Optimizer, and yet leave the update to another one.
_WRAPPER_MODULES = ("paddle.distributed.", "paddle.incubate.optimizer.modelaverage")


class _Choice(NamedTuple):
    """The class of ours that serves an optimizer, and what its constructor needs."""

    ours: type
    keywords: dict[str, Any]
    model: paddle.nn.Layer | None = None


def take_over(optimizer: Any, stock: type, options: Options) -> bool:
    """Turns an instance of `stock` into one of ours, and returns whether it has.

    What cannot be served stays as it is, with a warning. With options, it is an error.
    """
    if isinstance(optimizer, FusedOptimizer):
        return False
    users_class, attributes = type(optimizer), dict(vars(optimizer))
    try:
        _become_ours(optimizer, stock, options)
        announce(optimizer, options)
    except Unsupported as refusal:
        optimizer.__class__, optimizer.__dict__ = users_class, attributes
        _leave_to_stock(optimizer, options, refusal)
        return False
    return True


def notice_unreplaced(optimizer: Any, options: Options) -> bool:
    """Deals with an optimizer of a class that was not replaced. Returns whether it is served."""
    if isinstance(optimizer, FusedOptimizer) or _is_wrapper(optimizer):
        return False
    if subclasses.paddleformers_name(type(optimizer)):
        return take_over(optimizer, paddle.optimizer.adamw.AdamW, options)
    paddles = [base for base in type(optimizer).__mro__ if base.__module__.startswith("paddle.")]
    name = paddles[0].__name__
    if name in SERVED:
        cause = f"its class did not come from paddle.optimizer.{name} after install()"
    else:
        cause = f"the launcher serves only {', '.join(SERVED)}"
    _leave_to_stock(optimizer, options, Unsupported(cause))
    return False


def _leave_to_stock(optimizer: Any, options: Options, refusal: Unsupported) -> None:
    if options != Options():
        name = type(optimizer).__name__
        raise Unsupported(f"paddle_opt_ext cannot give this {name} its options: {refusal}")
    warn_of_stock(optimizer, refusal)


def _is_wrapper(optimizer: Any) -> bool:
    if type(optimizer).__module__.startswith(_WRAPPER_MODULES):
        return True
    arguments = discovery.arguments_of_constructors(optimizer).values()
    inner = [each for each in arguments if each is not optimizer]
    return any(hasattr(type(each), "clear_grad") and hasattr(each, "step") for each in inner)


def _become_ours(optimizer: Any, stock: type, options: Options) -> None:
    if not paddle.in_dynamic_mode():
        raise Unsupported("it is in a static graph")
    is_plain = options == Options()
    if is_plain:
        _refuse_what_would_differ(optimizer)
    fused, layerwise = _fused_methods(optimizer, is_plain)
    choice = _choose(optimizer, stock, options)
    with showing(choice.model):
        rebuild_as(choice.ours, stock, optimizer, choice.keywords, is_plain, fused)
    cast(StockGroups, own_core(optimizer).groups).layerwise = layerwise


def _refuse_what_would_differ(optimizer: Any) -> None:
    backends.choose("native", _devices_of(parameters_of(optimizer)))  # or it raises
    betas = [_option(optimizer, "beta1"), _option(optimizer, "beta2")]
    if any(isinstance(beta, Tensor) for beta in betas):
        raise Unsupported("for a beta that is a tensor, stock has another bias correction")
    is_mini = subclasses.paddleformers_name(type(optimizer)) == "AdamWMini"
    if is_mini and paddle.distributed.get_world_size() > 1:
        raise Unsupported("on several ranks it takes its means over each rank's piece")


def _fused_methods(optimizer: Any, is_plain: bool) -> tuple[set[str], LayerwiseRates | None]:
    """Returns the overrides whose work our step can do. Raises for those that rule it out."""
    cls = type(optimizer)
    if subclasses.paddleformers_name(cls):
        return subclasses.paddleformers_methods(cls), None
    if is_layerwise(optimizer):
        try:
            return {subclasses.UPDATE_HOOK}, LayerwiseRates(cls, optimizer, is_plain)
        except Unsupported:
            if is_plain:
                raise
    if is_plain:
        subclasses.refuse_overrides(cls)
    subclasses.refuse_own_rule(cls)
    return set(), None  # with options, its hooks are called for each parameter


def _choose(optimizer: Any, stock: type, options: Options) -> _Choice:
    ours, keywords = SERVED[stock.__name__].ours, format_keywords(options)
    paddleformers = subclasses.paddleformers_name(type(optimizer))
    given = discovery.arguments_of_constructors(optimizer) if paddleformers else {}
    amsgrad = _option(optimizer, "amsgrad")
    if paddleformers and amsgrad:
        raise Unsupported("PaddleFormers' class ignores amsgrad")
    if given.get("accuracy_target"):
        raise Unsupported("with accuracy_target, it rounds as another framework does")

    if ours is AdamWCustom and options.muon:
        if amsgrad or _option(optimizer, "lazy_mode"):
            raise Unsupported("Muon has neither amsgrad nor lazy_mode")
        # Version 3 is the one scaling that suits a rate meant for AdamW.
        choice = _Choice(Muon, {**keywords, "muon_version": 3}, owner_of(parameters_of(optimizer)))
    elif ours is AdamWCustom and options.mini:
        choice = _Choice(AdamWMini, keywords, owner_of(parameters_of(optimizer)))
    elif paddleformers == "AdamWMini":
        choice = _Choice(AdamWMini, {**keywords, "partition": "tensor"})
    else:
        choice = _Choice(
            ours, {**keywords, "quantization_config": given.get("quantization_config")}
        )

    if given.get(_OFFLOAD) or _trainer_offloads():
        if choice.ours is not AdamWCustom:
            raise Unsupported(f"{_OFFLOAD} works only with AdamW's rule")
        choice.keywords[_OFFLOAD] = True
    elif choice.ours is AdamWCustom and offloading.is_stock_patched():
        choice.keywords[_OFFLOAD] = True
    return choice


def _option(optimizer: Any, name: str) -> Any:
    return PaddleAttributes(optimizer).get(attribute_of(name))


def format_keywords(options: Options) -> dict[str, Any]:
    """Returns the options that every constructor of ours takes."""
    return {
        "moment_format": options.moment_format,
        "master_format": options.master_format,
        "skip_nonfinite": options.skip_nonfinite,
    }


def announce(optimizer: FusedOptimizer, options: Options) -> None:
    """Prints the launcher's line. Raises first for what would fail at the first step or save."""
    core = own_core(optimizer)
    inventory, groups = core.inventory, core.groups.resolve()
    params = [slot.param for slot in inventory.registry.slots]
    size = inventory.planned_bytes(groups)
    backend = backends.choose("auto", _devices_of(params))
    if options.grad_format == "bfloat16":
        main_grad.watch(optimizer)
    caller = _calling_trainer()
    if caller is not None:
        trainer.check_arguments(caller.args, {**groups[0], **format_keywords(options)})
        if _trainer_offloads() and not inventory.config.offload:
            raise Unsupported(f"{_OFFLOAD} works only with AdamW's rule")
        trainer.adopt(caller)

    elements = sum(int(param._numel()) for param in params)
    place = " in host memory" if inventory.config.offload else ""
    lines = [
        f"paddle_opt_ext: {type(optimizer).__name__} runs as {inventory.algorithm.name}, "
        f"{type(backend).__name__.lower()} backend, "
        f"{elements:,} parameters in {len(params)} tensors, {size:,} bytes of state{place}"
    ]
    if isinstance(optimizer, Muon) and paddle.distributed.get_rank() == 0:
        lines.append(optimizer.routing_summary())
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def _devices_of(params: list[Tensor]) -> set[tuple[int, int]]:
    return {compat.device_of(compat.place_of(param)) for param in params}


def _calling_trainer() -> Any:
    """Returns the Trainer that is building its optimizer, or None."""
    methods = ("create_optimizer", "create_optimizer_and_scheduler")  # a subclass may use either
    callers = (caller for name in methods for caller in discovery.callers_running(name))
    return next((caller for caller in callers if discovery.is_trainer(type(caller))), None)


def _trainer_offloads() -> bool:
    caller = _calling_trainer()
    return caller is not None and bool(getattr(caller.args, _OFFLOAD, False))


def owner_of(params: list[Tensor]) -> paddle.nn.Layer:
    """Returns the outermost layers that have those parameters. Nobody shows us the model."""
    wanted = set(map(id, params))
    layers = discovery.live_layers()
    inner = {id(child) for layer in layers for child in layer.children()}
    roots = [layer for layer in layers if id(layer) not in inner]
    owners = [layer for layer in roots if wanted & _ids_of_parameters(layer)]
    owners_of_all = [layer for layer in owners if wanted <= _ids_of_parameters(layer)]
    model = owners_of_all[0] if len(owners_of_all) == 1 else paddle.nn.LayerList(owners)

    strays = wanted - _ids_of_parameters(model)
    if strays:
        warnings.warn(
            f"paddle_opt_ext could not find the layers of {len(strays)} of {len(wanted)} "
            "parameters, and treats those by their generated names and shapes alone",
            stacklevel=5,
        )
    return model


def _ids_of_parameters(layer: paddle.nn.Layer) -> set[int]:
    return set(map(id, layer.parameters()))
