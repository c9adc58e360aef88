"""Giving the launcher's options to an optimizer, and checking that they take effect."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from typing import Any

import paddle
from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.base import FusedOptimizer, own_core
from ..optimizers.muon import Muon
from ..paddle_api import compat, discovery
from ..trainers import main_grad, trainer
from .command import Options
from .startup import paddle_opt_ext_process as process

# By optimizer: "mini" or "muon", for as long as that option of its installation has met no AdamW.
_idle_options: weakref.WeakKeyDictionary[FusedOptimizer, set[str]] = weakref.WeakKeyDictionary()


def check_options(optimizer: FusedOptimizer) -> None:
    """Raises or warns before the first step, if an option would have no effect."""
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


def keywords_for(ours: type, options: Options) -> dict[str, Any]:
    """Returns the options that every class of ours takes. Raises for an override that it lacks."""
    known = inspect.signature(ours).parameters
    for name in options.overrides:
        if name not in known:
            raise Unsupported(
                f"{name!r} of --set or overrides is no keyword of {ours.__name__}, which has "
                f"{', '.join(known)}"
            )
    return {
        "moment_format": options.moment_format,
        "master_format": options.master_format,
        "skip_nonfinite": options.skip_nonfinite,
    }


def announce(optimizer: FusedOptimizer, options: Options, idle_options: set[str]) -> None:
    """Prints the launcher's line. Raises first for what would fail at the first step or save."""
    core = own_core(optimizer)
    inventory, groups = core.inventory, core.groups.resolve()
    config, params = inventory.config, [slot.param for slot in inventory.registry.slots]
    size = sum(inventory.planned_bytes(params, groups).values())
    backend = backends.choose(config.backend, devices_of(params), config.offload)
    if options.grad_format == "bfloat16":
        main_grad.watch(optimizer)
    caller = calling_trainer()
    if caller is not None:
        trainer.adopt(caller, type(optimizer), groups[0])

    # Other optimizers may train beside the AdamW, and be built before it. So a step decides.
    _idle_options[optimizer] = idle_options
    for option, rule in (("mini", AdamWMini), ("muon", Muon)):
        if isinstance(optimizer, rule):
            idle_options.discard(option)
    process.call_off_warning()

    elements = sum(int(param._numel()) for param in params)
    place = " in host memory" if config.offload else ""
    lines = [
        f"paddle_opt_ext: {type(optimizer).__name__} runs as {inventory.algorithm.name}, "
        f"{type(backend).__name__.lower()} backend, "
        f"{elements:,} parameters in {len(params)} tensors, {size:,} bytes of state{place}"
    ]
    if isinstance(optimizer, Muon) and paddle.distributed.get_rank() == 0:
        lines.append(optimizer.routing_summary())
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def devices_of(params: list[Tensor]) -> set[tuple[int, int]]:
    return {compat.device_of(compat.place_of(param)) for param in params}


def calling_trainer() -> Any:
    """Returns the Trainer that is building its optimizer, or None."""
    methods = ("create_optimizer", "create_optimizer_and_scheduler")  # a subclass may use either
    callers = (caller for name in methods for caller in discovery.callers_running(name))
    return next((caller for caller in callers if discovery.is_trainer(type(caller))), None)


def owner_of(params: list[Tensor]) -> paddle.nn.Layer:
    """Returns the outermost layers that have those parameters. Nobody shows us the model."""
    wanted = set(map(id, params))
    owners = discovery.models_of(params)
    model = owners[0] if len(owners) == 1 else paddle.nn.LayerList(owners)
    strays = wanted - set(map(id, model.parameters()))
    if strays:
        warnings.warn(
            f"paddle_opt_ext could not find the layers of {len(strays)} of {len(wanted)} "
            "parameters, and treats those by their generated names and shapes alone",
            stacklevel=5,
        )
    return model
