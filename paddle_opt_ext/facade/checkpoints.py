"""An optimizer's saves and loads, and the one load that may still be pending."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import paddle
from paddle.optimizer.lr import LRScheduler

from ..checkpoint import load, read, record, save, sharded
from ..common.errors import Unsupported
from ..engine.groups import ParameterGroups
from ..engine.state import complete_despite_interrupt
from ..engine.step import Engine
from ..paddle_api import compat, discovery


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

    def __init__(self, handed_out: list[sharded.HandedOut]) -> None:
        self._handed_out = handed_out
        self._was_taken_back = False

    @property
    def has_arrived(self) -> bool:
        return any(each.was_filled for each in self._handed_out)

    def prepare(self, checkpoints: Checkpoints) -> load.Loaded | None:
        if self._was_taken_back and not self.has_arrived:
            return None  # the state may have been changed since, and old copies would undo that
        inventory = checkpoints.inventory
        groups = checkpoints.groups.resolve(inventory.adapter)
        loaded = sharded.finish_loads(inventory, groups, self._handed_out)
        self._was_taken_back = True
        return loaded


class Checkpoints:
    def __init__(self, engine: Engine, groups: ParameterGroups) -> None:
        self.inventory = engine.inventory
        self.groups = groups
        self.pending: PendingLoad | None = None
        self._engine = engine
        self._attributes = groups.attributes

    def current_run(self) -> save.Run:
        """Returns what a checkpoint would be of now, without finishing a pending load."""
        inventory, attributes = self.inventory, self._attributes
        slots = inventory.local_slots(attributes.parameters)
        return save.Run(inventory, slots, self.groups.resolve(inventory.adapter), attributes.rate)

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
                return save.stock_state_dict(run, copy=False)
        if self.inventory.is_fresh and paddle.in_dynamic_mode():
            return self._initial_state_dict()
        with self.saving() as run:
            return save.state_dict(run, self.groups.first_rate)

    def sharded_state_dict(
        self, model: Mapping[str, Any], stock_keys: bool, saved_at: sharded.Folders | None
    ) -> dict[str, Any]:
        with self.saving() as run:
            entries, handed_out = sharded.sharded_state_dict(run, model, stock_keys, saved_at)
            self.pending = _ShardedEntries(handed_out) if handed_out else None
        return entries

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
            self._commit(loaded)
        return loaded.report

    def finish_pending_load(self) -> None:
        """Finishes it, or raises and leaves it pending, so that no step runs on half a load."""
        if self.pending is None or not self.inventory.adapter.is_ready:
            return
        with paddle.no_grad(), self._engine.lock:
            loaded = self.pending.prepare(self)
            if loaded is None:
                self.pending = None
            else:
                self._commit(loaded)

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
        groups = self.groups.resolve(inventory.adapter)
        return inventory.store.revision, inventory.adapter, self._attributes.rate, groups, params

    def _commit(self, loaded: load.Loaded) -> None:
        own_rate = self._attributes.rate
        is_constant = not isinstance(own_rate, LRScheduler)
        if is_constant and isinstance(loaded.rate, float) and loaded.rate != own_rate:
            warnings.warn(
                f"the checkpoint's learning rate, {loaded.rate:g}, replaces this optimizer's "
                f"{own_rate:g}. Call set_lr afterwards to keep your own.",
                stacklevel=4,
            )

        def put_in_place() -> None:
            loaded.commit(self.inventory)
            self.pending = None
            self._take_rate(loaded)

        complete_despite_interrupt(put_in_place)

    def _take_rate(self, loaded: load.Loaded) -> None:
        own_rate = self._attributes.rate
        if isinstance(own_rate, LRScheduler):
            if isinstance(loaded.rate, dict):
                own_rate.set_state_dict(loaded.rate)
        elif isinstance(loaded.rate, float):
            self.groups.first_rate = loaded.peak_rate or max(self.groups.first_rate, loaded.rate)
            self._attributes.set_rate(loaded.rate)
