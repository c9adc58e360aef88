"""Showing a model to the optimizers that treat each parameter by its place in it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from paddle.nn import Layer

from ..rules.layers import read_model
from .arguments import Arguments

_Optimizer = TypeVar("_Optimizer")
_shown: contextvars.ContextVar[Layer | None] = contextvars.ContextVar("model", default=None)


@contextlib.contextmanager
def showing(model: Layer | None) -> Iterator[None]:
    """Shows the model to the optimizer that is built in this block.

    A constructor has Paddle's arguments, and a subclass passes on only those.
    """
    token = _shown.set(model)
    try:
        yield
    finally:
        _shown.reset(token)


def shown_model() -> Layer | None:
    return _shown.get()


def with_shown_model(arguments: Arguments) -> Arguments:
    """Adds what the model says of its parameters: their layers and their structured names."""
    model = shown_model()
    if model is None:
        return arguments
    layers = {name: tuple(layer) for name, layer in read_model(model).items()}
    names = {param.name: name for name, param in model.named_parameters()}
    routing = {**arguments.routing, "layers": layers}
    return dataclasses.replace(arguments, routing=routing, structured_names=names)


def built_from_model(
    cls: type[_Optimizer], base: type, model: Layer, arguments: tuple, keywords: dict[str, Any]
) -> _Optimizer:
    """Builds `cls`, which is or derives from `base`. By default it gets all the parameters."""
    given_by_position = list(inspect.signature(base).parameters)[: len(arguments)]
    if "parameters" not in given_by_position:
        keywords = {"parameters": model.parameters(), **keywords}
    with showing(model):
        return cls(*arguments, **keywords)


def as_table(rows: Iterable[Sequence[str]]) -> str:
    """Returns the rows as lines of text with aligned columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
