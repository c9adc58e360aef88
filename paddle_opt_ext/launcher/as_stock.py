"""Our optimizers in the place of stock Paddle's, for `install`.

Stock's constructor runs first, so its checks and its side effects on parameters stay. The object
then changes its class to one that also derives from ours. Without options it is "plain": results
and checkpoints are stock's, and at the first thing that we cannot serve it changes back.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

import paddle

from ..checkpoint import save
from ..checkpoint.powers import betas_of
from ..checkpoint.read import Entry
from ..common.errors import Unsupported
from ..formats.weights import HALF_DTYPES
from ..optimizers import hooks
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import INSIDE_BACKWARD, FusedOptimizer, Gradients, own_core
from ..optimizers.core import Core, ReadBy
from ..optimizers.muon import Muon
from ..paddle_api import compat
from ..state.groups import attribute_of
from ..step.report import StepReport
from ..trainers.subclasses import LayerwiseRates
from .hand_back import forget_us, hand_back
from .replacements import installations, replacement_of
from .stock_entries import Accumulator, key_of, tensors_before_load, unused_buffers
from .stock_groups import SERVED, StockGroups, with_muons_names, without_rounding_error
from .stock_names import follow_renames

# The attributes that our constructor sets, and that stock's values must not replace.
_OURS_ALONE = {
    "_accumulators",
    "_master_weights",
    "_grad_clip",
    "_multi_precision",
    "_parameter_list",
    "_param_groups",
}
# The code that is known to ask `_accumulators` only for what we keep there.
_KNOWN_READERS = ("paddle", "paddleformers", "paddlenlp", "paddle_opt_ext", "inspect")


# By optimizer: "mini" or "muon", for as long as that option of its installation has met no AdamW.
_idle_options: weakref.WeakKeyDictionary[Launched, set[str]] = weakref.WeakKeyDictionary()


class Launched(FusedOptimizer):
    """The base of the launcher's optimizers, which check that its options have an effect."""

    def _paddle_opt_ext_share(self, idle_options: set[str]) -> None:
        """Other optimizers may train beside the AdamW, and be built before it. A step decides."""
        _idle_options[self] = idle_options
        for option, rule in (("mini", AdamWMini), ("muon", Muon)):
            if isinstance(self, rule):
                idle_options.discard(option)

    @contextlib.contextmanager
    def _paddle_opt_ext_stepping(self, gradients: Gradients | None = None) -> Iterator[None]:
        with super()._paddle_opt_ext_stepping(gradients):
            if not own_core(self).engine.steps:  # not sooner, for `amp.decorate` comes later
                _check_options(self)
            yield


def _check_options(optimizer: Launched) -> None:
    for option in _idle_options.get(optimizer, ()):
        raise Unsupported(
            f"the option {option} replaces only AdamW, but this program trains with "
            f"{type(optimizer).__name__} and has built no AdamW. Choose AdamW, or leave the "
            "option out."
        )
    core = own_core(optimizer)
    dtypes = {compat.dtype_name(slot.param) for slot in core.inventory.registry.slots}
    if core.groups.defaults()["master_format"] != "float32" and "bfloat16" not in dtypes:
        warnings.warn(
            "paddle_opt_ext: the master format saves nothing, since no weight is bfloat16. "
            "Level O1 keeps float32 weights: use O2, as in fp16_opt_level: O2.",
            stacklevel=2,
        )


