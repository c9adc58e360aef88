"""Turning a stock optimizer that has just been built into one of ours.

Stock's constructor has run, so its checks and its side effects on parameters stay. The object
changes its class to one that also derives from ours, and our constructor runs on it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from typing import Any

import paddle
from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..optimizers import hooks
from ..optimizers.adamw import AdamWCustom
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import FusedOptimizer
from ..optimizers.core import ReadBy
from ..optimizers.from_model import showing
from ..optimizers.muon import Muon
from ..paddle_api import discovery
from ..paddle_api.optimizers import PaddleAttributes, parameters_of
from ..state import offloading
from ..state.groups import attribute_of
from ..trainers import subclasses, trainer
from ..trainers.muon_arguments import muon_keywords, with_muons_names
from ..trainers.subclasses import UPDATE_HOOK, LayerwiseRates
from .as_stock import AsStock
from .command import Options
from .hand_back import warn_of_stock
from .options import announce, calling_trainer, devices_of, keywords_for, owner_of
from .replacements import patched_methods, replacement_of
from .stock_groups import SERVED, StockGroups, groups_of

_OFFLOAD = "tensorwise_offload_optimizer"
# Paddle's classes that derive from Optimizer, and yet leave the update to another one.
_WRAPPER_MODULES = ("paddle.distributed.", "paddle.incubate.optimizer.modelaverage")
# The attributes that our constructor sets, and that stock's values must not replace.
_OURS_ALONE = {
    "_accumulators",
    "_master_weights",
    "_grad_clip",
    "_multi_precision",
    "_parameter_list",
    "_param_groups",
}


def take_over(optimizer: Any, options: Options, idle_options: set[str]) -> None:
    """Turns an optimizer into one of ours.

    What cannot be served stays as it is, with a warning. With options, it is an error.
    """
    users_class: type = type(optimizer)
    attributes = dict(vars(optimizer))
    stock = getattr(users_class, "stock_class", None)  # which each replacement has
    if isinstance(optimizer, FusedOptimizer) or (stock is None and _is_wrapper(optimizer)):
        return
    is_plain = options == Options()
    try:
        stock = stock or _stock_class_of_unreplaced(users_class)
        if not paddle.in_dynamic_mode():
            raise Unsupported("it is in a static graph")
        if is_plain:
            _refuse_what_would_differ(optimizer)
        fused, layerwise = _fused_overrides(optimizer, stock, is_plain)
        ours, keywords, model = _choose_class(optimizer, stock, options)
        optimizer.__class__ = _joined(users_class, ours, stock, frozenset(fused))
        with showing(model):
            _run_our_constructor(optimizer, ours, attributes, keywords)
        groups = groups_of(optimizer)
        groups.is_plain = is_plain
        groups.layerwise, groups.has_layerwise_rates = layerwise, layerwise is not None
        announce(optimizer, options, idle_options)
    except Unsupported as refusal:
        optimizer.__class__, optimizer.__dict__ = users_class, attributes
        if not is_plain:
            message = f"paddle_opt_ext cannot give this {users_class.__name__} its options"
            raise Unsupported(f"{message}: {refusal}") from None
        warn_of_stock(optimizer, refusal)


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
    backends.choose("native", devices_of(parameters_of(optimizer)))  # or it raises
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
    ours, keywords, model = SERVED[stock.__name__].ours, {}, None
    attributes, args = PaddleAttributes(optimizer), getattr(calling_trainer(), "args", None)
    paddleformers = subclasses.paddleformers_name(type(optimizer))
    given = discovery.arguments_of_constructors(optimizer) if paddleformers else {}
    if paddleformers and attributes.get("_amsgrad"):
        raise Unsupported("PaddleFormers' class ignores amsgrad")
    if given.get("accuracy_target"):
        raise Unsupported("with accuracy_target, it rounds as another framework does")
    if attributes.get("_use_lowprecision_moment"):
        raise Unsupported("stock's use_lowprecision_moment rounds in another way")

    if ours is AdamWCustom and options.muon:
        if attributes.get("_amsgrad") or attributes.get("_lazy_mode"):
            raise Unsupported("Muon has neither amsgrad nor lazy_mode")
        ours, keywords, model = Muon, muon_keywords(args), owner_of(attributes.parameters)
    elif ours is AdamWCustom and options.mini:
        ours, model = AdamWMini, owner_of(attributes.parameters)
    elif paddleformers == "AdamWMini":
        ours, keywords = AdamWMini, {"partition": "tensor"}

    if ours is AdamWCustom:
        offloads = given.get(_OFFLOAD) or trainer.offloads(args) or offloading.is_stock_patched()
        keywords["quantization_config"] = given.get("quantization_config")
        keywords[_OFFLOAD] = bool(offloads)
    elif given.get(_OFFLOAD):
        raise Unsupported(f"{_OFFLOAD} works only with AdamW's rule")
    taken = inspect.signature(stock).parameters  # by stock's constructor: see `construct`
    overrides = {k: v for k, v in options.overrides.items() if k.removeprefix("adam_") not in taken}
    return ours, keywords_for(ours, options) | keywords | overrides, model


def _run_our_constructor(
    optimizer: Any, ours: Any, before: dict[str, Any], keywords: dict[str, Any]
) -> None:
    """Runs it with stock's attributes from `before` and with those keywords."""
    name, stocks = optimizer.stock_class.__name__, PaddleAttributes(optimizer)
    options = [*SERVED[name].group_options, *SERVED[name].other_options, "name", "grad_clip"]
    given = {key: before[attribute_of(key)] for key in options if attribute_of(key) in before}
    if ours is Muon:
        given = with_muons_names(given)
    has_masters = stocks.multi_precision or keywords["master_format"] != "float32"
    given |= {**keywords, "multi_precision": has_masters}
    accepted = inspect.signature(ours).parameters
    given = {key: value for key, value in given.items() if key in accepted}

    parameters = ReadBy(functools.partial(StockGroups, name, before), stocks.param_groups)
    ours.__init__(optimizer, stocks.rate, parameters=parameters, **given)
    vars(optimizer).update({key: value for key, value in before.items() if key not in _OURS_ALONE})


