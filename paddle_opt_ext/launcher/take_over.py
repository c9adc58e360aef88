"""Turning a stock optimizer that has just been built into one of ours."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Collection
from typing import Any

import paddle
from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..optimizers import hooks
from ..optimizers.adamw import AdamWCustom
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.from_model import showing
from ..optimizers.muon import Muon
from ..paddle_api import compat, discovery
from ..paddle_api.optimizers import PaddleAttributes, parameters_of
from ..state import offloading
from ..trainers import main_grad, subclasses, trainer
from ..trainers.muon_arguments import muon_keywords
from ..trainers.subclasses import UPDATE_HOOK, LayerwiseRates
from . import overrides
from .as_stock import rebuild_as
from .command import Options
from .hand_back import warn_of_stock
from .replacements import patched_methods, replacement_of
from .stock_groups import SERVED

_OFFLOAD = "tensorwise_offload_optimizer"
# Paddle's classes that derive from Optimizer, and yet leave the update to another one.
_WRAPPER_MODULES = ("paddle.distributed.", "paddle.incubate.optimizer.modelaverage")


def take_over(optimizer: Any, options: Options) -> bool:
    """Turns an optimizer into one of ours, and returns whether it has.

    What cannot be served stays as it is, with a warning. With options, it is an error.
    """
    users_class, attributes = type(optimizer), dict(vars(optimizer))
    stock = getattr(users_class, "stock_class", None)  # which each replacement has
    if isinstance(optimizer, FusedOptimizer) or (stock is None and _is_wrapper(optimizer)):
        return False
    is_plain = options == Options()
    try:
        stock = stock or _stock_class_of_unreplaced(users_class)
        if not paddle.in_dynamic_mode():
            raise Unsupported("it is in a static graph")
        if is_plain:
            _refuse_what_would_differ(optimizer)
        fused, layerwise = _fused_overrides(optimizer, stock, is_plain)
        ours, keywords, model = _choose_class(optimizer, stock, options)
        with showing(model):
            rebuild_as(ours, stock, optimizer, keywords, is_plain, fused, layerwise)
        announce(optimizer, options)
    except Unsupported as refusal:
        optimizer.__class__, optimizer.__dict__ = users_class, attributes
        if not is_plain:
            message = f"paddle_opt_ext cannot give this {users_class.__name__} its options"
            raise Unsupported(f"{message}: {refusal}") from None
        warn_of_stock(optimizer, refusal)
        return False
    return True


def _is_wrapper(optimizer: Any) -> bool:
    if type(optimizer).__module__.startswith(_WRAPPER_MODULES):
        return True
    arguments = discovery.arguments_of_constructors(optimizer).values()
    inner = [each for each in arguments if each is not optimizer]
    return any(hasattr(type(each), "clear_grad") and hasattr(each, "step") for each in inner)


def _stock_class_of_unreplaced(cls: type) -> type:
    """Raises for all but PaddleFormers' classes, which take AdamW from its own module."""
    if subclasses.paddleformers_name(cls):
        return paddle.optimizer.adamw.AdamW
    name = next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("paddle."))
    if name in SERVED:
        raise Unsupported(f"its class did not come from paddle.optimizer.{name} after install()")
    raise Unsupported(f"the launcher serves only {', '.join(SERVED)}")


def _refuse_what_would_differ(optimizer: Any) -> None:
    backends.choose("native", _devices_of(parameters_of(optimizer)))  # or it raises
    betas = map(PaddleAttributes(optimizer).get, ("_beta1", "_beta2"))
    if any(isinstance(beta, Tensor) for beta in betas):
        raise Unsupported("for a beta that is a tensor, stock has another bias correction")
    is_mini = subclasses.paddleformers_name(type(optimizer)) == "AdamWMini"
    if is_mini and paddle.distributed.get_world_size() > 1:
        raise Unsupported("on several ranks it takes its means over each rank's piece")


