"""All that one of our optimizers keeps beside Paddle's own attributes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..paddle_api import graphs
from ..paddle_api.optimizers import PaddleAttributes
from ..rules.base import Algorithm, Group, Router
from ..state import footprint, options
from ..state.groups import ParameterGroups
from ..state.inventory import Inventory
from ..state.options import Config
from ..state.parameters import Registry
from ..state.quantization import read_config
from ..state.store import StateStore
from ..step.gradients import ParamsGrads
from ..step.run import Engine
from . import scalers
from .arguments import Arguments
from .checkpoints import Checkpoints, Gradients

GroupsFactory = Callable[[Algorithm, PaddleAttributes, Registry], ParameterGroups]
_groups_factory: contextvars.ContextVar[GroupsFactory] = contextvars.ContextVar(
    "groups_factory", default=ParameterGroups
)


class Core:
    """The parts of an optimizer. It hangs on one attribute, so no subclass's names can collide."""

    def __init__(self, config: Config, router: Router, groups: ParameterGroups) -> None:
        scalers.extend_paddles_scaler()
        self.attributes = groups.attributes
        self.groups = groups
        store = StateStore(config, self.attributes)
        self.inventory = Inventory(config, router, groups.registry, store)
        self.engine = Engine(self.inventory)
        self.is_in_backward = False  # whether a block of `step_in_backward` is open
        self.checkpoints = Checkpoints(self.engine, groups)
        self.queue: ParamsGrads = []  # what Paddle's own pass has handed over so far
        self.before_first_step: Callable[[Core], None] | None = None  # a check of the launcher's
        self.around_step: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        self.before_step: Callable[[], None] | None = None  # which may refuse the step
        if config.capturable:
            graphs.refresh_before_replays(self.attributes.optimizer)

    def resolved_groups(self, edited: Mapping[int, Any] | None = None) -> list[Group]:
        """Returns all options of each group, as they are now."""
        return self.groups.resolve(self.inventory.adapter, edited)

    def add_group(self, group: dict[str, Any]) -> None:
        if self.inventory.adapter.group is not None:
            raise Unsupported("a sharding wrapper has dealt out the parameters: add groups before")
        self.groups.add(group, self.inventory.adapter)
        self.inventory.look_again()

    @contextlib.contextmanager
    def stepping(self, gradients: Gradients | None = None) -> Iterator[None]:
        """Surrounds every step: a pending load comes first, and a GradScaler is answered last."""
        self.refuse_inside_backward("a step")
        with self.engine.lock, self.around_step():
            if self.before_step is not None:
                self.before_step()
            self.checkpoints.begin_step(gradients)
            if self.before_first_step is not None:
                self.before_first_step(self)
                self.before_first_step = None
            is_scaled = self.engine.loss_scale is not None
            yield
            if is_scaled:
                self.attributes.found_inf = self.engine.skipped()

    def refuse_inside_backward(self, what: str) -> None:
        if self.is_in_backward:
            raise Unsupported(f"{what} inside step_in_backward, which steps and clears by itself")

    def step(self, params: list[Tensor], grads: list[Tensor | None], groups: list[Group]) -> None:
        with self.stepping((params, grads)):
            rate = self.groups.current_rate()
            self.engine.step(params, grads, groups, rate, self.attributes.found_inf)

    def memory_summary(self) -> dict[str, int]:
        kinds = self.inventory.store.bytes_by_kind(self.inventory.registry.all_slots)
        kinds["workspace"] = self.engine.workspace_bytes()
        total = sum(kinds.values())
        slots = self.inventory.registry.slots
        weights = sum(map(footprint.weight_bytes, slots))
        gradients = sum(map(footprint.gradient_bytes, slots))
        return {
            **kinds,
            "total": total,
            "weights": weights,
            "gradients": gradients,
            "grand_total": total + weights + gradients,
        }


def build_core(attributes: PaddleAttributes, arguments: Arguments) -> Core:
    """Checks a constructor's arguments, and returns the parts of the new optimizer."""
    algorithm = arguments.algorithm
    registry = Registry(arguments.structured_names)
    groups = _groups_factory.get()(algorithm, attributes, registry)
    values = arguments.group_options()
    for option, check in options.options_of(algorithm).items():
        plain = check(option, values[option])
        is_read_anew = isinstance(values[option], Tensor)
        groups.set_default(option, values[option] if is_read_anew else plain)
    groups.read(arguments.parameters)

    params = {slot.name: slot.param for slot in registry.slots}
    config = Config(
        algorithm,
        backend=arguments.backend,
        skip_nonfinite=arguments.skip_nonfinite,
        capturable=arguments.capturable,
        rounding_seed=arguments.rounding_seed,
        offload=arguments.offload,
        quantized=read_config(arguments.quantization_config, params),
    )
    if config.offload and any(param.is_dist() for param in params.values()):
        raise Unsupported("tensorwise_offload_optimizer does not work on DistTensor parameters")
    if config.backend in ("native", "op"):
        backends.choose(config.backend, [])  # which raises if it is missing

    core = Core(config, algorithm.new_router(**arguments.routing), groups)
    options.check_across_groups(core.resolved_groups())
    return core


@contextlib.contextmanager
def reading_groups_with(factory: GroupsFactory) -> Iterator[None]:
    """Makes the optimizer that is built in this block read its groups in another way."""
    token = _groups_factory.set(factory)
    try:
        yield
    finally:
        _groups_factory.reset(token)
