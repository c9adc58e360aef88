"""The optimizers' checkpoints and pickles."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any, cast

import paddle
from paddle.optimizer.lr import LRScheduler

from . import old_pickles
from .checkpoint import format1, load, read, record, save, sharded
from .engine.parameters import Registry
from .engine.state import finish
from .hooks import PassHooks
from .paddle_api import optimizers

_NOT_PICKLED = (
    "_engine",
    "_resolver",
    "_pending_loads",
    "_fresh_entries",
    "helper",
    "_learning_rate_map",
)


class Persistent(PassHooks):
    """The part of FusedOptimizer that saves and loads."""

    _learning_rate: float | LRScheduler
    _first_rate: Any  # a constant one is the default peak for corrected weight decay
    _pending_loads: list[sharded.PendingLoad]
    _waiting_load: tuple[dict[str, Any], bool] | None
    _fresh_entries: tuple[object, dict[str, Any]]  # a state_dict(), while nothing has changed

    def _forget_loads(self) -> None:
        self._pending_loads, self._waiting_load, self._fresh_entries = [], None, (None, {})

    def state_dict(self) -> dict[str, Any]:
        """The state of every trainable parameter, in the format of docs/checkpoints.md.

        As in Paddle, the tensors are views that later steps change; save or copy them first.
        """
        with paddle.no_grad(), self._engine.lock:
            if optimizers.is_asked_by_a_trainer():
                return save.stock_state_dict(self._snapshot(), copy=False)
            if not self._engine.is_fresh or not paddle.in_dynamic_mode():
                return save.state_dict(self._snapshot(), self._first_rate)
            # PaddleDetection's resume asks once for each entry.
            if self._fresh_entries[0] != self._fresh_key():
                entries = save.state_dict(self._snapshot(), self._first_rate)
                self._fresh_entries = self._fresh_key(), entries
            entries = dict(self._fresh_entries[1])
            masters = dict(entries.get("master_weights", {}))
            return save.with_extras(entries, masters, self._learning_rate)

    def _fresh_key(self) -> object:
        engine, params = self._engine, optimizers.parameters_of(self)
        there = [(id(param), param.stop_gradient, param._is_initialized()) for param in params]
        return (
            engine.store.revision,
            engine.adapter,
            self._learning_rate,
            self._resolve_groups(),
            there,
        )

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> load.LoadReport:
        """Copies a checkpoint in, or raises and changes nothing.

        With strict=False it loads the parameters that match, and reports the rest. A saved
        constant rate replaces this optimizer's; call `set_lr` afterwards to override it.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        if not self._engine.adapter.is_ready:  # as in Paddle, it then waits for the first step
            self._waiting_load = dict(state_dict), strict
            return load.LoadReport()
        with paddle.no_grad(), self._engine.lock:
            state_dict = read.without_own_filling(state_dict, self._fresh_entries[1])
            self._fresh_entries = None, {}
            self._commit(loaded := load.prepare(self._run(), state_dict, strict))
        return loaded.report

    def _commit(self, loaded: load.Loaded) -> None:
        rate, is_constant = loaded.rate, not isinstance(self._learning_rate, LRScheduler)
        if is_constant and rate is not None and rate != self._learning_rate:
            warnings.warn(
                f"the checkpoint's learning rate, {rate:g}, replaces this optimizer's "
                f"{self._learning_rate:g}. Call set_lr afterwards to keep your own.",
                stacklevel=3,
            )

        def commit() -> None:
            loaded.commit(self._engine)
            self._forget_loads()
            if isinstance(rate, dict):
                cast(LRScheduler, self._learning_rate).set_state_dict(rate)
            elif is_constant and rate is not None:
                self._first_rate = loaded.peak_rate or max(self._first_rate, rate)
                self.set_lr(rate)
            self.refresh_lr()

        finish(commit)

    load_state_dict = set_state_dict

    def sharded_state_dict(
        self,
        model_sharded_state_dict: Mapping[str, Any],
        *,
        stock_keys: bool = False,
        saved_at: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """The state by structured name, for `dist.save_state_dict` and `dist.load_state_dict`.

        `stock_keys` gives stock Paddle's entries, in float32, to exchange checkpoints with it.
        `saved_at` is the folder that is about to be loaded; the entries are then made to fit it.
        """
        with paddle.no_grad(), self._engine.lock:
            entries, self._pending_loads = sharded.sharded_state_dict(
                self._snapshot(), model_sharded_state_dict, stock_keys, saved_at
            )
        return entries

    def export_float32_state(self) -> dict[str, Any]:
        """A plain float32 copy of the state, as the stock optimizer would have saved it."""
        with paddle.no_grad(), self._engine.lock:
            return save.stock_state_dict(self._snapshot(), copy=True)

    def _run(self) -> save.Run:
        slots = self._engine.local_slots(optimizers.parameters_of(self))
        return save.Run(self._engine, slots, self._resolve_groups(), self._learning_rate)

    def _snapshot(self) -> save.Run:
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "in a static graph the state is in the program: use paddle.static.save"
            )
        self._finish_pending_loads()
        return self._run()

    def _finish_pending_loads(self) -> None:
        if handed := self._fresh_entries[1]:
            self._fresh_entries = None, {}
            if handed["format_version"].item() != record.VERSION:  # it was filled in place
                self.set_state_dict(save.with_extras(dict(handed), {}, self._learning_rate))
        if self._waiting_load:
            self.set_state_dict(*self._waiting_load)
        if self._pending_loads:
            with paddle.no_grad():
                groups = self._resolve_groups()
                self._commit(sharded.finish_loads(self._engine, groups, self._pending_loads))

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle depends on no inner class."""
        if self._engine.adapter.group is not None:
            raise TypeError(
                "under a sharding wrapper, save the optimizer's state_dict(), not itself"
            )
        self._finish_pending_loads()
        state = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        return {
            **state,
            "_slots": self._engine.registry.as_data(),
            "_format_version": record.VERSION,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.upgraded(state)
        record.check_version(version := state.pop("_format_version"), "the pickle")
        registry = Registry(state["_arguments"].get("names", {}), state.pop("_slots"))
        self.__dict__.update(state, helper=None, _learning_rate_map={})
        self._start_engine(registry, self._make_rule(self._arguments))
        store, self._engine.is_fresh = self._engine.store, False
        for slot in [*registry.slots, *registry.stand_ins.values()] if version == 1 else ():
            if any(role.endswith("_scale") for role in slot.state):
                store.set(slot, format1.recoded(store.get(slot)))