@functools.cache
def _joined(users_class: type, ours: type, stock: type, fused: frozenset[str]) -> type:
    """Returns the class of an optimizer that was taken over. The user's overrides come first.

    `fused` names those of them whose work our step does.
    """

    def reduce(self: Any, protocol: Any) -> Any:
        return unpickle, (users_class, stock.__name__, ours, fused), self.__getstate__()

    class Rebuilding(type(users_class)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            """Makes `type(optimizer)(...)` start from the user's class."""
            return users_class(*arguments, **keywords)

    bases = (AsStock, ours) if issubclass(ours, stock) else (AsStock, ours, stock)
    own = {"__module__": __name__, "stock_class": stock, "__reduce_ex__": reduce}
    serving = type(stock.__name__, bases, own)
    body = {name: getattr(serving, name) for name in fused}
    body |= {"__module__": "paddle.optimizer", hooks.FUSED_METHODS: fused}
    return Rebuilding(users_class.__name__, (users_class, serving), body)


def unpickle(users_class: type, name: str, ours: type, fused: frozenset[str] = frozenset()) -> Any:
    """Returns an optimizer without attributes, for a pickle to fill."""
    stock = next(base for base in reversed(users_class.__mro__) if base.__name__ == name)
    if users_class is stock:  # outside an installation
        users_class = replacement_of(stock)
    return object.__new__(_joined(users_class, ours, stock, fused))


# Pickles reach it from a public name, so that this module is free to move.
unpickle.__module__, unpickle.__qualname__ = "paddle_opt_ext", "install.unpickle"
