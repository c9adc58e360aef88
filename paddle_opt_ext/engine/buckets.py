"""A step that is taken during the backward pass, one bucket of finished gradients at a time."""

from __future__ import annotations

import functools
import math
import weakref
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..paddle_api import compat
from ..rules.base import Group
from .inventory import Inventory
from .report import JoinedReport
from .step import BucketEngine

# A bucket is full at this share of all trained elements, within the two bounds. Smaller buckets
# save more memory, and each costs one call of the kernels.
SHARE = 1 / 16
FEWEST_ELEMENTS = 1 << 18
MOST_ELEMENTS = 1 << 25


@dataclass
class Progress:
    """How far one step has come. Parameters are listed by their `id`."""

    params: list[Tensor]
    kept: set[int]  # those that wait for the end
    groups: list[Group]
    rate: float
    capacity: float  # of a bucket, in elements
    bucket: dict[int, Tensor] = field(default_factory=dict)
    elements: int = 0  # in the bucket
    stepped: dict[int, Tensor] = field(default_factory=dict)
    engines_used: int = 0
    error: BaseException | None = None  # raised in a hook, where Paddle makes an OSError of it


class Buckets:
    """Hears of each finished gradient, and steps and frees them a bucket at a time."""

    def __init__(self, inventory: Inventory) -> None:
        self.progress: Progress | None = None  # None between steps, when the hooks do nothing
        self._inventory = inventory
        # The nth bucket of every step has the same parameters, so its engine's plan lasts.
        self._engines: list[BucketEngine] = []
        self._watched: dict[int, Tensor] = {}
        self._sizes: dict[int, int] = {}

    @property
    def has_begun(self) -> bool:
        """Whether any step has been begun in this way."""
        return bool(self._watched)

    def begin(
        self, params: list[Tensor], kept: set[int], groups: list[Group], rate: float
    ) -> Progress:
        trained = [param for param in params if not param.stop_gradient]
        for param in trained:
            if id(param) not in self._watched:
                self._watch(param)
        share = SHARE * sum(self._sizes[id(param)] for param in trained)
        capacity = min(max(share, FEWEST_ELEMENTS), MOST_ELEMENTS)
        self.progress = Progress(trained, kept, groups, rate, capacity)
        return self.progress

    def finish(self, progress: Progress) -> JoinedReport:
        """Steps every parameter that still has a gradient, and returns the whole step's report."""
        pairs = zip(progress.params, compat.gradients_of(progress.params))
        rest = [param for param, grad in pairs if grad is not None]
        for param in rest:
            self._refuse_if_stepped(progress, param)
        if rest:
            self._step(progress, rest)
        engines = self._engines[: progress.engines_used]
        return JoinedReport([engine.pending_report() for engine in engines])

    def workspace_bytes(self) -> int:
        return sum(engine.workspace_bytes() for engine in self._engines)

    def _watch(self, param: Tensor) -> None:
        """Paddle cannot remove such a hook, so it must keep neither us nor the parameter alive."""
        param._register_backward_hook(functools.partial(_hook, weakref.ref(self), id(param)))
        self._watched[id(param)] = param
        self._sizes[id(param)] = math.prod(param.shape)

    def _gradient_is_finished(self, progress: Progress, key: int) -> None:
        if key in progress.kept or key in progress.bucket:
            return
        param = self._watched[key]
        if compat.gradients_of([param])[0] is None:  # a PyLayer may have returned None
            return
        self._refuse_if_stepped(progress, param)
        progress.bucket[key] = param
        progress.elements += self._sizes[key]
        if progress.elements >= progress.capacity:
            self._step(progress, list(progress.bucket.values()))
            progress.bucket, progress.elements = {}, 0

    def _refuse_if_stepped(self, progress: Progress, param: Tensor) -> None:
        if id(param) in progress.stepped:
            raise Unsupported(
                f"parameter {self._inventory.find(param).label} got a gradient after it was "
                "stepped. If recompute segments share it, list it in `keep`. To accumulate, run "
                "all but the last backward pass before the block."
            )

    def _step(self, progress: Progress, params: list[Tensor]) -> None:
        if progress.engines_used == len(self._engines):
            self._engines.append(BucketEngine(self._inventory))
        engine = self._engines[progress.engines_used]
        # They count as stepped from here on, so that an interrupt cannot lead to a second step.
        progress.stepped.update((id(param), param) for param in params)
        try:
            engine.step_bucket(params, compat.gradients_of(params), progress.groups, progress.rate)
        except Unsupported:  # which has changed nothing
            for param in params:
                del progress.stepped[id(param)]
            raise
        progress.engines_used += 1
        for param in params:
            compat.release_gradients(param)
            # If the backward pass still needs the old values, Paddle raises.
            paddle.Tensor._bump_inplace_version(param)


def _hook(reference: weakref.ref[Buckets], key: int) -> None:
    buckets = reference()
    if buckets is None or buckets.progress is None:
        return
    progress = buckets.progress
    try:
        buckets._gradient_is_finished(progress, key)
    except BaseException as error:
        progress.error = error
        raise
