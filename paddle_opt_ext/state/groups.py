"""The user's parameter groups, and the options that each has in a step."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from ..common import checks
from ..common.errors import Unsupported
from ..distributed.adapter import Adapter
from ..paddle_api.optimizers import PaddleAttributes
from ..rules.base import Algorithm, Group
from . import options
from .name_functions import NameFunction
from .parameters import Registry, is_parameter

_CHANGES_IN_PLACE = (Tensor, np.ndarray, list, tuple)
_ROUNDING = 1e-6  # by which a schedule may pass its own peak


class ParameterGroups:
    """The groups as the user gave them, as dicts that the user may go on editing.

    An optimizer that was given plain parameters has one group, which the user never sees.
    """

    shows_structured_names = True  # to those of the user's functions that look for them

    def __init__(
        self, algorithm: Algorithm, attributes: PaddleAttributes, registry: Registry
    ) -> None:
        self.algorithm = algorithm
        self.attributes = attributes
        self.registry = registry
        self.dicts: list[dict[str, Any]] = []
        self.members: list[list[Tensor]] = []  # of each group, as it was given
        self.were_given = False
        self.first_rate = attributes.rate  # a constant one is corrected decay's default peak
        # Options live in attributes with Paddle's names, which callbacks and wrappers assign to.
        names = options.options_of(algorithm).keys() - {"grad_clip"} | {"multi_precision"}
        self._attribute_names = {name: attribute_of(name) for name in sorted(names)}
        self._attribute_names.update(regularization="regularization")
        self._checked: dict[int, tuple[dict[str, Any], Group]] = {}  # each group, raw and checked
        self._functions: dict[tuple[int | None, str], NameFunction] = {}  # by group and option

    def set_default(self, option: str, value: Any) -> None:
        """Sets the optimizer's own value of an option, for the groups that have none."""
        self.attributes.set(attribute_of(option), value)

    def defaults(self) -> dict[str, Any]:
        """Returns the optimizer's own value of each option."""
        values = self.attributes.options(self._attribute_names)
        values["learning_rate"] = 1.0  # a group's is a multiplier
        return values

    def current_rate(self) -> float:
        rate = checks.number("the learning rate", self.attributes.current_rate())
        self.refuse_rate_above_peak(rate)
        return rate

    def refuse_rate_above_peak(self, rate: float) -> None:
        """Corrected decay goes by the peak of the whole run, which cannot be learnt on the way."""
        for index, given in enumerate(self.dicts):
            _, group = self._checked.get(index, (None, {}))
            if not group.get("corrected_weight_decay") or rate <= group["max_learning_rate"]:
                continue
            group = self.resolve_one(index, given, self.defaults())  # a load may have raised it
            peak = group["max_learning_rate"]
            if group["corrected_weight_decay"] and rate > peak * (1 + _ROUNDING):
                raise Unsupported(
                    f"the learning rate {rate:g} is above the peak {peak:g} of "
                    "corrected_weight_decay, which would multiply the decay. Give the highest rate "
                    "of the whole run as max_learning_rate."
                )

    def read(self, parameters: Any) -> None:
        """Takes in the constructor's `parameters`."""
        if parameters is None and not paddle.in_dynamic_mode():  # minimize() will find them
            self.attributes.set_lists(None, None)
            self._register({"params": []})
            return
        groups, self.were_given = _as_groups([] if parameters is None else parameters)
        self.show_lists()
        for group in groups:
            self._register(self._completed(group) if self.were_given else group)
        if not self.registry.slots:
            raise Unsupported("parameters is empty: there is nothing to optimize")

    def show_lists(self) -> None:
        """Sets Paddle's two lists, which the groups are then added to.

        Paddle keeps the groups in both. With `_parameter_list` flat, minimize() and the wrappers
        that know no groups work, and each parameter still finds its group's options.
        """
        flat: list[Tensor] = []
        self.attributes.set_lists(flat, self.dicts if self.were_given else flat)

    def add(self, group: dict[str, Any]) -> None:
        """Adds a group after construction, or raises and changes nothing."""
        group = self._completed(_read_group(group))
        options.check_across_groups(self.resolve({len(self.dicts): group}))
        self._register(group)

    def resolve(self, edited: Mapping[int, Any] | None = None) -> list[Group]:
        """Returns all options of each group, as they are now.

        `edited` has groups to take in place of those with their numbers, or after them.
        """
        adapter = self.registry.adapter
        self._follow_edits(is_wrapped=adapter.wrapper is not None)
        defaults = self.defaults()
        if adapter.wrapper is not None:
            if adapter.fuses_tensors and self.shows_structured_names:
                self._refuse_misread_fusion(adapter)
            defaults |= adapter.own_options
        groups = {**dict(enumerate(self.dicts)), **(edited or {})}
        return [self.resolve_one(index, group, defaults) for index, group in groups.items()]

    def resolve_one(self, index: int, group: Group, defaults: Group) -> Group:
        """Returns a group's options, and checks them again only if one has changed."""
        values = {**defaults, **group, "params": None}
        if values.get("corrected_weight_decay") and values["max_learning_rate"] is None:
            values["max_learning_rate"] = self._default_peak()
        changing = {k: v for k, v in values.items() if isinstance(v, _CHANGES_IN_PLACE)}
        if changing:
            values |= options.checked(changing, self.algorithm)

        if index not in self._checked or self._checked[index][0] != values:
            options.check_group(group, self.algorithm)
            self._checked[index] = values, options.resolved(values, self.algorithm)
        resolved = self._checked[index][1]
        if resolved["has_functions"] and self.shows_structured_names:
            resolved = dict(resolved)
            for option in options.functions_of(self.algorithm):
                if resolved[option]:
                    resolved[option] = self._name_function(index, option, resolved[option])
        return resolved

    def _name_function(self, index: int | None, option: str, function: Any) -> NameFunction:
        known = self._functions.get((index, option))
        if known is None or known.function is not function:
            known = self._functions[index, option] = NameFunction(option, function, self.registry)
        return known

    def _refuse_misread_fusion(self, adapter: Adapter) -> None:
        """Fleet sorts the parameters into its buffers by calling the decay function itself."""
        function = vars(adapter.wrapper).get("origin_decay_param_fun")
        option = "apply_decay_param_fun"
        if function and self._name_function(None, option, function).gets_structured_names():
            raise Unsupported(
                f"{option} looks for the model's names, but tensor fusion shows it only Paddle's "
                "generated ones. Look for '.w_' and '.b_', or turn tensor fusion off."
            )

    def as_data(self) -> dict[str, Any]:
        """Returns what a pickle keeps. They are this object's attributes."""
        names = ("dicts", "members", "were_given", "first_rate")
        return {name: getattr(self, name) for name in names}

    def _completed(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns a user's group checked, and with the keys that Paddle would fill in."""
        decay_option = self.algorithm.decay_option
        if "weight_decay" in group and decay_option not in group:
            group[decay_option] = group.pop("weight_decay")
        options.check_group(group, self.algorithm)
        defaults = self.defaults()
        if group.get("grad_clip") is defaults["grad_clip"]:
            group.pop("grad_clip", None)  # so that it follows when fleet replaces the optimizer's
        for key in ("beta1", "beta2", "epsilon", decay_option):
            if key in self.algorithm.options:
                group.setdefault(key, defaults[key])
        return group

    def _register(self, group: dict[str, Any]) -> None:
        group["params"] = self.registry.add(group["params"], len(self.dicts))
        self.append(group, list(group["params"]))

    def append(self, group: dict[str, Any], params: list[Tensor]) -> None:
        self.dicts.append(group)
        self.members.append(params)
        if self.attributes.parameter_list is not None:
            self.attributes.parameter_list.extend(params)

    def _default_peak(self) -> float:
        rate = self.attributes.rate
        if not paddle.in_dynamic_mode() and options.may_pass_its_peak(rate):
            raise Unsupported(  # where no step of ours sees the rate
                f"in a static graph, corrected_weight_decay needs max_learning_rate under "
                f"{type(rate).__name__}"
            )
        peak = options.peak_of(rate if isinstance(rate, LRScheduler) else self.first_rate)
        if peak <= 0:
            raise Unsupported("corrected_weight_decay needs max_learning_rate when the rate is 0")
        return peak

    def _follow_edits(self, is_wrapped: bool) -> None:
        """Takes up new group dicts. Options may change in any way, but no group's parameters."""
        listed = self.attributes.param_groups
        groups = self.dicts
        if is_wrapped:  # wrappers replace the lists, and stage 3 puts slices into the groups
            sizes = [len(group["params"]) for group in groups]
            unchanged = not self.were_given or sizes == list(map(len, self.members))
        elif listed and isinstance(listed[0], dict):
            groups = listed
            unchanged = self.were_given and self._have_their_members(groups)
        else:
            unchanged = _are_identical(listed, self.attributes.parameter_list)
            unchanged &= not self.were_given or self._have_their_members(groups)
        if not unchanged:
            raise Unsupported(
                "the groups or their parameters were changed after construction. Add parameters "
                "with add_param_group(), and leave one out with stop_gradient=True."
            )
        self.dicts = groups

    def _have_their_members(self, groups: list[dict[str, Any]]) -> bool:
        found = [group["params"] for group in groups]
        return len(found) == len(self.members) and all(map(_are_identical, found, self.members))


def attribute_of(option: str) -> str:
    """Returns the attribute in which Paddle's optimizers keep that option."""
    return option if option == "always_adapt" else f"_{option}"


def _are_identical(one: Any, other: Any) -> bool:
    if one is other:
        return True
    one, other = one or (), other or ()
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _as_groups(parameters: Any) -> tuple[list[dict[str, Any]], bool]:
    """Returns copies of the groups, with (name, parameter) pairs, and whether any were given."""
    if is_parameter(parameters):
        raise Unsupported("parameters must be an iterable of tensors, not one tensor")
    if isinstance(parameters, (Iterator, ValuesView, list, tuple)):
        parameters = list(parameters)
        if parameters and all(isinstance(item, dict) for item in parameters):
            return [_read_group(group) for group in parameters], True
    return [{"params": _named(parameters)}], False


def _read_group(group: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(group, Mapping):
        raise Unsupported(f"a parameter group must be a dict, not {type(group).__name__}")
    if "params" not in group:
        raise Unsupported(f"a parameter group needs the key 'params'; it has {list(group)}")
    params = group["params"]
    return {**group, "params": _named([params] if is_parameter(params) else params)}


def _named(items: Any) -> list[tuple[str | None, Tensor]]:
    """Returns (structured name or None, parameter) pairs from parameters or from such pairs."""
    if isinstance(items, (set, frozenset, Mapping, str)) or not isinstance(items, Iterable):
        raise Unsupported(
            f"parameters must be a list or another ordered iterable, not {type(items).__name__}"
        )
    pairs = []
    for item in items:
        is_pair = isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)
        name, param = item if is_pair else (None, item)
        if not is_parameter(param):
            raise Unsupported(
                "parameters must hold only tensors, only (name, tensor) pairs, or only groups; "
                f"found {type(param).__name__}"
            )
        pairs.append((name, param))
    return pairs
