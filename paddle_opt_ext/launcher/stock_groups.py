"""Reading an optimizer's groups as stock Paddle does, for `install`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, cast

import paddle

from ..common import checks
from ..common.errors import Unsupported
from ..optimizers.adam import Adam
from ..optimizers.adamw import AdamWCustom
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.lamb import Lamb
from ..optimizers.momentum import Momentum
from ..optimizers.rmsprop import RMSProp
from ..optimizers.sgd import SGD
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes
from ..rules.base import Algorithm, Group, Terms, WithBlocks, WithMatrices
from ..state.groups import ParameterGroups, attribute_of
from ..state.parameters import Registry
from ..trainers.muon_arguments import ADAM_OPTIONS, with_muons_names
from ..trainers.subclasses import LayerwiseRates
from .stock_entries import StockEntries
from .stock_names import KeyNumbers


class Served(NamedTuple):
    """How one of stock Paddle's classes maps to one of ours."""

    ours: type
    group_options: tuple[str, ...]  # those that stock reads from a group
    other_options: tuple[str, ...] = ()  # those that it reads only from its attributes


SERVED = {
    "AdamW": Served(
        AdamWCustom,
        (*ADAM_OPTIONS, "lazy_mode", "weight_decay"),
        ("amsgrad", "lr_ratio", "apply_decay_param_fun"),
    ),
    "Adam": Served(Adam, (*ADAM_OPTIONS, "lazy_mode"), ("amsgrad",)),
    "Momentum": Served(Momentum, ("momentum", "use_nesterov", "rescale_grad")),
    "SGD": Served(SGD, ()),
    "RMSProp": Served(RMSProp, ("rho", "epsilon", "momentum", "centered")),
    "Lamb": Served(
        Lamb,
        (*ADAM_OPTIONS, "lamb_weight_decay", "exclude_from_weight_decay_fn"),
        ("always_adapt",),
    ),
}


# Once there is state, stock goes on from a change of these in another way than we do.
_FIXED_OPTIONS = ("beta1", "beta2", "centered")


def without_rounding_error(rate: Any) -> Any:
    """Returns 0 for a rate such as −2.8e-17, at which a schedule may end, and else the rate."""
    if isinstance(rate, float) and -1e-12 < rate < 0:
        return 0.0
    return rate


