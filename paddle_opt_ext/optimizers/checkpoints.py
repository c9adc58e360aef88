"""An optimizer's saves and loads, and the one load that may still be pending."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Optional, Protocol

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from ..checkpoint import load, read, record, save, sharded, sharded_load
from ..checkpoint.betas import Betas
from ..checkpoint.loans import WatchedEntry
from ..common.errors import Unsupported
from ..paddle_api import compat, discovery
from ..state.groups import ParameterGroups
from ..state.parameters import Slot
from ..state.store import complete_despite_interrupt
from ..step.run import Engine

Gradients = tuple[list[Tensor], list[Optional[Tensor]]]  # with their parameters first


class PendingLoad(Protocol):
    """A load that is finished later than it is made, before the state is next used.

    A save can leave one too: `dist.load_state_dict` loads by filling the entries of a save, and
    does not tell the optimizer.
    """

    @property
    def has_arrived(self) -> bool:
        """Whether anything shows that it was made. If not, it may be still to come."""

    def prepare(self, checkpoints: Checkpoints) -> load.Loaded | None:
        """Returns what has been loaded, checked and converted, or None if nothing was."""


class _EarlyLoad(NamedTuple):
    """A checkpoint that was given before the wrapper had dealt out the pieces."""

    state: dict[str, Any]
    strict: bool

    @property
    def has_arrived(self) -> bool:
        return True

    def prepare(self, checkpoints: Checkpoints) -> load.Loaded:
        return load.prepare(checkpoints.current_run(), self.state, self.strict)


class _InitialEntries(NamedTuple):
    """A `state_dict()` from before the first step, which `dist.load_state_dict` may have filled."""

    entries: dict[str, Any]
    made_from: object  # while that stays the same, they can be handed out again

    @property
    def has_arrived(self) -> bool:
        """Whether a stock or an older file was loaded. Today's format fills the state itself."""
        return self.entries["format_version"].item() != record.VERSION

    def prepare(self, checkpoints: Checkpoints) -> load.Loaded | None:
        if not self.has_arrived:
            return None
        run = checkpoints.current_run()
        return load.prepare(run, save.with_extras(dict(self.entries), {}, run.rate), strict=True)


class _ShardedEntries:
    """A `sharded_state_dict()`, which `dist.load_state_dict` may have filled."""

    def __init__(
        self, checkpoints: Checkpoints, model: Mapping[str, Any], entries: sharded.Entries
    ) -> None:
        self._checkpoints = weakref.ref(checkpoints)
        self._model = dict(model)
        self._entries = entries
        self._was_taken_back = False

    @property
    def has_arrived(self) -> bool:
        return sharded_load.has_arrived(self._entries)

    def watched(self) -> dict[str, WatchedEntry]:
        loans = self._entries.loans
        return {key: WatchedEntry(loan, self._on_use) for key, loan in loans.items()}

    def prepare(self, checkpoints: Checkpoints) -> load.Loaded | None:
        if self._was_taken_back and not self.has_arrived:
            return None  # the state may have been changed since, and old copies would undo that
        loaded = sharded_load.finish(checkpoints.current_run(), self._entries)
        self._was_taken_back = True
        return loaded

    def _on_use(self, key: str) -> None:
        """Readies the entries if Paddle has just begun to save or to load them."""
        call, checkpoints = discovery.sharded_call(), self._checkpoints()
        if call is None or checkpoints is None:
            return
        if checkpoints.pending is not self or (self._entries.fit_a_folder and not call.is_load):
            with checkpoints.saving() as run:
                self._entries = sharded.renewed(run, self._model, self._entries)
                self._was_taken_back = False
                checkpoints.pending = self
        loans = self._entries.loans
        if call.is_load and loans[key].asked_from != call.checkpoint:
            asked = {
                name: loans[entry.first_key]
                for name, entry in call.state_dict.items()
                if isinstance(entry, WatchedEntry) and entry.on_use == self._on_use
            }
            run = checkpoints.current_run()
            sharded_load.begin(run, self._entries, asked, call, checkpoints.may_drop_frozen_state)