class AsStock(Launched):
    stock_class: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Runs only when a program calls it again, which starts afresh with a stock optimizer."""
        groups, stock = _groups_of(self), self.stock_class
        if not (groups.is_plain or installations):
            raise Unsupported(
                "this optimizer would lose its options: build it anew under install()"
            )
        forget_us(self, own_core(self), groups)
        stock.__init__(self, *arguments, **keywords)

    # Steps.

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

    @contextlib.contextmanager
    def _paddle_opt_ext_stepping(self, gradients: Gradients | None = None) -> Iterator[None]:
        core, groups = own_core(self), _groups_of(self)
        if core.is_in_backward:
            raise Unsupported(f"a step {INSIDE_BACKWARD}")
        with core.engine.lock:
            if groups.steps_by_name or not core.engine.steps:  # others need not look at the names
                _follow_renames(self)
            if groups.has_layerwise_rates:
                if groups.layerwise is None:  # after unpickling, or a change of names
                    users_class = type(self).__bases__[0]
                    groups.layerwise = LayerwiseRates(users_class, self, groups.is_plain)
                groups.layerwise.before_step(self)
            groups.entries.before_step(core)
            try:
                with super()._paddle_opt_ext_stepping(gradients):
                    yield
            except BaseException:
                groups.entries.read_counts(core)
                raise
            groups.entries.after_step(core)
            if groups.is_plain:
                groups.key_numbers.draw(core.inventory)

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        core = own_core(self)
        if not core.engine.steps:
            _follow_renames(self)
        _groups_of(self).entries.start(core)
        super()._create_accumulators(block, parameters)

    def set_lr(self, value: float) -> None:
        _ours_or_stocks(self, "set_lr", without_rounding_error(value))

    @property
    def last_step(self) -> StepReport | None:
        """Stock has no such name, so a program may keep something of its own under it."""
        if "last_step" in vars(self):
            return vars(self)["last_step"]
        return super().last_step

    @last_step.setter
    def last_step(self, value: Any) -> None:
        self.__dict__["last_step"] = value

    # What only stock can do.

    def use_fusion_storage(self) -> None:
        _ours_or_stocks(self, "use_fusion_storage")

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        hand_back(self, Unsupported("a group was added after construction"))
        self._add_param_group(param_group)

    def _add_accumulator(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        hand_back(self, Unsupported(f"it adds the accumulator {name!r}, which we would not save"))
        return self._add_accumulator(name, *arguments, **keywords)

    @property
    def _accumulators(self) -> dict[str, Any]:
        """Ours lack the powers of β and `mean_grad`, so a program that looks here gets stock's."""
        reader = sys._getframe(1)
        if reader.f_code.co_name.startswith("_get_accumulator"):
            reader = reader.f_back or reader
        if reader.f_globals.get("__name__", "").partition(".")[0] not in _KNOWN_READERS:
            algorithm = own_core(self).inventory.algorithm
            if _groups_of(self).is_plain and (algorithm.powers or algorithm.saved_when_unused):
                hand_back(self, Unsupported("the program reads its _accumulators"))
        return self.__dict__["_accumulators"]

    @_accumulators.setter
    def _accumulators(self, accumulators: dict[str, Any]) -> None:
        self.__dict__["_accumulators"] = accumulators

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        groups = _groups_of(self)
        try:
            _catch_up(self)
            if not groups.is_plain:
                return super().state_dict()
            state = groups.entries.state_dict(own_core(self), groups.keeps_blocks)
        except Unsupported as refusal:
            return hand_back(self, refusal).state_dict(self)
        return groups.key_numbers.renumbered(state)

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Stock keeps its own constant rate, and takes some checkpoints that we would not."""
        core, groups, rate = own_core(self), _groups_of(self), self._learning_rate
        is_stocks = "format_version" not in state_dict
        is_empty = not state_dict.keys() - {"LR_Scheduler"}
        try:
            _catch_up(self)
            if groups.is_plain and is_stocks:
                _refuse_half_state(core)
            if strict and is_empty:
                _start_afresh(self)
            before = tensors_before_load(core) if groups.is_plain else {}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the checkpoint's learning rate")
                if groups.is_plain:  # stock then takes over, with the checkpoint as it is
                    warnings.filterwarnings("ignore", "the checkpoint has taken steps")
                report = super().set_state_dict(state_dict, strict and not is_empty)
            groups.entries.after_load(core, before)
            if groups.is_plain and is_stocks:
                _after_stock_load(self, state_dict)
        except Unsupported as refusal:
            if not is_stocks:
                raise
            return hand_back(self, refusal).set_state_dict(self, state_dict)
        if isinstance(rate, float):
            self.set_lr(rate)
        return report

    load_state_dict = set_state_dict

    def sharded_state_dict(self, model: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:  # type: ignore[override]
        groups = _groups_of(self)
        keywords.setdefault("stock_keys", groups.is_plain and not groups.keeps_blocks)
        try:
            _catch_up(self)
            return super().sharded_state_dict(model, **keywords)
        except Unsupported as refusal:
            if "saved_at" in keywords or not hasattr(self.stock_class, "sharded_state_dict"):
                raise
            stock = hand_back(self, refusal)
        return stock.sharded_state_dict(self, model)

    def export_float32_state(self) -> dict[str, Any]:
        _catch_up(self)
        return super().export_float32_state()

    # Pickles.

    def __reduce_ex__(self, protocol: Any) -> Any:
        _catch_up(self)
        users_class, serving_class = type(self).__bases__
        _, ours, *_ = serving_class.__bases__
        fused = hooks.fused_methods(self)
        return unpickle, (users_class, self.stock_class.__name__, ours, fused), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        super().__setstate__(state, functools.partial(StockGroups, self.stock_class.__name__, {}))
        _follow_renames(self)
        _watch(self)


def _groups_of(optimizer: AsStock) -> StockGroups:
    return cast(StockGroups, own_core(optimizer).groups)


# Ours first, and else stock's.


def _catch_up(optimizer: AsStock) -> None:
    """Takes up the names and the powers of β that a program has changed without telling us."""
    core = own_core(optimizer)
    with core.engine.lock:
        _follow_renames(optimizer)
        _groups_of(optimizer).entries.take_fills(core)


def _follow_renames(optimizer: AsStock) -> None:
    if follow_renames(own_core(optimizer).inventory):
        _groups_of(optimizer).layerwise = None  # which goes by name


def _ours_or_stocks(optimizer: AsStock, method: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls our method, and stock's if ours refuses. A refusal has changed nothing."""
    core = own_core(optimizer)
    steps = core.engine.steps
    try:
        if method in ("step", "_apply_optimize"):
            _refuse_changes(optimizer)
        return getattr(super(AsStock, optimizer), method)(*arguments, **keywords)
    except Unsupported as refusal:
        if not isinstance(optimizer, AsStock) or core.engine.steps != steps:
            raise
        stock = hand_back(optimizer, refusal)
    return getattr(stock, method)(optimizer, *arguments, **keywords)


