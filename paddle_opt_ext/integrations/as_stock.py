"""Our optimizers with stock Paddle's results, for `install`.

Stock's constructor runs first, so its checks and its side effects on parameters stay. The object
then changes its class to one that also derives from ours, and changes back if that cannot serve.
"""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from ..adam import Adam
from ..adamw import AdamWCustom
from ..checkpoint import save
from ..engine.parameters import Registry
from ..lamb import Lamb
from ..momentum import Momentum
from ..optimizer import FusedOptimizer, attribute_of
from ..paddle_api import compat
from ..rules.base import Group, Rule

ADAM_OPTIONS = ("beta1", "beta2", "epsilon")
# For each of stock's classes: ours, the options that stock reads from a group, and its others.
SERVED: dict[str, tuple[type, tuple[str, ...], tuple[str, ...]]] = {
    "AdamW": (
        AdamWCustom,
        (*ADAM_OPTIONS, "lazy_mode", "weight_decay"),
        ("amsgrad", "lr_ratio", "apply_decay_param_fun"),
    ),
    "Adam": (Adam, (*ADAM_OPTIONS, "lazy_mode"), ("amsgrad",)),
    "Momentum": (Momentum, ("momentum", "use_nesterov", "rescale_grad"), ()),
    "Lamb": (
        Lamb,
        (*ADAM_OPTIONS, "lamb_weight_decay", "exclude_from_weight_decay_fn"),
        ("always_adapt",),
    ),
}
CANNOT_SERVE = (TypeError, ValueError, RuntimeError)
_OURS_ALONE = {"_accumulators", "_master_weights", "_grad_clip", "_multi_precision"}
_OURS_ALONE |= {"_parameter_list", "_param_groups"}


def _always(param: Tensor) -> bool:
    return True


def _betas(groups: list[Group]) -> list[object]:
    return [(group.get("beta1"), group.get("beta2")) for group in groups]


