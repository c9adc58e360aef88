"""Keeping optimizers up to date for CUDA graphs, whose replays run none of their Python."""

from __future__ import annotations

import functools
import weakref

from paddle.device.cuda.graphs import CUDAGraph

from .optimizers import AnyOptimizer

_capturable: weakref.WeakSet[AnyOptimizer] = weakref.WeakSet()


def refresh_before_replays(optimizer: AnyOptimizer) -> None:
    """Calls its `refresh_lr` before any graph is replayed, for as long as it lives."""
    _capturable.add(optimizer)
    _patch_replay()


@functools.cache
def _patch_replay() -> None:
    replay = CUDAGraph.replay

    @functools.wraps(replay)
    def refreshed_replay(graph: CUDAGraph) -> None:
        for optimizer in list(_capturable):
            optimizer.refresh_lr()
        replay(graph)

    CUDAGraph.replay = refreshed_replay
