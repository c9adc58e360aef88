"""Paddle's own pass over the parameters, and subclasses that override its hooks.

Paddle's pass calls `_create_accumulators`, then `_append_optimize_op` for each parameter, then
`_finish_update`. `dist.shard_optimizer` runs that pass itself, so there the parameters are queued,
and stepped together at its end. If a subclass overrides one of the three, we run the pass for it,
and each parameter is stepped by itself.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..paddle_api import compat
from ..paddle_api.optimizers import AnyOptimizer, needs_paddles_own_pass, run_hooks
from ..rules.base import Group, WithMatrices
from ..step.clips import fused_clip
from ..step.gradients import ParamsGrads, with_gradients
from ..step.plan import Planner
from ..step.report import PendingReport
from .core import Core

_HOOKS = ("_create_accumulators", "_append_optimize_op", "_finish_update")
OWN_PASS = {*_HOOKS, "_apply_optimize"}  # with any of these, a step goes through that method
_NEVER_CALLED = (
    "_add_accumulator",
    "_add_moments_pows",
    "_add_param_group",
    "_create_optimization_pass",
    "_create_param_lr",
    "_create_regularization_of_grad",
    "_get_accumulator",
    "_get_accumulator_master",
    "_update_param_group",
    "append_regularization_ops",
)
# The attribute in which the launcher lists those overrides of a class whose work our step does.
FUSED_METHODS = "_paddle_opt_ext_fused"


def overridden(optimizer: AnyOptimizer) -> set[str]:
    """Returns the names that a user's subclasses define, and the hooks patched onto the object."""
    names: set[str] = set()
    for base in type(optimizer).__mro__:
        if not base.__module__.startswith(("paddle.optimizer", "paddle_opt_ext", "builtins")):
            names.update(vars(base))
    if names:
        names -= fused_methods(optimizer)
    return names | (vars(optimizer).keys() & _HOOKS)


def fused_methods(optimizer: AnyOptimizer) -> frozenset[str]:
    return getattr(optimizer, FUSED_METHODS, frozenset())


def patched_onto(optimizer: AnyOptimizer) -> list[str]:
    """Returns the parts of Paddle's pass that a program has replaced on this very object."""
    attributes = vars(optimizer)
    return [name for name in _HOOKS + _NEVER_CALLED if name in attributes]


def has_own_hooks(optimizer: AnyOptimizer) -> bool:
    return not overridden(optimizer).isdisjoint(_HOOKS)


def refuse_own_hooks(optimizer: AnyOptimizer, because: str) -> None:
    if has_own_hooks(optimizer):
        raise Unsupported(f"{type(optimizer).__name__} overrides Paddle's hooks, which {because}")


def refuse_idle_overrides(optimizer: AnyOptimizer) -> None:
    """Raises if a subclass overrides a method of Paddle's that would silently have no effect."""
    idle = sorted(overridden(optimizer).intersection(_NEVER_CALLED))
    if idle:
        raise Unsupported(
            f"{type(optimizer).__name__} overrides {idle[0]}, which a fused step never calls. "
            f"It honours step, _apply_optimize, {', '.join(_HOOKS)}."
        )


def create_state(core: Core, params: list[Tensor]) -> None:
    """Creates the state of those parameters that have none yet."""
    inventory = core.inventory
    slots = list(map(inventory.find, params))
    new = [slot for slot in slots if not slot.state]
    groups = core.groups.resolve() if new else []
    with paddle.no_grad():
        for slot in new:
            if slot.piece.held and compat.has_storage(slot.weight):
                inventory.ensure_state(slot, groups)
            elif slot.param.is_dist():
                inventory.store.hold_place(slot)
    if inventory.adapter.runs_paddles_pass and inventory.algorithm.has(WithMatrices):
        for slot in slots:
            inventory.store.hold_place(slot)


# A subclass with hooks of its own.


