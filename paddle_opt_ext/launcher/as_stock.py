"""The methods of an optimizer that was taken over, which make ours behave as stock Paddle's.

Without options it is "plain": results and checkpoints are stock's, and at the first thing that we
cannot serve it changes back.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle

from ..common.errors import Unsupported
from ..formats.weights import HALF_DTYPES
from ..optimizers import hooks
from ..optimizers.base import INSIDE_BACKWARD, FusedOptimizer, Gradients, own_core
from ..optimizers.core import Core
from ..paddle_api import compat
from ..step.report import StepReport
from ..trainers.subclasses import LayerwiseRates
from .hand_back import forget_us, hand_back, handing_back
from .options import check_options
from .replacements import construct, installations
from .stock_entries import check_all_was_taken, start_afresh, tensors_before_load
from .stock_groups import StockGroups, groups_of, without_rounding_error
from .stock_names import follow_renames

# The code that is known to ask `_accumulators` only for what we keep there.
_KNOWN_READERS = ("paddle", "paddleformers", "paddlenlp", "paddle_opt_ext", "inspect")


class Launched(FusedOptimizer):
    """The base of the launcher's optimizers, which check that its options have an effect."""

    @contextlib.contextmanager
    def _paddle_opt_ext_stepping(self, gradients: Gradients | None = None) -> Iterator[None]:
        with super()._paddle_opt_ext_stepping(gradients):
            if not own_core(self).engine.steps:  # not sooner, for `amp.decorate` comes later
                check_options(self)
            yield


class AsStock(Launched):
    stock_class: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Runs only when a program calls it again, which starts afresh with a stock optimizer."""
        stock = self.stock_class
        if not (groups_of(self).is_plain or installations):
            raise Unsupported(
                "this optimizer would lose its options: build it anew under install()"
            )
        forget_us(self)
        construct(stock.__init__, self, *arguments, **keywords)

    # Steps.

    @compat.untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with paddle.set_grad_enabled(True):
                loss = closure()
        with handing_back(self) as stock:
            _refuse_changes(self)
            super().step()
            return loss
        stock.step(self)
        return loss

    @compat.untraced
    def _apply_optimize(self, *arguments: Any, **keywords: Any) -> Any:
        with handing_back(self) as stock:
            _refuse_changes(self)
            return super()._apply_optimize(*arguments, **keywords)
        return stock._apply_optimize(self, *arguments, **keywords)

    @contextlib.contextmanager
    def _paddle_opt_ext_stepping(self, gradients: Gradients | None = None) -> Iterator[None]:
        core, groups = own_core(self), groups_of(self)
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
        groups_of(self).entries.start(core)
        super()._create_accumulators(block, parameters)

    def set_lr(self, value: float) -> None:
        with handing_back(self) as stock:
            return super().set_lr(without_rounding_error(value))
        stock.set_lr(self, value)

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
        with handing_back(self) as stock:
            return super().use_fusion_storage()
        stock.use_fusion_storage(self)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        groups = groups_of(self)
        if groups.is_plain and not groups.were_given:  # stock would fail, and name no cause
            raise Unsupported("stock Paddle adds a group only if `parameters` was a list of groups")
        cause = "a group was added after construction; the launcher needs all groups from the start"
        hand_back(self, Unsupported(cause))
        if not hasattr(self, "add_param_group"):  # which the program may go on calling
            self.__dict__["add_param_group"] = self._add_param_group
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
            if groups_of(self).is_plain and (algorithm.powers or algorithm.saved_when_unused):
                hand_back(self, Unsupported("the program reads its _accumulators"))
        return self.__dict__["_accumulators"]

    @_accumulators.setter
    def _accumulators(self, accumulators: dict[str, Any]) -> None:
        self.__dict__["_accumulators"] = accumulators

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        groups = groups_of(self)
        with handing_back(self) as stock:
            _catch_up(self)
            if not groups.is_plain:
                return super().state_dict()
            state = groups.entries.state_dict(own_core(self), groups.keeps_blocks)
            return groups.key_numbers.renumbered(state)
        return stock.state_dict(self)

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Stock keeps its own constant rate, and takes some checkpoints that we would not."""
        core, groups, rate = own_core(self), groups_of(self), self._learning_rate
        is_stocks = "format_version" not in state_dict
        is_empty = not state_dict.keys() - {"LR_Scheduler"}
        with handing_back(self, stock_can_go_on=is_stocks) as stock:
            _catch_up(self)
            if groups.is_plain and is_stocks:
                _refuse_half_state(core)
            if strict and is_empty:
                start_afresh(core)
            before = tensors_before_load(core) if groups.is_plain else {}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the checkpoint's learning rate")
                if groups.is_plain:  # stock then takes over, with the checkpoint as it is
                    warnings.filterwarnings("ignore", "the checkpoint has taken steps")
                report = super().set_state_dict(state_dict, strict and not is_empty)
            groups.entries.after_load(core, before)
            if groups.is_plain and is_stocks:
                groups.key_numbers.take_from(state_dict)
                check_all_was_taken(core, groups.key_numbers, state_dict)
            if isinstance(rate, float):
                self.set_lr(rate)
            return report
        return stock.set_state_dict(self, state_dict)

    load_state_dict = set_state_dict

    def sharded_state_dict(self, model: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:  # type: ignore[override]
        groups = groups_of(self)
        keywords.setdefault("stock_keys", groups.is_plain and not groups.keeps_blocks)
        own_core(self).loads.may_drop_frozen_state = groups.is_plain
        can_go_on = "saved_at" not in keywords and hasattr(self.stock_class, "sharded_state_dict")
        with handing_back(self, can_go_on) as stock:
            _catch_up(self)
            return super().sharded_state_dict(model, **keywords)
        return stock.sharded_state_dict(self, model)

    def export_float32_state(self) -> dict[str, Any]:
        _catch_up(self)
        return super().export_float32_state()

    # Pickles.

    def __getstate__(self) -> dict[str, Any]:
        _catch_up(self)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        super().__setstate__(state, functools.partial(StockGroups, self.stock_class.__name__, {}))
        _follow_renames(self)


def _catch_up(optimizer: AsStock) -> None:
    """Takes up the names and the powers of β that a program has changed without telling us."""
    core = own_core(optimizer)
    with core.engine.lock:
        _follow_renames(optimizer)
        groups_of(optimizer).entries.take_fills(core)


def _follow_renames(optimizer: AsStock) -> None:
    if follow_renames(own_core(optimizer).inventory):
        groups_of(optimizer).layerwise = None  # which goes by name


def _refuse_changes(optimizer: AsStock) -> None:
    """Checks before a step what may have changed since construction, such as by `amp.decorate`."""
    if compat.in_to_static_mode():
        raise Unsupported("the step is part of a static graph")
    if groups_of(optimizer).is_plain:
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
