"""A step that is taken during the backward pass, one bucket of finished gradients at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from itertools import compress
from typing import NoReturn

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..paddle_api import backward, compat
from ..rules.base import Group
from . import stepped
from .report import PendingReport
from .run import Engine

# A bucket is full at this share of all trained elements, within the two bounds. Smaller buckets
# save more memory, and each costs one call of the kernels.
SHARE = 1 / 16
FEWEST_ELEMENTS = 1 << 18
MOST_ELEMENTS = 1 << 25
# Shorter vectors wait for the end of the pass. A bias gets its gradient before its segment is
# recomputed, which then still reads it.
LONG_VECTOR = 1 << 18

SCALED = (
    "step_in_backward does not work with a loss scale, since an overflow is known only after the "
    "last gradient. Train in bfloat16, with no GradScaler or with enable=False."
)


class StepInBuckets:
    """One step. It hears of each gradient, and steps and frees them a bucket at a time.

    Parameters are listed by their `id`. `read_step` returns all of them, the groups and the rate.
    """

    def __init__(
        self,
        engine: Engine,
        kept: set[int],
        read_step: Callable[[], tuple[list[Tensor], list[Group], float]],
    ) -> None:
        self.has_begun = False
        self.params: list[Tensor] = []
        self.stepped: dict[int, Tensor] = {}
        self._engine = engine
        self._kept = kept  # those that wait for `finish`
        self._read_step = read_step
        self._groups: list[Group] = []
        self._rate = 0.0
        self._reports: list[PendingReport] = []
        self._error: BaseException | None = None  # which ends the step, even if it is caught
        # These have a gradient, and are not stepped yet.
        self._bucket: dict[int, Tensor] = {}
        self._waiting: dict[int, Tensor] = {}  # for the end of the pass
        self._elements = 0  # in the bucket
        self._capacity = 0.0
        self._hidden: list[backward.Hidden] = []  # the stepped ones, while a pass runs

    @contextlib.contextmanager
    def during_pass(self) -> Iterator[None]:
        """Surrounds a backward pass. After it, all that it has reached is stepped, or nothing."""
        self._begin()
        try:
            self._hide(list(self.stepped.values()))
            with backward.hooking_gradients(self.params, self._hook):
                yield
        except Exception as error:
            if self._error is not None:  # of which Paddle has made an OSError
                raise self._error from None
            if self._hidden and backward.is_about_a_hidden_tensor(error):
                self._error = Unsupported(stepped.READ_TOO_LATE)
                raise self._error from error
            raise
        finally:
            while self._hidden:
                self._hidden.pop().show()
        if self.stepped or self._elements >= self._capacity:
            self._step([*self._bucket.values(), *self._waiting.values()])
            self._bucket, self._waiting, self._elements = {}, {}, 0

    def finish(self) -> None:
        """Steps every parameter that still has a gradient."""
        self._begin()
        stepped.unguard(self.stepped.values())
        rest = _with_gradient(self.params)
        for param in rest:
            if id(param) in self.stepped:
                self._refuse_second_gradient(param)
        self._step(rest)
        stepped.unguard(rest)
        self._engine.end_step(self._reports)

    def abandon(self) -> None:
        """Ends a step that has failed. No stepped parameter keeps its guard or a gradient."""
        stepped.unguard(self.stepped.values())
        for param in self.stepped.values():
            backward.release_gradients(param)

    def _begin(self) -> None:
        if self._error is not None:
            raise self._error
        if self.has_begun:
            return
        self.params, self._groups, self._rate = self._read_step()
        self._engine.begin_tracking()
        trained = sum(map(math.prod, [p.shape for p in self.params if not p.stop_gradient]))
        self._capacity = min(max(SHARE * trained, FEWEST_ELEMENTS), MOST_ELEMENTS)
        self.has_begun = True

    def _hook(self, param: Tensor, grad: Tensor | None) -> None:
        """This gradient is yet to be added to the parameter's own, but all earlier ones are."""
        try:
            self._take_note(param, grad)
        except BaseException as error:
            self._error = error
            raise

    def _take_note(self, param: Tensor, grad: Tensor | None) -> None:
        key = id(param)
        if backward.is_scaled():
            raise Unsupported(SCALED)
        if key in self.stepped:
            if grad is not None and grad._is_initialized():  # a PyLayer may have returned None
                self._refuse_second_gradient(param)
            return
        if key in self._bucket or key in self._waiting:
            return
        if self._elements >= self._capacity:
            self._step_bucket()

        shape = param.shape
        size = math.prod(shape)
        if key in self._kept or not size or not stepped.can_guard(param):
            return
        if size < LONG_VECTOR and size <= max(shape, default=1):
            self._waiting[key] = param
        else:
            self._bucket[key] = param
            self._elements += size

    def _step_bucket(self) -> None:
        ready = []
        for key, param in self._bucket.items():
            if backward.is_saved_as_constant(param):
                self._waiting[key] = param
            else:
                ready.append(param)
        self._bucket, self._elements = {}, 0
        self._hide(self._step(ready))

    def _step(self, params: list[Tensor]) -> list[Tensor]:
        """Steps those that have a gradient, frees it, and returns them."""
        params = _with_gradient(params)
        if not params:
            return []
        engine, steps = self._engine, self._engine.steps
        counts = None if engine.steps_in_one_call else self._step_counts(params)
        try:
            report = engine.step_bucket(len(self._reports), params, self._groups, self._rate)
        except BaseException as error:
            self._error = error
            if engine.steps != steps:
                self.stepped.update(zip(map(id, params), params))
            elif counts is not None:
                have_moved = compat.to_numpy(self._step_counts(params) != counts)
                self.stepped.update((id(param), param) for param in compress(params, have_moved))
            raise
        self.stepped.update(zip(map(id, params), params))
        self._reports.append(report)
        for param in params:
            backward.release_gradients(param)
        stepped.guard(params)
        return params

    def _step_counts(self, params: list[Tensor]) -> Tensor:
        """Returns a copy of each one's count, which tells after an error whether it has moved."""
        counts = [self._engine.inventory.find(param).state.get("step") for param in params]
        if any(count is None for count in counts):
            zero = compat.zeros([1], "int64", compat.place_of(params[0]))
            counts = [zero if count is None else count for count in counts]
        return paddle.concat(counts)

    def _hide(self, params: list[Tensor]) -> None:
        """Makes the rest of the pass raise if it needs these weights, whose old values are gone."""
        for param in params:
            self._hidden.append(backward.Hidden(param))

    def _refuse_second_gradient(self, param: Tensor) -> NoReturn:
        raise Unsupported(
            f"parameter {self._engine.inventory.find(param).label} got a gradient after it was "
            "stepped. If recompute segments share it, list it in `keep`. To accumulate, run "
            "all but the last backward pass before the block."
        )


def _with_gradient(params: list[Tensor]) -> list[Tensor]:
    """Returns those that a step would update, each once."""
    pairs = zip(params, compat.gradients_of(params))
    return list(
        {id(p): p for p, grad in pairs if grad is not None and not p.stop_gradient}.values()
    )