def step_through_hooks(
    optimizer: AnyOptimizer,
    core: Core,
    params: list[Tensor],
    grads: list[Tensor | None],
    groups: list[Group],
) -> None:
    """Clips all gradients, and then calls the subclass's hooks as Paddle would."""
    with paddle.no_grad():
        clipped = core.engine.clip_ahead(params, grads, groups)
        pairs = clipped or []
        items: list[Any] = list(pairs)
        if core.groups.were_given:  # Paddle then hands over each pair with its group's options
            own_groups = [core.groups.dicts[core.inventory.find(p).group] for p, _ in pairs]
            items = [{**group, "params": pair} for group, pair in zip(own_groups, pairs)]
        run_hooks(optimizer, pairs, items)
    was_skipped = compat.full([1], float(clipped is None), "float64", compat.default_place())
    core.engine.end_step([PendingReport(was_skipped)])


def step_one(core: Core, param: Tensor, grad: Tensor, own_group: dict[str, Any] | None) -> None:
    """Steps a parameter whose gradient is clipped already, with the options that a hook has set."""
    edited = {core.inventory.find(param).group: own_group} if own_group else {}
    groups = _without_clips(core.groups.resolve(edited))
    planner = Planner(core.inventory, with_other_ranks=False)
    core.engine.step([param], [grad], groups, core.groups.current_rate(), planner)


# A wrapper that runs Paddle's pass.


def enqueue(core: Core, param: Tensor, grad: Tensor) -> bool:
    """Queues a parameter, and returns whether the queue must be stepped at once."""
    core.queue.append((param, grad))
    # With sharding overlap, a buffer is gathered as soon as its last parameter is handed over.
    if getattr(param, "last_idx", None) == 0:
        if core.inventory.config.skip_nonfinite or core.engine.loss_scale is not None:
            core.queue.clear()
            raise Unsupported("sharding overlap sends weights before an overflow can be known")
        return True
    return False


def take_queue(
    optimizer: AnyOptimizer, core: Core, all_pairs: Any
) -> tuple[ParamsGrads, list[Group]]:
    """Returns the pairs to step, and their groups. `all_pairs` is what Paddle's pass was given."""
    pairs, core.queue = core.queue, []
    groups = core.groups.resolve()
    if not hides_clip(core):  # so Paddle has applied it
        if any("grad_clip" in group for group in core.groups.dicts):
            raise Unsupported("this wrapper applies one clip to all; a group has its own")
        if core.engine.will_track and core.attributes.clip is not None:
            raise Unsupported(
                "track_norms needs the raw gradients, but this wrapper has clipped them. Use one "
                "of Paddle's three clips, and no tensor fusion or auto-parallel data parallelism."
            )
        groups = _without_clips(groups)
    if isinstance(all_pairs, list) and not core.attributes.found_inf:
        # The pass leaves out the parameters of other ranks, which count on us all the same.
        pairs += [(param, grad) for param, grad in all_pairs if not param._is_initialized()]
        # A patched `wrapper.step = ...` lands on the optimizer, where the wrapper never looks.
        fill_gradients = getattr(vars(optimizer).get("step"), "fill_gradients", None)
        if fill_gradients is not None:
            pairs += with_gradients(fill_gradients(optimizer))
    return pairs, groups


def hides_clip(core: Core) -> bool:
    """Returns whether Paddle is shown no clip, so that the fused one runs in its place.

    Under `dist.shard_optimizer` Paddle would clip with a collective for each tensor.
    """
    adapter = core.inventory.adapter
    if not adapter.runs_paddles_pass or adapter.fuses_tensors or not paddle.in_dynamic_mode():
        return False
    clips = [group.get("grad_clip", core.attributes.clip) for group in core.groups.dicts]
    return all(fused_clip(clip) is not None for clip in clips)


def sees_raw_gradients(core: Core) -> bool:
    """Returns False if Paddle clips before the step, which it must do on unscaled gradients."""
    in_paddles_pass = core.inventory.adapter.runs_paddles_pass or needs_paddles_own_pass()
    return not in_paddles_pass or hides_clip(core)


def _without_clips(groups: list[Group]) -> list[Group]:
    return [{**group, "grad_clip": None} for group in groups]
