"""All that one of our optimizers keeps beside Paddle's own attributes."""

from __future__ import annotations

from typing import Any, NamedTuple

from paddle import Tensor

from .. import backends
from ..checkpoint.pending import Loads
from ..checkpoint.pickles import GroupsFactory
from ..common.errors import Unsupported
from ..paddle_api.optimizers import PaddleAttributes
from ..rules.base import Router
from ..state import options
from ..state.groups import ParameterGroups
from ..state.inventory import Inventory
from ..state.options import Config
from ..state.parameters import Registry
from ..state.quantization import read_config
from ..state.store import StateStore
from ..step.bfloat16_gradients import Bfloat16Gradients
from ..step.gradients import ParamsGrads
from ..step.run import Engine
from . import scalers
from .arguments import Arguments


class ReadBy(NamedTuple):
    """A constructor's `parameters`, with the launcher's own way to read their groups."""

    make_groups: GroupsFactory
    parameters: Any


class Core:
    """The parts of an optimizer. They hang on one attribute, so no subclass's names can collide.

    None of them keeps the optimizer alive, so deleting it frees its state at once.
    """

    def __init__(self, config: Config, router: Router, groups: ParameterGroups) -> None:
        scalers.extend_paddles_scaler()
        self.attributes = groups.attributes
        self.groups = groups
        store = StateStore(config, self.attributes)
        self.inventory = Inventory(config, router, groups.registry, store)
        self.engine = Engine(self.inventory, self.attributes)
        self.loads = Loads(self.engine, groups)
        self.bfloat16_gradients: Bfloat16Gradients | None = None  # under that `grad_format`
        self.is_in_backward = False  # whether a block of `step_in_backward` is open
        self.queue: ParamsGrads = []  # what Paddle's own pass has handed over so far


def build_core(attributes: PaddleAttributes, arguments: Arguments) -> Core:
    """Checks a constructor's arguments, and returns the parts of the new optimizer."""
    algorithm = arguments.algorithm
    registry = Registry(arguments.structured_names)
    given = arguments.parameters
    make_groups, parameters = given if isinstance(given, ReadBy) else (ParameterGroups, given)
    groups = make_groups(algorithm, attributes, registry)
    values = arguments.group_options()
    for option, check in options.options_of(algorithm).items():
        plain = check(option, values[option])
        is_read_anew = isinstance(values[option], Tensor)
        groups.set_default(option, values[option] if is_read_anew else plain)
    groups.read(parameters)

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
    options.check_across_groups(core.groups.resolve())
    return core