class StockGroups(ParameterGroups):
    """The groups are the user's own dicts, which stock's constructor has already worked on."""

    shows_structured_names = False

    def __init__(
        self,
        stock_name: str,
        stock_attributes: Mapping[str, Any],
        algorithm: Algorithm,
        attributes: PaddleAttributes,
        registry: Registry,
    ) -> None:
        super().__init__(algorithm, attributes, registry)
        self.stock_name = stock_name
        self.is_plain = False  # without options: checkpoints are stock's, and stock is the fallback
        self.stock_defaults = stock_attributes.get("_default_dict", {})
        self.first_clip = stock_attributes.get("_grad_clip")
        self.own_options: dict[str, Any] = {}  # those that stock has no attribute for
        self.last_resolved: list[Group] = []
        self.keeps_last_resolved = False  # while the state is handed back to stock
        self.has_layerwise_rates = False
        self.layerwise: LayerwiseRates | None = None
        self.entries = StockEntries()
        self.numbers_by_stem: dict[str, int] = {}  # these two are what a pickle keeps of the keys
        self.numbers_drawn_for: set[str] = set()

    @cached_property
    def key_numbers(self) -> KeyNumbers:
        return KeyNumbers(self.numbers_by_stem, self.numbers_drawn_for)

    @property
    def keeps_blocks(self) -> bool:
        """Whether stock's checkpoint has a moment for each block, as PaddleFormers' AdamWMini's."""
        return self.is_plain and self.algorithm.has(WithBlocks)

    @property
    def steps_by_name(self) -> bool:
        """Whether a function of the user's may go by a parameter's name in a step."""
        return self.has_layerwise_rates or self.attributes.get("_apply_decay_param_fun") is not None

    def current_rate(self) -> float:
        rate = without_rounding_error(self.attributes.current_rate())
        return checks.number("the learning rate", rate)

    def set_default(self, option: str, value: Any) -> None:
        served = SERVED[self.stock_name]
        if option in (*served.group_options, *served.other_options, "grad_clip"):
            super().set_default(option, value)
        else:  # a subclass may use that attribute's name for something else
            self.own_options[option] = value

    def defaults(self) -> dict[str, Any]:
        values = super().defaults() | self.own_options
        if self._runs_adamw_as_muon:
            adams = {option: self.attributes.get(attribute_of(option)) for option in ADAM_OPTIONS}
            values |= with_muons_names(adams)
        return values

    def read(self, parameters: Any) -> None:
        self.were_given = isinstance(parameters[0], dict)
        self.show_lists()
        for group in parameters if self.were_given else [{"params": parameters}]:
            pairs = [(None, param) for param in group["params"]]
            params = self.registry.add(pairs, len(self.dicts))
            if len(params) != len(pairs):
                raise Unsupported("a parameter is listed twice, and stock Paddle updates it twice")
            self.append(group, params)

    def resolve(self, edited: Mapping[int, Any] | None = None) -> list[Group]:
        if self.keeps_last_resolved:
            return self.last_resolved
        groups, core = super().resolve(edited), self.attributes.get("_paddle_opt_ext")
        for old, new in zip(self.last_resolved, groups):
            changed = [key for key in _FIXED_OPTIONS if old.get(key) != new.get(key)]
            if changed and self.is_plain and not core.inventory.is_fresh:
                raise Unsupported(f"{changed[0]} was changed, after which stock's results differ")
        self.last_resolved = groups
        if not self.has_layerwise_rates:
            return groups
        adjusted = {"adjust_terms": self._with_layerwise_rates, "has_functions": True}
        return [{**group, **adjusted} for group in groups]

    def resolve_one(self, index: int, group: Group, defaults: Group) -> Group:
        """Stock has moved a group's rate and regularizer to its parameters, and skips the rest."""
        own = self._read_by_stock(group) if self.were_given else {}
        values = {**defaults, **own}
        if self.stock_name == "Momentum":
            own["weight_decay"] = self._momentums_decay(group, values)
        if self.stock_name == "Lamb":
            adapts = values["lamb_weight_decay"] or values["always_adapt"]
            if not adapts:
                own["exclude_from_layer_adaptation_fn"] = paddle.is_tensor  # as all of them are
        if self._runs_adamw_as_muon:
            own = with_muons_names(own)
            own.pop("lazy_mode", None)
        # Stock's checkpoints have those buffers, and stock may yet take the run over.
        ours = {"clip_key": index, "keeps_gapless": self.is_plain}
        return super().resolve_one(index, own, {**defaults, **ours})

    def follows_wrappers_clip(self, group: Group) -> bool:
        """Returns whether a wrapper would have put its clip into this group of stock's too."""
        is_wrappers = type(self.attributes.clip).__module__.startswith("paddle.distributed.")
        return is_wrappers and group.get("grad_clip") is self.first_clip

    def as_data(self) -> dict[str, Any]:
        names = (
            "is_plain",
            "stock_defaults",
            "first_clip",
            "own_options",
            "last_resolved",
            "has_layerwise_rates",
            "numbers_by_stem",
            "numbers_drawn_for",
        )
        return super().as_data() | {name: getattr(self, name) for name in names}

    @cached_property
    def _runs_adamw_as_muon(self) -> bool:
        return self.algorithm.has(WithMatrices)

    def _with_layerwise_rates(self, name: str, terms: Terms) -> Terms:
        return self.layerwise.adjusted(name, terms) if self.layerwise else terms

    def _read_by_stock(self, group: Group) -> dict[str, Any]:
        own = {}
        for option in SERVED[self.stock_name].group_options:
            if option in group:
                own[option] = group[option]
            elif self.stock_defaults.get(option) is not None:
                own[option] = self.stock_defaults[option]
        if not self.follows_wrappers_clip(group):
            own["grad_clip"] = group.get("grad_clip")
        return own

    def _momentums_decay(self, group: Group, values: Group) -> float | None:
        """Returns the L2 decay that stock's Momentum applies in its kernel."""
        if values["rescale_grad"] != 1 and compat.default_place().is_cpu_place():
            raise Unsupported("on the CPU, stock Paddle ignores rescale_grad")
        method = self._momentums_option(group, "regularization_method")
        coefficient = self._momentums_option(group, "regularization_coeff")
        if method != "l2_decay" or not coefficient:  # so the optimizer's regularizer applies
            return None
        if self.attributes.regularizer:
            raise Unsupported("a group's L2 decay comes on top of another regularizer")
        return coefficient

    def _momentums_option(self, group: Group, option: str) -> Any:
        if self.were_given:
            return group.get(option, self.stock_defaults.get(option))
        return self.attributes.get(attribute_of(option))


def groups_of(optimizer: FusedOptimizer) -> StockGroups:
    return cast(StockGroups, own_core(optimizer).groups)
