"""Which rank iterates on each of Muon's matrices that are cut, and in which wave.

Every rank of a group works this out for itself from the same facts, so that none has to ask.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple


class Run(NamedTuple):
    """Consecutive elements of one rank's piece of a parameter."""

    rank: int
    begin: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.begin


class CutMatrix(NamedTuple):
    """Where the elements of one matrix are. No rank has more than one run of them."""

    runs: tuple[Run, ...]  # shard after shard, and in each in the order of its elements
    flops: int

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)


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
        needs = _Needs.of(parameters[index], owners[index])
        wave = next((each for each in waves if each.has_room_for(needs)), None)
        if wave is None:
            wave = _Wave(max(most_elements, needs.largest))
            waves.append(wave)
        wave.add(index, needs)
    return Schedule(owners, [wave.parameters for wave in waves])


def _choose_owners(parameter: Parameter, flops: Counter[int]) -> list[int]:
    """Gives each matrix to the least busy of its holders, and adds to that rank's `flops`."""
    owners = [0] * len(parameter)
    fewest_holders_first = sorted(enumerate(parameter), key=lambda pair: len(pair[1].runs))
    for number, matrix in fewest_holders_first:
        owner = min(matrix.runs, key=lambda run: (flops[run.rank], -run.size)).rank
        flops[owner] += matrix.flops
        owners[number] = owner
    return owners


class _Needs(NamedTuple):
    """The elements of scratch memory that each rank needs."""

    held: Counter[int]  # for its own pieces
    owned: Counter[int]  # for the matrices that it iterates on

    @classmethod
    def of(cls, parameter: Parameter, owners: list[int]) -> _Needs:
        needs = cls(Counter(), Counter())
        for matrix, owner in zip(parameter, owners):
            needs.owned[owner] += matrix.size
            for run in matrix.runs:
                needs.held[run.rank] += run.size
        return needs

    @property
    def largest(self) -> int:
        return max([*self.held.values(), *self.owned.values()], default=0)


class _Wave:
    def __init__(self, most_elements: int) -> None:
        self.parameters: list[int] = []
        self._most_elements = most_elements
        self._needs = _Needs(Counter(), Counter())

    def has_room_for(self, needs: _Needs) -> bool:
        return self._fits(self._needs.owned, needs.owned) and self._fits(
            self._needs.held, needs.held
        )

    def add(self, parameter: int, needs: _Needs) -> None:
        self.parameters.append(parameter)
        self._needs.held.update(needs.held)
        self._needs.owned.update(needs.owned)

    def _fits(self, present: Counter[int], more: Counter[int]) -> bool:
        return all(present[rank] + size <= self._most_elements for rank, size in more.items())
