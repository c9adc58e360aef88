"""Going on with the routes of a checkpoint, where an earlier release chose others than today's.

They are entered in the router's `kept`, and a run keeps them after its next checkpoint too.
A release is known by the format of its checkpoints.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...common.request import Blocks, Matrices
from ...rules.adam_mini import BlockRouter
from ...rules.base import Named, Router
from ...rules.layers import LayerInfo, Role, role_of, with_hidden_layers_marked
from ...rules.muon_router import Explained, MuonRouter
from ...state.inventory import Inventory
from ...state.parameters import Slot

Record = Mapping[str, Any]  # stock's keys have none, so theirs has only the names of the "entries"


@contextlib.contextmanager
def following_saved_routes(
    inventory: Inventory, records: Mapping[Slot, Record], any_record: Record | None = None
) -> Iterator[None]:
    """Makes the router keep the routes of those records, and undoes that if the block raises.

    With `any_record`, the records are only this rank's. A sliced parameter then goes by that one,
    since all ranks must agree and only some have its own.
    """
    router = inventory.router
    if any_record is not None:
        records = {slot: record for slot, record in records.items() if not slot.piece.slice}
    kept = before = router.kept
    if isinstance(router, BlockRouter):
        kept = _saved_blocks(router, records)
    elif isinstance(router, MuonRouter):
        kept = _saved_routings(router, inventory.registry.slots, records, any_record or {})
    with contextlib.ExitStack() as on_failure:
        if kept != before:
            on_failure.callback(inventory.set_kept_layouts, before)
            _keep(inventory, kept)
        yield
        on_failure.pop_all()


def follow_pickled_routes(inventory: Inventory, release: int) -> None:
    """Keeps the routing of a pickled Muon."""
    router, slots = inventory.router, inventory.registry.slots
    if not isinstance(router, MuonRouter):
        return
    for name, fields in router.kept.items():  # format 3 has True for the routing of format 2
        router.kept[name] = _Routing(2) if fields is True else _Routing(*fields)
    if release <= 2:
        layers = {name: LayerInfo(*fields) for name, fields in router.layers.items()}
        shapes = {slot.name: list(slot.param.shape) for slot in slots}
        marked = with_hidden_layers_marked(layers, shapes)
        router.layers = {name: tuple(layer) for name, layer in marked.items()}
        changed = [slot for slot in slots if _Routing(2).differs(router, slot, shapes[slot.name])]
        _keep(inventory, {slot.name: _Routing(2) for slot in changed})


def is_guess(router: Router, slot: Slot) -> bool:
    """Returns whether the route is the router's own choice, which yields to a checkpoint's."""
    if isinstance(router, BlockRouter):
        router.kind_of(slot)
        return slot.name in router.guesses
    return isinstance(router, MuonRouter)  # even under use_muon, the parts of a fused weight are


def kept_fact(router: Router) -> int:
    """Returns what a record says of the routes in `kept`, which must not be empty."""
    if isinstance(router, MuonRouter):
        return min(routing.release for routing in router.kept.values())
    return True


def _keep(inventory: Inventory, kept: dict[str, Any]) -> None:
    added = kept.keys() - inventory.router.kept.keys()
    labels = [slot.label for slot in inventory.registry.all_slots if slot.name in added]
    inventory.set_kept_layouts(kept)
    is_muon = isinstance(inventory.router, MuonRouter)
    what, summary = ("routing", "routing") if is_muon else ("Adam-mini blocks", "partition")
    if labels:
        warnings.warn(
            f"{len(labels)} parameters, such as {labels[0]}, keep the {what} of their checkpoint, "
            f"where a new run would choose otherwise. See {summary}_summary().",
            stacklevel=3,
        )


# Adam-mini, whose guesses were others in format 1.


def _saved_blocks(router: BlockRouter, records: Mapping[Slot, Record]) -> dict[str, Any]:
    kept, today = dict(router.kept), dataclasses.replace(router, kept={})
    for slot, record in records.items():
        if not (record.get("rule") == "AdamWMini" and "blocks" in record and is_guess(today, slot)):
            continue
        kept.pop(slot.name, None)
        if record["version"] == 1 or record.get("kept"):
            saved = Blocks(*record["blocks"]) if record["blocks"] else None
            shape = slot.piece.shape
            if _fits(saved, shape) and saved != today.route(slot, shape).blocks:
                kept[slot.name] = tuple(saved) if saved else None
    return kept


def _fits(blocks: Blocks | None, shape: list[int]) -> bool:
    if blocks is None or blocks.lines == 1:
        return True
    return blocks.lines == math.prod(shape[1:] if blocks.by_column else shape[:1])


# Muon, whose routing was another in format 2, and again in format 3.


class _Routing(NamedTuple):
    """How an earlier release routed one parameter."""

    release: int
    uses_muon: bool | None = None  # if the saved state shows it

    def explain(self, router: MuonRouter, named: Named, shape: list[int]) -> Explained:
        """Asks a router that has seen no model, and has none of the later options for splitting."""
        earlier = (_Format2Router if self.release <= 2 else MuonRouter)(
            router.rules,
            muon_exclude_patterns=router.muon_exclude_patterns,
            layers=router.layers,
            orders=router.orders,
        )
        if self.uses_muon is not None:
            _, split = earlier.order_for(named)
            earlier.orders = {named.name: (self.uses_muon, split)}
        return earlier.explain(named, shape)

    def differs(self, today: MuonRouter, named: Named, shape: list[int]) -> bool:
        return self.explain(today, named, shape)[1] != today.explain(named, shape)[1]

    def __reduce__(self) -> tuple[type, tuple[tuple]]:
        return tuple, (tuple(self),)  # a pickle holds plain data


class _Format2Router(MuonRouter):
    """It took a hidden layer for a head, knew experts only by name, and left gates in queries."""

    def role_and_order(
        self, name: str, path: str | None, shape: list[int], layer: LayerInfo
    ) -> tuple[Role, bool]:
        role, by_row = super().role_and_order(name, path, shape, layer._replace(is_hidden=False))
        return role_of(name, path, shape, layer) if role == "experts" else role, by_row

    def split_as_asked(self, layout: Matrices, *_: Any) -> Matrices:
        return layout


def _saved_routings(
    router: MuonRouter, slots: list[Slot], records: Mapping[Slot, Record], any_record: Record
) -> dict[str, Any]:
    today = dataclasses.replace(router, kept={})
    routings: dict[Slot, _Routing | None] = {}
    if any_record.get("rule") == "Muon":
        routings = {slot: _routing_of_run(any_record) for slot in slots if slot.piece.slice}
    for slot, record in records.items():
        if record.get("rule", "Muon") == "Muon" and record.get("entries"):
            present = None if "rule" in record else router.kept.get(slot.name)
            routings[slot] = _routing_of(today, slot, record, present)

    kept = dict(router.kept)
    for slot, routing in routings.items():
        kept.pop(slot.name, None)
        if routing is not None and routing.differs(today, slot, slot.piece.shape):
            kept[slot.name] = routing
    return kept


def _routing_of(
    today: MuonRouter, slot: Slot, record: Record, present: _Routing | None
) -> _Routing | None:
    """Returns the routing that gave a parameter its saved state, or else the `present` one."""
    uses_muon = not any(name.startswith("moment2") for name in record["entries"])
    if "rule" in record and (of_run := _routing_of_run(record)):
        return of_run._replace(uses_muon=uses_muon)
    # The buffers count only if some release chose so, since AdamW's own look the same.
    for routing in (present, None, _Routing(3), _Routing(2)):
        router = dataclasses.replace(today, kept={slot.name: routing} if routing else {})
        if bool(router.route(slot, slot.piece.shape).matrices) == uses_muon:
            return routing
    return present


def _routing_of_run(record: Record) -> _Routing | None:
    """Returns the routing that the run had, or None for today's. Format 3 says True for 2."""
    kept = record.get("kept")
    release = 2 if kept is True else kept or record["version"]
    return _Routing(release) if release <= 3 else None
