"""The way in for `dist.shard_optimizer`, which never calls `step`."""

from __future__ import annotations

from typing import Any

import paddle

from .distributed.wrappers import ShardOptimizer
from .engine.gradients import ParamsGrads, fused_clip, unzip, with_gradients
from .engine.step import Engine
from .paddle_api import compat, optimizers


class PassHooks(paddle.optimizer.AdamW):
    """The part of FusedOptimizer that Paddle's own pass over the parameters calls.

    That pass hands over one parameter at a time. They are queued, and stepped together at its end.
    The base is AdamW for every rule, because `dist.shard_optimizer` takes nothing else.
    """

    _engine: Engine
    _queue: ParamsGrads

    def append_regularization_ops(
        self, parameters_and_grads: ParamsGrads, regularization: Any = None
    ) -> ParamsGrads:
        """Adds nothing, since the step applies the regularizers itself."""
        return parameters_and_grads

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        parameters = parameters["params"] if isinstance(parameters, dict) else parameters
        slots = [slot for slot in map(self._engine.registry.find, parameters) if not slot.state]
        groups = self._resolve_groups() if slots else []
        with paddle.no_grad():
            for slot in slots:
                if compat.has_storage(slot.param):
                    self._engine.ensure_state(slot, groups)
                elif slot.param.is_dist():
                    self._engine.store.hold_place(slot)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        is_dict = isinstance(param_and_grad, dict)
        param, grad = param_and_grad["params"] if is_dict else param_and_grad
        self._queue.append((param, grad))
        if getattr(param, "last_idx", None) == 0:
            # With sharding overlap, this buffer is gathered as soon as we return.
            if self._engine.config.skip_nonfinite or self._engine.loss_scale is not None:
                self._queue.clear()
                raise ValueError("sharding overlap sends weights before an overflow can be known")
            self._finish_update(block, [])

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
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

    @property
    def _shard_fn(self) -> Any:
        return vars(self).get("_sharding_stage")

    @_shard_fn.setter
    def _shard_fn(self, stage: Any) -> None:
        """The wrapper stores its attributes here, and this is the first."""
        self._sharding_stage = stage
        self._param_groups = self._parameter_list  # one pass, so one norm, for all groups
        if (wrapper := optimizers.calling_wrapper(self)) is None:
            raise RuntimeError("this optimizer cannot find the dist.shard_optimizer that wraps it")
        self._engine.adapter = ShardOptimizer(wrapper)
        # The wrapper inherits Paddle's versions, which would drop our state without a word.
        methods = ["state_dict", "set_state_dict", "load_state_dict", "clear_grad", "set_lr"]
        wrapper.__dict__.update(
            {m: getattr(self, m) for m in (*methods, "append_regularization_ops")}
        )

    @property
    def _accumulators_holder(self) -> dict[str, Any]:
        return {}

    @_accumulators_holder.setter
    def _accumulators_holder(self, state: dict[str, Any]) -> None:
        if state:  # Paddle's set_state_dict leaves it here for later, where we would never look
            raise RuntimeError("this wrapper cannot load the state: call the inner set_state_dict")

    @property
    def _grad_clip(self) -> Any:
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