def _fused_overrides(
    optimizer: Any, stock: type, is_plain: bool
) -> tuple[Collection[str], LayerwiseRates | None]:
    """Returns the overrides whose work our step does. Raises for those that rule it out."""
    cls = type(optimizer)
    names = hooks.overridden(optimizer)
    if issubclass(cls, replacement_of(stock)):
        names = names | patched_methods(replacement_of(stock))
    taken = {name for name in names if hasattr(stock, name) or hasattr(FusedOptimizer, name)}
    overridden = {name for name in taken if not name.startswith("__")}

    if overridden == {UPDATE_HOOK} and subclasses.is_layerwise(optimizer):
        try:
            return overridden, LayerwiseRates(cls, optimizer, is_plain)
        except Unsupported:
            if is_plain:
                raise
    paddleformers = subclasses.paddleformers_name(cls)
    fused = subclasses.PADDLEFORMERS_METHODS[paddleformers] if paddleformers else set()
    unknown = overridden - fused
    if unknown and (is_plain or paddleformers):  # so it may compute anything
        raise Unsupported(f"it overrides {', '.join(sorted(unknown))}")
    # With options, its hooks are called for each parameter, and must reach our update.
    if UPDATE_HOOK in unknown - vars(optimizer).keys():
        users_classes = [base for base in cls.__mro__ if not base.__module__.startswith("paddle.")]
        methods = [value for base in users_classes for value in vars(base).values()]
        if not any(map(_calls_update, methods)):
            raise Unsupported(f"it has a rule of its own: its {UPDATE_HOOK} never calls Paddle's")
    return fused, None


def _calls_update(function_or_code: Any) -> bool:
    code = function_or_code
    if inspect.isfunction(code):
        code = inspect.unwrap(code).__code__
    if not inspect.iscode(code):
        return False
    return UPDATE_HOOK in code.co_names or any(map(_calls_update, code.co_consts))


def _choose_class(
    optimizer: Any, stock: type, options: Options
) -> tuple[type, dict[str, Any], paddle.nn.Layer | None]:
    """Returns the class of ours that serves, its keywords, and the model if it needs to see one."""
    ours, keywords, model = SERVED[stock.__name__].ours, format_keywords(options), None
    paddleformers = subclasses.paddleformers_name(type(optimizer))
    given = discovery.arguments_of_constructors(optimizer) if paddleformers else {}
    amsgrad = PaddleAttributes(optimizer).get("_amsgrad")
    if paddleformers and amsgrad:
        raise Unsupported("PaddleFormers' class ignores amsgrad")
    if given.get("accuracy_target"):
        raise Unsupported("with accuracy_target, it rounds as another framework does")

    if ours is AdamWCustom and options.muon:
        if amsgrad or PaddleAttributes(optimizer).get("_lazy_mode"):
            raise Unsupported("Muon has neither amsgrad nor lazy_mode")
        ours, model = Muon, owner_of(parameters_of(optimizer))
        keywords |= muon_keywords(getattr(_calling_trainer(), "args", None))
    elif ours is AdamWCustom and options.mini:
        ours, model = AdamWMini, owner_of(parameters_of(optimizer))
    elif paddleformers == "AdamWMini":
        ours = AdamWMini
        keywords["partition"] = "tensor"

    offloads = given.get(_OFFLOAD) or trainer.offloads(getattr(_calling_trainer(), "args", None))
    if ours is AdamWCustom:
        keywords["quantization_config"] = given.get("quantization_config")
        keywords[_OFFLOAD] = bool(offloads or offloading.is_stock_patched())
    elif offloads:
        raise Unsupported(f"{_OFFLOAD} works only with AdamW's rule")
    overrides.check_names(options.overrides, ours)
    return ours, keywords | overrides.left_for_ours(options.overrides, stock), model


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
        trainer.check_arguments(caller.args, {**format_keywords(options), **groups[0]})
        if trainer.offloads(caller.args) and not inventory.config.offload:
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


def owner_of(params: list[Tensor]) -> paddle.nn.Layer:
    """Returns the outermost layers that have those parameters. Nobody shows us the model."""
    wanted = set(map(id, params))
    owners = discovery.models_of(params)
    model = owners[0] if len(owners) == 1 else paddle.nn.LayerList(owners)
    strays = wanted - set(map(id, model.parameters()))
    if strays:
        warnings.warn(
            f"paddle_opt_ext could not find the layers of {len(strays)} of {len(wanted)} "
            "parameters, and treats those by their generated names and shapes alone",
            stacklevel=5,
        )
    return model
