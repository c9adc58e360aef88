"""Our optimizers with stock Paddle's results, for `install`.

Stock's constructor runs first, so its checks and its side effects on parameters stay. The object
then changes its class to one that also derives from ours, and changes back if that cannot serve.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, cast

import paddle

from ..checkpoint import save
from ..common.errors import Unsupported
from ..engine.groups import attribute_of
from ..facade import old_pickles, pickles
from ..facade.core import reading_groups_with
from ..facade.from_model import showing
from ..optimizer import FusedOptimizer, own_core
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes, get_auxiliary
from .stock_groups import SERVED, StockGroups, always

_OURS_ALONE = {"_accumulators", "_master_weights", "_grad_clip", "_multi_precision"}
_OURS_ALONE |= {"_parameter_list", "_param_groups"}
_always = always  # as the pickles of version 0.2.0 name it


class AsStock(FusedOptimizer):
    stock_class: Any

    @compat.untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with paddle.set_grad_enabled(True):
                loss = closure()
        _ours_or_stocks(self, "step")
        return loss

    @compat.untraced
    def _apply_optimize(self, *arguments: Any, **keywords: Any) -> Any:
        return _ours_or_stocks(self, "_apply_optimize", *arguments, **keywords)

    def use_fusion_storage(self) -> None:
        _ours_or_stocks(self, "use_fusion_storage")

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        _give_up(self, Unsupported("a group was added after construction"))
        self._add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        if not _groups_of(self).is_plain:
            return super().state_dict()
        with own_core(self).checkpoints.saving() as run:
            return save.stock_state_dict(run, copy=False, create=False)

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Stock keeps its own constant rate, and takes some checkpoints that we would not."""
        rate = self._learning_rate
        has_state = bool(state_dict.keys() - {"LR_Scheduler"})
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the checkpoint's learning rate")
                report = super().set_state_dict(state_dict, strict and has_state)
        except Unsupported as refusal:
            if "format_version" in state_dict:
                raise
            _give_up(self, refusal)
            return self.stock_class.set_state_dict(self, state_dict)
        if isinstance(rate, float):
            self.set_lr(rate)
        return report

    load_state_dict = set_state_dict

    def sharded_state_dict(self, model: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:  # type: ignore[override]
        keywords.setdefault("stock_keys", _groups_of(self).is_plain)
        return super().sharded_state_dict(model, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        users_class, serving_class = type(self).__bases__
        ours = serving_class.__bases__[1]
        return _blank, (users_class, self.stock_class.__name__, ours), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.upgraded(state, type(self))
        own, version = state.pop("_paddle_opt_ext"), state.pop("_format_version")
        if "_is_plain" in state:  # version 0.2.0 kept these in attributes
            own["groups"] |= {
                "is_plain": state.pop("_is_plain"),
                "stock_defaults": state.pop("_stock_defaults"),
                "first_clip": state.pop("_first_clip"),
                "last_resolved": state.pop("_last_groups"),
            }
        self.__dict__.update(state, helper=None, _learning_rate_map={})
        make_groups = _groups_factory(self.stock_class, {})
        self._paddle_opt_ext = pickles.restored(PaddleAttributes(self), own, version, make_groups)
        _watch_betas(self)


def _groups_of(optimizer: AsStock) -> StockGroups:
    return cast(StockGroups, own_core(optimizer).groups)


def _groups_factory(stock: type, attributes: Mapping[str, Any]) -> Callable[..., StockGroups]:
    return functools.partial(StockGroups, stock_name=stock.__name__, stock_attributes=attributes)


def _watch_betas(optimizer: AsStock) -> None:
    groups, inventory = _groups_of(optimizer), own_core(optimizer).inventory
    if groups.is_plain:
        groups.betas_are_fixed = lambda: not inventory.is_fresh


def _ours_or_stocks(optimizer: AsStock, method: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls our method, or else stock's. A step that we refuse has changed nothing."""
    engine = own_core(optimizer).engine
    steps = engine.steps
    try:
        if compat.in_to_static_mode():
            raise Unsupported("the step is part of a static graph")
        return getattr(super(AsStock, optimizer), method)(*arguments, **keywords)
    except Unsupported as refusal:
        if not isinstance(optimizer, AsStock) or engine.steps != steps:
            raise
        _give_up(optimizer, refusal)
    return getattr(optimizer.stock_class, method)(optimizer, *arguments, **keywords)


def _give_up(optimizer: AsStock, cause: Unsupported) -> None:
    """Turns the optimizer back into stock's, with its state. With options, raises the cause."""
    core, groups = own_core(optimizer), _groups_of(optimizer)
    if not groups.is_plain:
        raise cause
    adapter = core.inventory.adapter
    with paddle.no_grad():
        core.checkpoints.finish_pending_load()
        slots = [slot for slot in core.inventory.registry.all_slots if slot.state]
        run = save.Run(core.inventory, slots, groups.last_resolved, core.attributes.rate)
        state = save.stock_state_dict(run, copy=False)

    attributes = optimizer.__dict__
    if adapter.wrapper is not None:
        for name in adapter.takes_over:
            vars(adapter.outer).pop(name, None)
    elif groups.were_given:
        attributes["_parameter_list"] = core.attributes.param_groups
    for group in filter(groups.follows_wrappers_clip, groups.dicts):
        group["grad_clip"] = core.attributes.clip
    attributes.update(_accumulators=defaultdict(dict), _master_weights={})
    attributes.setdefault("_shard_fn", None)
    del attributes["_paddle_opt_ext"]
    optimizer.__class__ = type(optimizer).__bases__[0]

    optimizer.stock_class.set_state_dict(optimizer, state)
    if adapter.wrapper is None:
        _create_stocks_accumulators(optimizer, [slot.param for slot in slots])
    unscale = get_auxiliary(optimizer, "unscale")
    if unscale:  # a GradScaler had left that to our step
        unscale()
    warn_of_fallback(optimizer, cause)


def _create_stocks_accumulators(optimizer: Any, params: list[paddle.Tensor]) -> None:
    """Makes stock take up its loaded state now, or it would look there for new parameters too."""
    optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
    block = paddle.static.default_main_program().global_block()
    with paddle.no_grad():
        optimizer.stock_class._create_accumulators(optimizer, block, params)
    optimizer._accumulators_holder = {}


def rebuild_as(
    ours: Any, optimizer: Any, keywords: dict[str, Any], is_plain: bool, model: Any
) -> None:
    """Runs our constructor on a stock optimizer, with its arguments and those keywords."""
    stock, before = optimizer.stock_class, dict(vars(optimizer))
    if before.get("_use_lowprecision_moment"):
        raise Unsupported("stock's use_lowprecision_moment rounds in another way")
    served = SERVED[stock.__name__]
    options = [*served.group_options, *served.other_options, "name", "grad_clip"]
    given = {key: before[attribute_of(key)] for key in options if attribute_of(key) in before}
    accepted = inspect.signature(ours).parameters
    given |= {key: value for key, value in keywords.items() if key in accepted}
    given["multi_precision"] = before["_multi_precision"] or keywords["master_format"] != "float32"

    optimizer.__class__ = joined(optimizer.__class__, ours, stock)
    with showing(model), reading_groups_with(_groups_factory(stock, before)):
        rate, parameters = before["_learning_rate"], before["_param_groups"]
        ours.__init__(optimizer, rate, parameters=parameters, **given)
    vars(optimizer).update({key: value for key, value in before.items() if key not in _OURS_ALONE})
    _groups_of(optimizer).is_plain = is_plain
    _watch_betas(optimizer)


@functools.cache
def _serving(ours: type, stock: type) -> type:
    bases = (AsStock, ours) if issubclass(ours, stock) else (AsStock, ours, stock)
    return type(stock.__name__, bases, {"__module__": __name__, "stock_class": stock})


@functools.cache
def joined(first: type, ours: type, stock: type) -> type:
    """The user's class comes first, so that its overrides do."""
    return type(first)(
        first.__name__,
        (first, _serving(ours, stock)),
        {"__module__": "paddle.optimizer", "is_joined": True},
    )


def _blank(first: type, name: str, ours: type) -> Any:
    stock = next(base for base in reversed(first.__mro__) if base.__name__ == name)
    return object.__new__(joined(first, ours, stock))


def warn_of_fallback(optimizer: object, cause: Exception) -> None:
    warnings.warn(
        f"paddle_opt_ext leaves this {type(optimizer).__name__} to stock Paddle: {cause}",
        stacklevel=4,
    )
