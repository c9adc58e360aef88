"""Which rank iterates on each of Muon's matrices that are cut, and in which wave.

Every rank of a group works this out for itself from the same facts, so that none has to ask.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive elements of one rank's piece of a parameter."""

    rank: int
    begin: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.begin


class CutMatrix(NamedTuple):
    """Where the elements of one matrix are. No rank has more than one span of them."""

    spans: tuple[Span, ...]  # shard after shard, and in each in the order of its elements
    flops: int

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


Parameter = tuple[CutMatrix, ...]  # a stack of experts has many


class Schedule(NamedTuple):
    owners: list[list[int]]  # for each parameter, the rank that iterates on each of its matrices
    waves: list[list[int]]  # the parameters of each exchange


@functools.lru_cache(maxsize=8)  # a step is planned anew whenever an option changes
def schedule(parameters: tuple[Parameter, ...], most_elements: int) -> Schedule:
    """Returns owners with about equal flops, and waves in which no rank has too many elements."""
    costliest_first = sorted(
        range(len(parameters)), key=lambda index: -sum(each.flops for each in parameters[index])
    )
    flops: Counter[int] = Counter()
    owners: list[list[int]] = [[] for _ in parameters]
    waves: list[_Wave] = []
    for index in costliest_first:
        owners[index] = _choose_owners(parameters[index], flops)
        needs = _needs_of(parameters[index], owners[index])
        wave = next((each for each in waves if each.has_room_for(needs)), None)
        if wave is None:
            wave = _Wave([], Counter(), max([most_elements, *needs.values()]))
            waves.append(wave)
        wave.parameters.append(index)
        wave.needs.update(needs)
    return Schedule(owners, [wave.parameters for wave in waves])


def _choose_owners(parameter: Parameter, flops: Counter[int]) -> list[int]:
    """Gives each matrix to the least busy of its holders, and adds to that rank's `flops`."""
    owners = [0] * len(parameter)
    fewest_holders_first = sorted(enumerate(parameter), key=lambda pair: len(pair[1].spans))
    for number, matrix in fewest_holders_first:
        owner = min(matrix.spans, key=lambda span: (flops[span.rank], -span.size)).rank
        flops[owner] += matrix.flops
        owners[number] = owner
    return owners


def _needs_of(parameter: Parameter, owners: list[int]) -> Counter[tuple[str, int]]:
    """Returns the elements of scratch memory that each rank needs, by their use and the rank."""
    needs: Counter[tuple[str, int]] = Counter()
    for matrix, owner in zip(parameter, owners):
        needs["matrices to iterate on", owner] += matrix.size
        for span in matrix.spans:
            needs["its own pieces", span.rank] += span.size
    return needs


class _Wave(NamedTuple):
    parameters: list[int]
    needs: Counter[tuple[str, int]]
    most_elements: int

    def has_room_for(self, more: Counter[tuple[str, int]]) -> bool:
        return all(self.needs[key] + size <= self.most_elements for key, size in more.items())
