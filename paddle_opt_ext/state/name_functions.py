"""Telling which names a user's function was written for.

Paddle hands such functions generated names, as in linear_0.b_0. One that was written for the
model's own, as in fc.bias, would silently find nothing in them. What a function looks for shows in
its answers: it recognises a name if it answers otherwise than for an empty one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..common.checks import by_value
from ..common.errors import Unsupported
from .parameters import Registry, Slot

_GENERATED_END = re.compile(r"\.([wb])_\d+$")
_STRUCTURED_END = {"w": ".weight", "b": ".bias"}


class NameFunction:
    """A function of a name or a parameter, which is shown the names that it looks for."""

    def __init__(self, option: str, function: Callable[[Any], Any], registry: Registry) -> None:
        self.function = function
        self._option, self._registry = option, registry
        self._takes_name = option == "apply_decay_param_fun"
        self._judged_slots = 0
        self._gets_structured_names = False

    def gets_structured_names(self) -> bool:
        """Tries the function on first use, since it may not work yet in the constructor."""
        if self._judged_slots != len(self._registry.slots):
            self._gets_structured_names = self._looks_for_structured_names()
            self._judged_slots = len(self._registry.slots)
        return self._gets_structured_names

    def __call__(self, argument: Any) -> Any:
        if not self.gets_structured_names():
            return self.function(argument)
        registry, answer = self._registry, self.function(argument)
        slot = (
            registry.by_name.get(argument) if self._takes_name else registry.by_id.get(id(argument))
        )
        if slot is None or not slot.structured_name or by_value(answer) != self._ask(slot, ""):
            return answer  # as for "norm", which layer_norm_0.w_0 has where ln.weight has not
        return self._ask(slot, slot.structured_name)

    def _ask(self, slot: Slot, name: str) -> Any:
        return by_value(self.function(name if self._takes_name else _Renamed(slot.param, name)))

    def _looks_for_structured_names(self) -> bool:
        """Returns False wherever stock Paddle's reading makes sense of the function."""
        slots = self._registry.slots

        def tells_apart(one: str, other: str) -> bool:
            return any(self._ask(slot, one) != self._ask(slot, other) for slot in slots)

        def recognises(slot: Slot, name: str | None) -> bool:
            return name is not None and self._ask(slot, name) != self._ask(slot, "")

        try:
            if tells_apart("x_0.w_0", "x_0.b_0"):
                return False
            if not tells_apart("x.weight", "x.bias"):
                if any(recognises(slot, slot.name) for slot in slots):
                    return False
                return any(recognises(slot, slot.structured_name) for slot in slots)
            missed = [
                slot
                for slot in slots
                if not (slot.structured_name or slot.param.stop_gradient)
                and self._ask(slot, slot.name) != self._ask(slot, _with_structured_end(slot.name))
            ]
        except Exception:  # it takes only the real thing, as a lookup in a dict does
            return False
        if missed:
            raise Unsupported(
                f"{self._option} looks for 'weight' or 'bias', and cannot find that in Paddle's "
                f"generated name {missed[0].name}. Pass model.named_parameters(), or look for "
                "'.w_' and '.b_'."
            )
        return True


class _Renamed:
    """A parameter under another name."""

    def __init__(self, param: Any, name: str) -> None:
        self._param, self.name = param, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._param, attribute)


def _with_structured_end(name: str) -> str:
    return _GENERATED_END.sub(lambda found: _STRUCTURED_END[found[1]], name)
