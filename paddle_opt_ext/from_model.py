"""The base of the optimizers that treat each parameter by its place in the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import paddle

from .optimizer import FusedOptimizer
from .rules.layers import read_model

_Self = TypeVar("_Self", bound="ModelAware")


class ModelAware(FusedOptimizer):
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        model = self.__dict__.pop("model", paddle.nn.Layer())
        layers = {name: tuple(layer) for name, layer in read_model(model).items()}
        names = {param.name: name for name, param in model.named_parameters()}
        super().__init__({**arguments, "layers": layers, "names": names})

    @classmethod
    def from_model(
        cls: type[_Self], model: paddle.nn.Layer, *arguments: Any, **keywords: Any
    ) -> _Self:
        """Reads names, layer types and head counts from `model`; the rest is as in the constructor.

        `parameters` defaults to all of the model's, and may be some of them, or groups.
        """
        optimizer = cls.__new__(cls)
        optimizer.model = model  # until the constructor has read it
        own = next(base for base in cls.__mro__ if ModelAware in base.__bases__)
        if "parameters" not in list(inspect.signature(own).parameters)[: len(arguments)]:
            keywords.setdefault("parameters", model.parameters())
        cls.__init__(optimizer, *arguments, **keywords)
        return optimizer


def as_table(rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