def _refuse_changes(optimizer: AsStock) -> None:
    """Checks before a step what may have changed since construction, such as by `amp.decorate`."""
    if compat.in_to_static_mode():
        raise Unsupported("the step is part of a static graph")
    if _groups_of(optimizer).is_plain:
        for name in hooks.patched_onto(optimizer):
            raise Unsupported(f"its {name} was replaced")
        if not own_core(optimizer).inventory.is_validated:
            _refuse_half_state(own_core(optimizer))


def _refuse_half_state(core: Core) -> None:
    """Raises where stock would keep its state in half precision. Its Adam and Lamb never do."""
    algorithm = core.inventory.algorithm
    if core.attributes.multi_precision or algorithm.powers or not algorithm.declared:
        return
    for param in core.attributes.parameters:
        if compat.dtype_name(param) in HALF_DTYPES and not param.stop_gradient:
            raise Unsupported("without multi_precision, stock keeps its state in half precision")


def _start_afresh(optimizer: AsStock) -> None:
    """Drops an earlier checkpoint for an empty one. Once it has stepped, stock raises instead."""
    core = own_core(optimizer)
    slots = [slot for slot in core.inventory.registry.all_slots if slot.state]
    if not core.inventory.algorithm.declared:
        return
    if slots and (core.engine.steps or core.inventory.adapter.released()):
        raise Unsupported("the checkpoint is empty: to start afresh, build a new optimizer")
    core.loads.forget()
    for slot in slots:
        core.inventory.store.drop(slot)


