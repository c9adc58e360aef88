"""Reading an optimizer's groups as stock Paddle does, for `install`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paddle import Tensor

from ..adam import Adam
from ..adamw import AdamWCustom
from ..common.errors import Unsupported
from ..distributed.adapter import Adapter
from ..engine.groups import ParameterGroups, attribute_of
from ..engine.parameters import Registry
from ..lamb import Lamb
from ..momentum import Momentum
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes
from ..rmsprop import RMSProp
from ..rules.base import Algorithm, Group
from ..sgd import SGD


class Served(NamedTuple):
    """How one of stock Paddle's classes maps to one of ours."""

    ours: type
    group_options: tuple[str, ...]  # those that stock reads from a group
    other_options: tuple[str, ...] = ()  # those that it reads only from its attributes


ADAM_OPTIONS = ("beta1", "beta2", "epsilon")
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


def always(param: Tensor) -> bool:
    return True


class StockGroups(ParameterGroups):
    """The groups are the user's own dicts, which stock's constructor has already worked on."""

    def __init__(
        self,
        algorithm: Algorithm,
        attributes: PaddleAttributes,
        registry: Registry,
        stock_name: str,
        stock_attributes: Mapping[str, Any],
    ) -> None:
        super().__init__(algorithm, attributes, registry)
        self.stock_name = stock_name
        self.is_plain = False  # without options: checkpoints are stock's, and stock is the fallback
        self.stock_defaults = stock_attributes.get("_default_dict", {})
        self.first_clip = stock_attributes.get("_grad_clip")
        self.own_options: dict[str, Any] = {}  # those that stock has no attribute for
        self.last_resolved: list[Group] = []
        # Tells whether stock's result would differ from ours if a beta changed now.
        self.betas_are_fixed: Callable[[], bool] = lambda: False

    def set_default(self, option: str, value: Any) -> None:
        served = SERVED[self.stock_name]
        if option in (*served.group_options, *served.other_options, "grad_clip"):
            super().set_default(option, value)
        else:  # a subclass may use that attribute's name for something else
            self.own_options[option] = value

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | self.own_options

    def read(self, parameters: Any) -> None:
        self.were_given = isinstance(parameters[0], dict)
        self.show_lists()
        for group in parameters if self.were_given else [{"params": parameters}]:
            pairs = [(None, param) for param in group["params"]]
            params = self.registry.add(pairs, len(self.dicts))
            if len(params) != len(pairs):
                raise Unsupported("a parameter is listed twice, and stock Paddle updates it twice")
            self.append(group, params)

    def resolve(self, adapter: Adapter, edited: Mapping[int, Any] | None = None) -> list[Group]:
        groups = super().resolve(adapter, edited)
        if _betas(groups) != _betas(self.last_resolved) and self.betas_are_fixed():
            raise Unsupported("a beta was changed, after which stock's bias correction differs")
        self.last_resolved = groups
        return groups

    def resolve_one(self, index: int, group: Group, defaults: Group) -> Group:
        """Stock has moved a group's rate and regularizer to its parameters, and skips the rest."""
        own = self._read_by_stock(group) if self.were_given else {}
        values = {**defaults, **own}
        if self.stock_name == "Momentum":
            own["weight_decay"] = self._momentums_decay(group, values)
        if self.stock_name == "Lamb" and not (
            values["lamb_weight_decay"] or values["always_adapt"]
        ):
            own["exclude_from_layer_adaptation_fn"] = always
        return super().resolve_one(index, own, {**defaults, "clip_key": index})

    def follows_wrappers_clip(self, group: Group) -> bool:
        """Returns whether a wrapper would have put its clip into this group of stock's too."""
        is_wrappers = type(self.attributes.clip).__module__.startswith("paddle.distributed.")
        return is_wrappers and group.get("grad_clip") is self.first_clip

    def as_data(self) -> dict[str, Any]:
        names = ("is_plain", "stock_defaults", "first_clip", "own_options", "last_resolved")
        return super().as_data() | {name: getattr(self, name) for name in names}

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
        method, coefficient = (
            group.get(key, self.attributes.get(attribute_of(key)))
            for key in ("regularization_method", "regularization_coeff")
        )
        if method != "l2_decay":
            return None
        if coefficient and self.attributes.regularizer:
            raise Unsupported("a group's L2 decay comes on top of another regularizer")
        return coefficient


def _betas(groups: list[Group]) -> list[object]:
    return [(group.get("beta1"), group.get("beta2")) for group in groups]
