"""Finding callers and models that never introduce themselves.

Whoever knows the model or the Trainer says so: `from_model` and `use_in_trainer` do. This module is
for programs that cannot be edited to. It is the only one that looks at the call stack or at the
garbage collector's objects, and each function says why it has to.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import paddle

_is_for_a_trainer = contextvars.ContextVar("is_for_a_trainer", default=False)


def callers_running(function_name: str) -> Iterator[Any]:
    """Yields the objects whose method of that name is among the callers, nearest first.

    Paddle's wrappers and the Trainers never tell an optimizer who is building or wrapping it.
    """
    for frame in _calling_frames():
        if frame.f_code.co_name == function_name and "self" in frame.f_locals:
            yield frame.f_locals["self"]


def arguments_of_constructors(instance: object) -> dict[str, Any]:
    """Returns the arguments of the object's constructors that are running now.

    The launcher hears of an optimizer from Paddle's constructor, before a subclass's has kept them.
    """
    arguments: dict[str, Any] = {}
    for frame in _calling_frames():
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is instance:
            arguments.update(frame.f_locals)
    return arguments


def is_trainer(kind: object) -> bool:
    """Returns whether a class is PaddleNLP's Trainer, any copy of it, or a subclass."""
    return hasattr(kind, "_wrap_model") and hasattr(kind, "create_optimizer")


@contextlib.contextmanager
def for_a_trainer() -> Iterator[None]:
    """Says that a Trainer will take apart any `state_dict()` that is made in this block."""
    token = _is_for_a_trainer.set(True)
    try:
        yield
    finally:
        _is_for_a_trainer.reset(token)


def is_asked_by_a_trainer() -> bool:
    """Returns whether a Trainer's own code wants the `state_dict()`. It knows only stock's keys.

    Unless `for_a_trainer` says so, the nearest caller beyond Paddle and this package decides: a
    Trainer that was handed a ready-made optimizer shows itself in no other way. A user's callback
    or subclass does not count, since it may load by filling the entries, which only ours allow.
    """
    if _is_for_a_trainer.get():
        return True
    for frame in _calling_frames():
        names = frame.f_globals.get("__name__", "").split(".")
        if names[0] not in ("paddle", "paddle_opt_ext", "decorator"):
            return any(_defines_a_trainer(".".join(names[:n])) for n in range(1, len(names)))
    return False


def _defines_a_trainer(package: str) -> bool:
    """Returns whether the package has a whole Trainer, and does not just import or extend one."""
    kind = getattr(sys.modules.get(package), "Trainer", None)
    if not (isinstance(kind, type) and is_trainer(kind)) or any(map(is_trainer, kind.__bases__)):
        return False
    return kind.__module__.rpartition(".")[0] == package


class ShardedCall(NamedTuple):
    """A call of `dist.save_state_dict` or `dist.load_state_dict`."""

    is_load: bool
    state_dict: dict[str, Any]
    path: str
    unique_id: int | None
    maps_keys: bool  # whether it has an `aoa_config`, which gives the folder's entries other keys
    metadata: Any = None  # a load's own description of the folder, if it has read that already

    @property
    def checkpoint(self) -> tuple[str, int | None]:
        return self.path, self.unique_id


def sharded_call() -> ShardedCall | None:
    """Returns the save or load of a sharded checkpoint that is running now, if one is.

    A load fills an optimizer's entries with whatever bits the folder has, and tells nobody.
    """
    for frame in _calling_frames():
        name = frame.f_code.co_name
        if name not in ("save_state_dict", "load_state_dict"):
            continue
        if frame.f_globals.get("__name__", "").startswith("paddle.distributed."):
            given = frame.f_locals
            where = given["path"], given["unique_id"]
            maps_keys = given.get("aoa_config") is not None
            how = maps_keys, given.get("metadata")
            return ShardedCall(name == "load_state_dict", given["state_dict"], *where, *how)
    return None


def live_layers(kind: type = paddle.nn.Layer) -> list[Any]:
    """Returns every fully built layer of that kind in this process.

    A parameter does not know its layer, and under the launcher or fleet nobody shows us the model.
    """
    layers = (each for each in gc.get_objects() if issubclass(type(each), kind))
    return [layer for layer in layers if "_sub_layers" in vars(layer)]


def live_mix_precision_optimizers() -> list[Any]:
    """Returns those wrappers. Each steps a copy of an optimizer's list, and does not tell it."""
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

    return [each for each in gc.get_objects() if issubclass(type(each), MixPrecisionOptimizer)]


def models_of(params: Sequence[paddle.Tensor]) -> list[paddle.nn.Layer]:
    """Returns the outermost layers that have any of the parameters, in the order of those."""
    layers = live_layers()
    inner = {id(child) for layer in layers for child in layer.children()}
    roots = [(layer, layer.parameters()) for layer in layers if id(layer) not in inner]
    roots.sort(key=lambda root: len(root[1]))  # of two that share a parameter, the larger counts
    owners = {id(param): layer for layer, own in roots for param in own}
    found = (owners[id(param)] for param in params if id(param) in owners)
    return list({id(layer): layer for layer in found}.values())


def _calling_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
