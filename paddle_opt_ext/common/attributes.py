"""Replacing an attribute of someone else's class, module or object for a while."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any


def replace_attribute(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Sets an attribute until `undo` is closed."""
    # Not `setattr`, which Paddle's wrappers would pass on to the optimizer inside them.
    plain: Any = type if isinstance(owner, type) else object
    if name in vars(owner):
        undo.callback(plain.__setattr__, owner, name, vars(owner)[name])
    else:
        undo.callback(plain.__delattr__, owner, name)
    plain.__setattr__(owner, name, value)
