"""What Paddle's wrappers call and assign in place of the public interface."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from .distributed.wrappers import wrapper_being_built
from .engine.gradients import ParamsGrads, fused_clip, unzip, with_gradients
from .engine.step import Engine
from .paddle_api import compat

# A subclass may override these as in Paddle. Its parameters are then stepped one at a time.
_CALLED = ("_create_accumulators", "_append_optimize_op", "_finish_update")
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


def overridden(optimizer: object) -> set[str]:
    """What a user's subclasses define, or has been patched in."""
    return {*_foreign(type(optimizer)), *(vars(optimizer).keys() & _CALLED)}


def _foreign(cls: type) -> Iterator[str]:
    packages = ("paddle", "paddle_opt_ext", "builtins")
    foreign = (base for base in cls.__mro__ if base.__module__.partition(".")[0] not in packages)
    return (name for base in foreign for name in vars(base))


class PassHooks(paddle.optimizer.adamw.AdamW):
    """The part of FusedOptimizer that wrappers use.

    `dist.shard_optimizer` runs Paddle's own pass, which hands over one parameter at a time. They
    are queued, and stepped together at its end.
    The base is AdamW for every rule, because `dist.shard_optimizer` takes nothing else.
    """

    _engine: Engine
    _queue: ParamsGrads

    def _refuse_idle_overrides(self) -> None:
        for name in overridden(self).intersection(_NEVER_CALLED):
            raise TypeError(
                f"{type(self).__name__} overrides {name}, which a fused step never calls. "
                f"It honours step, _apply_optimize, {', '.join(_CALLED)}."
            )

    def _is_hooked(self) -> bool:
        return not overridden(self).isdisjoint(_CALLED)

    def _refuse_hooks(self, where: str) -> None:
        if self._is_hooked():
            raise ValueError(f"{type(self).__name__} overrides Paddle's hooks, which {where}")

    def _step_through_hooks(self, pairs: ParamsGrads | None) -> None:
        block = paddle.static.default_main_program().global_block()
        with paddle.no_grad():
            self._create_accumulators(block, [param for param, _ in pairs or ()])
            for pair in pairs or ():
                group = self._groups[self._engine.find(pair[0]).group]
                self._append_optimize_op(
                    block, {**group, "params": pair} if self._grouped else pair
                )
            self._finish_update(block, pairs or [])
        self._engine.report_only(skipped=pairs is None)

    def _global_learning_rate(self, program: Any = None) -> Tensor:
        if paddle.in_dynamic_mode():  # where we keep no such tensor
            return paddle.full([], self.get_lr(), "float32")
        return super()._global_learning_rate(program)

    def append_regularization_ops(
        self, parameters_and_grads: ParamsGrads, regularization: Any = None
    ) -> ParamsGrads:
        """Adds nothing, since the step applies the regularizers itself."""
        return parameters_and_grads

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        parameters = parameters["params"] if isinstance(parameters, dict) else parameters
        slots = [slot for slot in map(self._engine.find, parameters) if not slot.state]
        groups = self._resolve_groups() if slots else []
        with paddle.no_grad():
            for slot in slots:
                if slot.piece.held and compat.has_storage(slot.weight):
                    self._engine.ensure_state(slot, groups)
                elif slot.param.is_dist():
                    self._engine.store.hold_place(slot)

    def _create_master_weight(self, param: Tensor) -> Tensor:
        """Sharding V2 calls this before it releases a weight's storage."""
        if not self._engine.adapter.releases_weights:
            return super()._create_master_weight(param)
        self._finish_pending_loads()
        with paddle.no_grad():
            return self._engine.keep_in_master(self._engine.find(param), self._resolve_groups())

    def use_fusion_storage(self) -> None:
        raise ValueError(
            "this optimizer cannot keep its state in one fused buffer: turn off "
            "enable_fuse_optimizer_states and the zero-cost checkpoint"
        )

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        is_dict = isinstance(param_and_grad, dict)
        param, grad = param_and_grad["params"] if is_dict else param_and_grad
        if self._is_hooked():
            edited = {self._engine.find(param).group: param_and_grad} if is_dict else {}
            groups = [{**group, "grad_clip": None} for group in self._resolve_groups(edited)]
            return self._engine.step(
                [param], [grad], groups, self._checked_rate(), None, alone=True
            )
        self._queue.append((param, grad))
        if getattr(param, "last_idx", None) == 0:
            # With sharding overlap, this buffer is gathered as soon as we return.
            if self._engine.config.skip_nonfinite or self._engine.loss_scale is not None:
                self._queue.clear()
                raise ValueError("sharding overlap sends weights before an overflow can be known")
            self._finish_update(block, [])

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
        if self._is_hooked():
            return
        queue, self._queue = self._queue, []
        groups = self._resolve_groups()
        if not self._hides_clip():  # so Paddle has applied it
            if any("grad_clip" in group for group in self._groups):
                raise ValueError("this wrapper applies one clip to all; a group has its own")
            groups = [{**group, "grad_clip": None} for group in groups]
        self._step(*unzip(queue + self._left_out(parameters_and_grads)), groups)

    def _left_out(self, parameters_and_grads: Any) -> ParamsGrads:
        """Pairs that Paddle's pass did not queue, but that other ranks count on."""
        if not isinstance(parameters_and_grads, list) or self._get_auxiliary_var("found_inf"):
            return []
        empty_shards = [(p, g) for p, g in parameters_and_grads if not p._is_initialized()]
        # A patched `wrapper.step = ...` lands on this object, where the wrapper never looks.
        fill = getattr(vars(self).get("step"), "fill_gradients", None)
        return empty_shards + (with_gradients(fill(self)) if fill else [])

    # While it is built, each wrapper reads `_grad_clip`, or sets `_parameter_list` or `_shard_fn`.

    def _notice_wrapper(self) -> None:
        found = wrapper_being_built(id(self))
        if found and found[1] is not self._engine.adapter.wrapper:
            self._engine.adapt(*found)
            adapter = self._engine.adapter
            # Its own versions parse the keys of the state, and know only Paddle's.
            own = {name: getattr(type(self), name).__get__(self) for name in adapter.takes_over}
            vars(adapter.outer).update(own)

    @property
    def _parameter_list(self) -> Any:
        return vars(self)["_parameter_list"]

    @_parameter_list.setter
    def _parameter_list(self, params: Any) -> None:
        if engine := vars(self).get("_engine"):
            self._notice_wrapper()
            if paddle.in_dynamic_mode() and engine.registry.follow(params or ()):
                engine.adapt(type(engine.adapter), engine.adapter.wrapper)
        self.__dict__["_parameter_list"] = params

    @property
    def _shard_fn(self) -> Any:
        return vars(self).get("_sharding_stage")

    @_shard_fn.setter
    def _shard_fn(self, stage: Any) -> None:
        """`dist.shard_optimizer` stores its attributes here, and this is the first."""
        self._notice_wrapper()
        if not self._engine.adapter.runs_paddles_pass:
            raise RuntimeError("this optimizer cannot find the dist.shard_optimizer that wraps it")
        self._refuse_hooks("does not work under dist.shard_optimizer")
        self._sharding_stage = stage
        self._param_groups = self._parameter_list  # one pass, so one norm, for all groups

    @property
    def _accumulators_holder(self) -> dict[str, Any]:
        return {}

    @_accumulators_holder.setter
    def _accumulators_holder(self, state: dict[str, Any]) -> None:
        if state:  # Paddle's set_state_dict leaves it here for later, where we would never look
            raise RuntimeError("this wrapper cannot load the state: call the inner set_state_dict")

    @property
    def _grad_clip(self) -> Any:
        self._notice_wrapper()
        return None if self._hides_clip() else self._clip

    @_grad_clip.setter
    def _grad_clip(self, clip: Any) -> None:
        self._clip = clip

    def _hides_clip(self) -> bool:
        """Under `dist.shard_optimizer` Paddle would clip with a collective for each tensor.

        It is shown no clip, so that the fused one runs.
        """
        adapter = self._engine.adapter
        return (
            adapter.runs_paddles_pass
            and paddle.in_dynamic_mode()
            and not adapter.fuses_tensors
            and all(fused_clip(group.get("grad_clip", self._clip)) for group in self._groups)
        )