class Checkpoints:
    def __init__(self, engine: Engine, groups: ParameterGroups) -> None:
        self.inventory = engine.inventory
        self.groups = groups
        self.pending: PendingLoad | None = None
        self._engine = engine
        self._attributes = groups.attributes
        rate = self._attributes.rate
        self.given_rate = None if isinstance(rate, LRScheduler) else rate  # to the constructor
        self.may_drop_frozen_state = False  # of a sharded checkpoint, as stock Paddle does
        # These two last from a load to the step after it.
        self._saved_betas: dict[Slot, Betas] = {}
        self._unsaved: set[Slot] = set()

    def current_run(self) -> save.Run:
        """Returns what a checkpoint would be of now, without finishing a pending load."""
        inventory, attributes = self.inventory, self._attributes
        slots = inventory.local_slots(attributes.parameters)
        groups = self.groups.resolve()
        return save.Run(inventory, slots, groups, attributes.rate, self.given_rate)

    @contextlib.contextmanager
    def saving(self) -> Iterator[save.Run]:
        """Yields the run with any pending load finished, and keeps other threads from stepping."""
        if not paddle.in_dynamic_mode():
            raise Unsupported(
                "in a static graph the state is in the program: use paddle.static.save"
            )
        with paddle.no_grad(), self._engine.lock:
            compat.wait_for_gpu(compat.default_place())  # Paddle's reads ignore stream_guard
            self.finish_load_so_far()
            yield self.current_run()
            compat.wait_for_gpu(compat.default_place())

    def state_dict(self) -> dict[str, Any]:
        if discovery.is_asked_by_a_trainer():
            with self.saving() as run:
                sharded_load.refuse_skipped_weights(run)
                return save.stock_state_dict(run, copy=False)
        if self.inventory.is_fresh and paddle.in_dynamic_mode():
            return self._initial_state_dict()
        with self.saving() as run:
            return save.state_dict(run, self.groups.first_rate)

    def sharded_state_dict(
        self, model: Mapping[str, Any], stock_keys: bool, saved_at: sharded.Folders | None
    ) -> dict[str, Any]:
        with self.saving() as run:
            entries = sharded.hand_out(run, model, stock_keys, saved_at)
            pending = _ShardedEntries(self, model, entries)
            self.pending = pending if entries.loans else None
        return pending.watched()

    def set_state_dict(self, state: Mapping[str, Any], strict: bool) -> load.LoadReport:
        """Copies a checkpoint in, or raises and changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state).__name__}")
        if not self.inventory.adapter.is_ready:  # as in Paddle, it then waits for the first step
            self.pending = _EarlyLoad(dict(state), strict)
            return load.LoadReport()
        with paddle.no_grad(), self._engine.lock:
            if isinstance(self.pending, _InitialEntries):
                state = read.without_appended_defaults(state, self.pending.entries)
                if not self.pending.has_arrived:
                    self.pending = None  # so that their memory can go before the new state is made
            if not strict:  # what this load leaves out keeps the values of the earlier one
                self.finish_pending_load()
            loaded = load.prepare(self.current_run(), state, strict)
            self._unsaved.clear()
            self._commit(loaded)
        return loaded.report

    def finish_pending_load(self) -> None:
        """Finishes it, or raises and leaves it pending, so that no step runs on half a load."""
        is_done = self.pending is None and not self._saved_betas
        if is_done or not self.inventory.adapter.is_ready:
            return
        with paddle.no_grad(), self._engine.lock:
            loaded = None if self.pending is None else self.pending.prepare(self)
            if loaded is None:
                self.pending = None
            else:
                self._commit(loaded)
            # Not earlier, since a program may set its betas after the load.
            if self._saved_betas:
                rescaled = load.under_present_betas(self.current_run(), self._saved_betas)
                if rescaled.states:
                    self._commit(rescaled)

    def begin_step(self, gradients: Gradients | None) -> None:
        """Finishes a load before a step, or raises if it lacked a parameter that the step has.

        `gradients` is None if they are not known yet.
        """
        self.finish_pending_load()
        if self._unsaved:
            self._refuse_unsaved(gradients)
            self._unsaved.clear()
        self._saved_betas.clear()

    def forget_loads(self) -> None:
        """Drops what is left to do for earlier loads."""
        self.pending = None
        self._saved_betas.clear()
        self._unsaved.clear()

    def finish_load_so_far(self) -> None:
        """Finishes the load for a reader of the state, and goes on watching if none has shown."""
        pending = self.pending
        may_still_come = pending is not None and not pending.has_arrived
        self.finish_pending_load()
        if may_still_come:
            self.pending = pending

    def finish_load_before_new_rate(self) -> None:
        """Finishes a load whose rate would otherwise replace the new one later."""
        if self.pending is not None and self.pending.has_arrived:
            self.finish_pending_load()

    def prepare_replay(self) -> None:
        """Does for a captured step what an ordinary one does on the host first."""
        if self.inventory.config.capturable:
            self.finish_pending_load()
            self._engine.refresh_rate(self.groups.current_rate())

    def _refuse_unsaved(self, gradients: Gradients | None) -> None:
        lacking = {slot for slot in self._unsaved if not slot.param.stop_gradient}
        if gradients is not None:
            pairs = zip(*self.inventory.adapter.to_update(*gradients))
            lacking &= {self.inventory.find(param) for param, grad in pairs if grad is not None}
        if lacking:
            first = min(lacking, key=lambda slot: slot.position)
            raise Unsupported(
                f"the checkpoint that was loaded has no state for {first.label}, which is being "
                "trained. To start such parameters afresh, load it with strict=False."
            )

    def _initial_state_dict(self) -> dict[str, Any]:
        """Returns the entries and remembers them, since `dist.load_state_dict` may fill them.

        They are built only once, for PaddleDetection's resume asks once for each of them.
        """
        pending = self.pending
        if not (isinstance(pending, _InitialEntries) and pending.made_from == self._sources()):
            with self.saving() as run:
                entries = save.state_dict(run, self.groups.first_rate)
                self.pending = pending = _InitialEntries(entries, self._sources())
        masters = dict(pending.entries.get("master_weights", {}))
        return save.with_extras(dict(pending.entries), masters, self._attributes.rate)

    def _sources(self) -> object:
        """Returns all that the entries of an optimizer that has taken no step depend on."""
        inventory = self.inventory
        params = [
            (id(param), param.stop_gradient, param._is_initialized())
            for param in self._attributes.parameters
        ]
        groups = self.groups.resolve()
        return inventory.store.revision, inventory.adapter, self._attributes.rate, groups, params

    def _commit(self, loaded: load.Loaded) -> None:
        def put_in_place() -> None:
            loaded.commit(self.inventory)
            self.pending = None
            for slot in loaded.states:
                self._saved_betas.pop(slot, None)
            self._saved_betas |= loaded.betas
            self._unsaved = self._unsaved - loaded.states.keys() | set(loaded.unsaved)
            self._take_rate(loaded)

        complete_despite_interrupt(put_in_place)

    def _take_rate(self, loaded: load.Loaded) -> None:
        own_rate = self._attributes.rate
        if isinstance(own_rate, LRScheduler):
            if isinstance(loaded.rate, dict):
                own_rate.set_state_dict(loaded.rate)
        else:
            if isinstance(loaded.rate, float):
                self._attributes.set_rate(loaded.rate)
            if loaded.peak_rate is not None:
                self.groups.first_rate = max(loaded.peak_rate, self._attributes.current_rate())