def _after_stock_load(optimizer: AsStock, state: Mapping[str, Any]) -> None:
    """Takes over the keys' numbers, and raises unless we hold all that was saved."""
    core, groups = own_core(optimizer), _groups_of(optimizer)
    if not groups.key_numbers.drawn_for:
        groups.key_numbers.take_from(state)
    if core.inventory.algorithm.powers and core.loads.pending is None:
        for slot, _, settings, steps in save.each_parameter(core.loads.current_run(), create=False):
            for name, beta in betas_of(settings).items() if settings else ():
                key = groups.key_numbers.key(key_of(core, Accumulator(slot, f"{name}_pow_acc")))
                if key in state:
                    Entry(key, state[key]).as_power_of(beta).check_is_after(steps)
    for unused in unused_buffers(core):
        key = groups.key_numbers.key(key_of(core, unused))
        if key in state and Entry(key, state[key]).numpy().any():
            raise Unsupported(f"the checkpoint has a {unused.role}, which no option here uses")


# Changing the class.


def rebuild_as(
    ours: Any,
    stock: type,
    optimizer: Any,
    keywords: dict[str, Any],
    is_plain: bool,
    fused: Collection[str],
    layerwise: LayerwiseRates | None,
) -> None:
    """Runs our constructor on a stock optimizer, with its arguments and those keywords.

    `fused` names the methods of its class whose work our step does.
    """
    before = dict(vars(optimizer))
    if before.get("_use_lowprecision_moment"):
        raise Unsupported("stock's use_lowprecision_moment rounds in another way")
    served = SERVED[stock.__name__]
    options = [*served.group_options, *served.other_options, "name", "grad_clip"]
    given = {key: before[attribute_of(key)] for key in options if attribute_of(key) in before}
    has_masters = before["_multi_precision"] or keywords["master_format"] != "float32"
    if ours is Muon:
        given = with_muons_names(given)
    given |= {**keywords, "multi_precision": has_masters}
    accepted = inspect.signature(ours).parameters
    given = {key: value for key, value in given.items() if key in accepted}

    optimizer.__class__ = joined(optimizer.__class__, ours, stock, frozenset(fused))
    make_groups = functools.partial(StockGroups, stock.__name__, before)
    parameters = ReadBy(make_groups, before["_param_groups"])
    ours.__init__(optimizer, before["_learning_rate"], parameters=parameters, **given)
    vars(optimizer).update({key: value for key, value in before.items() if key not in _OURS_ALONE})
    vars(optimizer)["_multi_precision"] = has_masters

    groups = _groups_of(optimizer)
    groups.is_plain = is_plain
    groups.layerwise, groups.has_layerwise_rates = layerwise, layerwise is not None
    _watch(optimizer)


def _watch(optimizer: AsStock) -> None:
    groups, inventory = _groups_of(optimizer), own_core(optimizer).inventory
    if groups.is_plain:
        groups.betas_are_fixed = lambda: not inventory.is_fresh
        own_core(optimizer).loads.may_drop_frozen_state = True


@functools.cache
def joined(users_class: type, ours: type, stock: type, fused: frozenset[str]) -> type:
    """Returns the class of an optimizer that was taken over. The user's overrides come first."""
    bases = (AsStock, ours) if issubclass(ours, stock) else (AsStock, ours, stock)
    serving = type(stock.__name__, bases, {"__module__": __name__, "stock_class": stock})

    def build_anew(cls: type, *arguments: Any, **keywords: Any) -> Any:
        """Makes `type(optimizer)(...)` start from the user's class."""
        return users_class(*arguments, **keywords)

    class Rebuilding(type(users_class)):  # type: ignore[misc]
        __call__ = build_anew

    body = {name: getattr(serving, name) for name in fused}
    body |= {"__module__": "paddle.optimizer", hooks.FUSED_METHODS: fused}
    return Rebuilding(users_class.__name__, (users_class, serving), body)


def unpickle(users_class: type, name: str, ours: type, fused: frozenset[str] = frozenset()) -> Any:
    """Returns an optimizer without attributes, for a pickle to fill."""
    stock = next(base for base in reversed(users_class.__mro__) if base.__name__ == name)
    if users_class is stock:  # outside an installation
        users_class = replacement_of(stock)
    return object.__new__(joined(users_class, ours, stock, fused))


# Pickles reach it from a public name, so that this module is free to move.
unpickle.__module__, unpickle.__qualname__ = "paddle_opt_ext", "install.unpickle"
