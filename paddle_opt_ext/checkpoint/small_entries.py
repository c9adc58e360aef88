"""The small entries of a checkpoint, made and read in bulk.

Making one tensor from Python costs as much as cutting ten from a larger one, and reading one from
a device makes the host wait.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ..paddle_api import compat


class SmallEntries:
    """Collects the bytes of small entries, and then makes a host tensor for each."""

    def __init__(self) -> None:
        self._alike: dict[tuple[str, int], dict[str, bytes]] = {}

    def add(self, key: str, data: bytes, dtype: str) -> None:
        self._alike.setdefault((dtype, len(data)), {})[key] = data

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors by key. Each has its key as its name."""
        tensors = {}
        for (dtype, _), data_of in self._alike.items():
            values = np.frombuffer(bytearray().join(data_of.values()), dtype)
            joined = compat.from_numpy(values, dtype, compat.host_place())
            for key, tensor in zip(data_of, paddle.split(joined, len(data_of))):
                tensor.name = key
                tensors[key] = tensor
        return tensors


def read_counts(counts: Sequence[Tensor]) -> list[int]:
    """Returns the values of step counts, which are tensors of shape [1]."""
    if not counts:
        return []
    place = counts[0].place
    if not all(count.place._equals(place) for count in counts):
        return [count.item() for count in counts]
    return compat.to_numpy(paddle.concat(list(counts))).tolist()
