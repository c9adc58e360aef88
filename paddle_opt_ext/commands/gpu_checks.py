"""The part of `check` that only a GPU can fail: streams, pinned memory, graphs and float16."""

from __future__ import annotations

import contextlib
import copy
import inspect
import io
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.device.cuda.graphs import CUDAGraph

from .. import _public
from ..optimizers.adamw import AdamWCustom
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes
from .equations import OPTIONS, RULES, Before, Rule

_SHAPE = [256, 1024]
_BUSY_SECONDS = 0.2  # far longer than the host takes to queue a step
_BUSY_SIDE = 4096
_MOST_LAUNCHES = 500  # a full queue would make the host wait
_HALF_SUMS = "FLAGS_gemm_use_half_precision_compute_type"


def check_graph() -> None:
    """Replays a captured step under a scheduler, beside ordinary steps."""
    schedulers = [
        paddle.optimizer.lr.ExponentialDecay(OPTIONS.learning_rate, 0.5) for _ in range(2)
    ]
    eager, eager_weight = _started(AdamWCustom, schedulers[0])
    captured, weight = _started(AdamWCustom, schedulers[1], capturable=True)
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        captured.step()
    finally:
        graph.capture_end()

    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        eager.step()
        graph.replay()
    _expect_equal(weight, eager_weight, "a replayed step differs from an ordinary one")
    graph.reset()


def check_resume_on_a_stream() -> None:
    """Saves and loads while the stream has not yet reached the step before."""
    unbroken, wanted = _started(AdamWCustom, moment_format="int8")
    optimizer, weight = _started(AdamWCustom, moment_format="int8")
    resumed, found = _started(AdamWCustom, moment_format="int8")
    for _ in range(2):
        unbroken.step()
    with _own_stream():
        _keep_busy()
        optimizer.step()
        saved = through_a_file(optimizer.state_dict())
        _keep_busy()
        resumed.set_state_dict(saved)
        compat.overwrite(found, weight)
        resumed.step()
    _expect_equal(found, wanted, "a save or a load has raced with a step")


def check_offloaded_state() -> None:
    """Copies and frees pinned state straight after a step that is queued behind other work."""
    unbroken, _ = _started(AdamWCustom)
    optimizer, weight = _started(AdamWCustom, tensorwise_offload_optimizer=True)
    unbroken.step()
    _keep_busy()
    optimizer.step()
    found = copy.deepcopy(_first_moment(optimizer))
    _expect_equal(found, _first_moment(unbroken), "a copy of offloaded state has raced with a step")

    zeros = compat.zeros(weight.shape, "float32", compat.host_place())
    _keep_busy()
    optimizer.step()
    del optimizer
    reused = [compat.copied(zeros, found.place) for _ in range(4)]
    for each in reused:
        _expect_equal(each, zeros, "a step has written to offloaded state that was freed")


def check_no_wait() -> None:
    """Takes each optimizer's step behind other work, which must outlast the call."""
    for rule in RULES.values():
        cls, keywords = class_and_keywords(rule)
        optimizer, _ = _started(cls, **keywords)
        optimizer.step()
        with _own_stream() as stream:
            optimizer.step()  # a new stream has to allocate first
            _keep_busy()
            other_work = stream.record_event()
            optimizer.step()
            if other_work.query():
                raise ValueError(f"a step of {rule.title} has made the host wait")


def check_muon_in_half_precision() -> None:
    """Holds Muon's default to its equations, under a flag that asks for sums in float16."""
    cls, keywords = class_and_keywords(RULES["muon"])
    flags = paddle.get_flags(_HALF_SUMS)
    paddle.set_flags({_HALF_SUMS: True})
    try:
        _, weight = _started(cls, shape=_SHAPE[::-1], **keywords)
    finally:
        paddle.set_flags(flags)

    grad = compat.to_numpy(weight.grad).astype("float64")
    wanted, _ = RULES["muon"].step(grad, Before(np.ones_like(grad), {}, 1), OPTIONS)
    update = wanted - (1 - OPTIONS.learning_rate * OPTIONS.weight_decay)
    error = np.linalg.norm(compat.to_numpy(weight) - wanted) / np.linalg.norm(update)
    if not error < 0.02:  # float16 explains 0.003
        raise ValueError(f"the update is off by {error:.1%}")


CHECKS: dict[str, Callable[[], None]] = {
    "a captured step follows its scheduler": check_graph,
    "a resume under stream_guard": check_resume_on_a_stream,
    "offloaded state behind a busy stream": check_offloaded_state,
    "no step makes the host wait": check_no_wait,
    "Muon in half precision": check_muon_in_half_precision,
}


def class_and_keywords(rule: Rule, **where_accepted: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the rule's class, and the keywords that give it the rule's equations with OPTIONS."""
    cls = getattr(_public, rule.class_name)
    accepted = inspect.signature(cls).parameters
    others = {name: value for name, value in where_accepted.items() if name in accepted}
    return cls, rule.keywords(OPTIONS, accepted) | others


def through_a_file(state: dict[str, Any]) -> dict[str, Any]:
    file = io.BytesIO()
    paddle.save(state, file)
    file.seek(0)
    return paddle.load(file)


def _started(
    cls: type,
    learning_rate: Any = OPTIONS.learning_rate,
    shape: list[int] = _SHAPE,
    **keywords: Any,
) -> tuple[Any, Tensor]:
    """Returns an optimizer after one step, and its weight, which keeps its gradient."""
    paddle.seed(0)
    weight = compat.as_parameter(paddle.ones(shape, "float32"))
    weight.grad = paddle.randn(shape, "float32")
    optimizer = cls(learning_rate, parameters=[("layer.weight", weight)], **keywords)
    optimizer.step()
    return optimizer, weight


def _first_moment(optimizer: AdamWCustom) -> Tensor:
    """Returns it as a wrapper would find it, with no wait of ours."""
    (moment,) = PaddleAttributes(optimizer).accumulators["moment1"].values()
    return moment


@contextlib.contextmanager
def _own_stream() -> Iterator[Any]:
    stream = paddle.device.Stream()
    compat.synchronize()
    with paddle.device.stream_guard(stream):
        yield stream
    compat.synchronize()


def _keep_busy() -> None:
    """Queues products on the current stream, so that what follows them runs late."""
    matrix = paddle.ones([_BUSY_SIDE, _BUSY_SIDE], "float32")
    for _ in range(2):  # the first product sets cuBLAS up
        start = time.perf_counter()
        paddle.matmul(matrix, matrix)
        compat.synchronize()
    count = math.ceil(_BUSY_SECONDS / (time.perf_counter() - start))
    for _ in range(min(count, _MOST_LAUNCHES)):
        paddle.matmul(matrix, matrix)


def _expect_equal(found: Tensor, wanted: Tensor, fault: str) -> None:
    compat.synchronize()
    if not np.array_equal(compat.to_numpy(found), compat.to_numpy(wanted)):
        raise ValueError(fault)