class AsStock(FusedOptimizer):
    stock_class: Any
    _is_plain: bool  # without options: then checkpoints are stock's, and stock is the fallback
    _first_clip: object
    _last_groups: list[Group]

    def _register(
        self,
        group: dict[str, Any],
        registry: Registry,
        rule: Rule,
        fill_in: bool,
        late: bool = False,
    ) -> None:
        """The groups are the user's own dicts, so only the parameters are taken from them."""
        pairs = [(None, param) for param in group["params"]]
        if len(params := registry.add(pairs, len(self._groups))) != len(pairs):
            raise ValueError("a parameter is listed twice, and stock Paddle updates it twice")
        self._groups.append(group)
        self._members.append(params)
        self._parameter_list.extend(params)

    def _read_parameters(self, parameters: Any, registry: Registry, rule: Rule) -> None:
        self._parameter_list, self._groups, self._members = [], [], []
        self._grouped = isinstance(parameters[0], dict)
        self._param_groups = self._groups if self._grouped else self._parameter_list
        for group in parameters if self._grouped else [{"params": parameters}]:
            self._register(group, registry, rule, fill_in=False)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._give_up(ValueError("a group was added after construction"))
        self._add_param_group(param_group)

    def _resolve(self, index: int, group: Group, defaults: Group, rate: Any) -> Group:
        """Stock has moved a group's rate and regularizer to its parameters, and skips the rest."""
        name, own = self.stock_class.__name__, {}
        if self._grouped:
            own = {key: group.get(key, self._stock_defaults.get(key)) for key in SERVED[name][1]}
            own = {key: value for key, value in own.items() if key in group or value is not None}
            if not self._follows_wrappers_clip(group):
                own["grad_clip"] = group.get("grad_clip")
        values = {**defaults, **own}
        if name == "Momentum":
            method, coefficient = (
                group.get(key, getattr(self, f"_{key}", None))
                for key in ("regularization_method", "regularization_coeff")
            )
            own["weight_decay"] = coefficient if method == "l2_decay" else None
            if values["rescale_grad"] != 1 and compat.default_place().is_cpu_place():
                raise ValueError("on the CPU, stock Paddle ignores rescale_grad")
            if own["weight_decay"] and self.regularization:
                raise ValueError("a group's L2 decay comes on top of another regularizer")
        if name == "Lamb" and not (values["lamb_weight_decay"] or values["always_adapt"]):
            own["exclude_from_layer_adaptation_fn"] = _always
        return super()._resolve(index, own, {**defaults, "clip_key": index}, rate)

    def _follows_wrappers_clip(self, group: Group) -> bool:
        """A wrapper would have put its clip into stock's groups too. Others' are ignored there."""
        is_wrappers = type(self._clip).__module__.startswith("paddle.distributed.")
        return is_wrappers and group.get("grad_clip") is self._first_clip

    def _resolve_groups(self, edited: Mapping[int, dict[str, Any]] | None = None) -> list[Group]:
        groups = super()._resolve_groups(edited)
        if (
            self._is_plain
            and not self._engine.is_fresh
            and _betas(groups) != _betas(self._last_groups)
        ):
            raise ValueError("a beta was changed, after which stock's bias correction differs")
        self._last_groups = groups
        return groups

    def _or_stock(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """A step that we refuse has changed nothing, so stock can take it."""
        steps = self._engine.steps
        try:
            if compat.in_to_static_mode():
                raise RuntimeError("the step is part of a static graph")
            return getattr(super(), method)(*arguments, **keywords)
        except CANNOT_SERVE as error:
            if not isinstance(self, AsStock) or self._engine.steps != steps:
                raise
            self._give_up(error)
        return getattr(self.stock_class, method)(self, *arguments, **keywords)

    @compat.untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with paddle.set_grad_enabled(True):
                loss = closure()
        self._or_stock("step")
        return loss

    @compat.untraced
    def _apply_optimize(self, *arguments: Any, **keywords: Any) -> Any:
        return self._or_stock("_apply_optimize", *arguments, **keywords)

    def use_fusion_storage(self) -> None:
        self._or_stock("use_fusion_storage")

    def _give_up(self, cause: Exception) -> None:
        if not self._is_plain:
            raise cause
        engine, own = self._engine, self.__dict__
        slots = [
            slot
            for slot in (*engine.registry.slots, *engine.registry.stand_ins.values())
            if slot.state
        ]
        with paddle.no_grad():
            self._finish_pending_loads()
            run = save.Run(engine, slots, self._last_groups, self._learning_rate)
            state = save.stock_state_dict(run, copy=False)
        if engine.adapter.wrapper is not None:
            for name in engine.adapter.takes_over:
                vars(engine.adapter.outer).pop(name, None)
        elif self._grouped:
            own["_parameter_list"] = self._param_groups
        for group in filter(self._follows_wrappers_clip, self._groups):
            group["grad_clip"] = self._clip
        own.update(_grad_clip=self._clip, _accumulators=defaultdict(dict), _master_weights={})
        own["_shard_fn"] = own.get("_sharding_stage")
        del own["_engine"]
        self.__class__ = type(self).__bases__[0]
        self.stock_class.set_state_dict(self, state)
        if engine.adapter.wrapper is None:  # or stock would look there for any new parameter, too
            self.helper = paddle.base.layer_helper.LayerHelper(type(self).__name__)
            block = paddle.static.default_main_program().global_block()
            with paddle.no_grad():
                self.stock_class._create_accumulators(self, block, [slot.param for slot in slots])
            self._accumulators_holder = {}
        warn_of_fallback(self, cause)

    def state_dict(self) -> dict[str, Any]:
        if not self._is_plain:
            return super().state_dict()
        with paddle.no_grad(), self._engine.lock:
            return save.stock_state_dict(self._snapshot(), copy=False, create=False)

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Stock keeps its own constant rate, and takes some checkpoints that we would not."""
        rate, has_state = self._learning_rate, bool(state_dict.keys() - {"LR_Scheduler"})
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the checkpoint's learning rate")
                report = super().set_state_dict(state_dict, strict and has_state)
        except ValueError as error:
            if "format_version" in state_dict:
                raise
            self._give_up(error)
            return self.stock_class.set_state_dict(self, state_dict)
        if isinstance(rate, float):
            self.set_lr(rate)
        return report

    load_state_dict = set_state_dict

    def sharded_state_dict(self, model: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:  # type: ignore[override]
        return super().sharded_state_dict(model, **{"stock_keys": self._is_plain, **keywords})

    def __reduce_ex__(self, protocol: Any) -> Any:
        first, ours = type(self).__bases__[0], type(self).__bases__[1].__bases__[1]
        return _blank, (first, self.stock_class.__name__, ours), self.__getstate__()


def rebuild_as(
    ours: Any, optimizer: Any, keywords: dict[str, Any], is_plain: bool, model: object
) -> None:
    """Runs our constructor on a stock optimizer, with its arguments and those keywords."""
    stock, stocks = optimizer.stock_class, dict(vars(optimizer))
    if stocks.get("_use_lowprecision_moment"):
        raise ValueError("stock's use_lowprecision_moment rounds in another way")
    _, grouped, others = SERVED[stock.__name__]
    given = {k: stocks[attribute_of(k)] for k in (*grouped, *others) if attribute_of(k) in stocks}
    given |= keywords | {"name": stocks["_name"], "grad_clip": stocks["_grad_clip"]}
    given["multi_precision"] = stocks["_multi_precision"] or keywords["master_format"] != "float32"

    if model is not None:
        optimizer.model = model  # until the constructor has read it
    optimizer.__class__ = joined(optimizer.__class__, ours, stock)
    optimizer._is_plain, optimizer._first_clip = is_plain, stocks["_grad_clip"]
    optimizer._stock_defaults = stocks.get("_default_dict", {})
    ours.__init__(optimizer, stocks["_learning_rate"], parameters=stocks["_param_groups"], **given)
    vars(optimizer).update({key: value for key, value in stocks.items() if key not in _OURS_ALONE})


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
