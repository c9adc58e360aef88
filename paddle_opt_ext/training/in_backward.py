"""Stepping during the backward pass, so that the gradients never all exist at once."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterable, Iterator

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..common.interrupts import holding_back_interrupts
from ..common.request import ClipKind
from ..optimizers import hooks
from ..optimizers.base import core_of, whole_step
from ..optimizers.core import Core
from ..paddle_api import backward
from ..paddle_api.optimizers import AnyOptimizer, innermost
from ..rules.base import Group
from ..step.buckets import SCALED, StepInBuckets
from ..step.clips import fused_clip

_NAMES_IN_A_WARNING = 8
_open_blocks: contextvars.ContextVar[tuple[Core, ...]] = contextvars.ContextVar(
    "open_blocks", default=()
)


@contextlib.contextmanager
def step_in_backward(
    optimizer: AnyOptimizer, *, keep: Iterable[Tensor] = ()
) -> Iterator[list[str]]:
    """Steps each parameter soon after its gradient is finished, and frees that gradient.

    The block takes the place of `step()` and `clear_grad(set_to_zero=False)`, and gives the same
    weights. The rate and the options are read when `backward()` begins. Whatever needs all
    gradients first is refused before any weight changes: a global clip, `skip_nonfinite`, a loss
    scale, and distributed training. From `backward()` on, a Ctrl-C waits for the end of the block.

    It yields a list, which after the block holds the names of the parameters that were stepped.
    After an error those have no gradient, and the others keep theirs.

    Args:
        optimizer: One of this package's optimizers.
        keep: Parameters to step only on leaving the block. List those that get a gradient more
            than once, such as a weight that two recompute segments share.

    Examples:
        >>> import paddle
        >>> from paddle_opt_ext import AdamWCustom, step_in_backward
        >>> model = paddle.nn.Linear(4, 4)
        >>> optimizer = AdamWCustom(parameters=model.named_parameters())
        >>> with step_in_backward(optimizer) as stepped:
        ...     model(paddle.ones([2, 4])).sum().backward()
        >>> sorted(stepped), model.weight.grad
        (['bias', 'weight'], None)
    """
    core = core_of(optimizer) if hasattr(optimizer, "__dict__") else None
    if core is None:
        raise TypeError(
            f"step_in_backward needs an optimizer of paddle_opt_ext, not {type(optimizer).__name__}"
        )
    params = core.attributes.parameters
    _refuse_distributed_training(optimizer, core, params)
    _refuse_own_step(innermost(optimizer))
    if core.engine.loss_scale is not None:
        raise Unsupported(SCALED)
    step = StepInBuckets(core.engine, _checked_ids(keep, params), lambda: _read_step(core))

    # In a hook, Paddle would make another error of a Ctrl-C. And half a step is not worth saving.
    with holding_back_interrupts(when=lambda: step.has_begun), whole_step(optimizer):
        _read_step(core)  # so that what it refuses is refused on entering
        names: list[str] = []
        try:
            with _opened(core), backward.around_each_pass(step.during_pass):
                yield names
                step.finish()
        except BaseException:
            step.abandon()
            names += _stepped_names(core, step)
            _warn_of_stepped(names, len(step.params))
            raise
        names += _stepped_names(core, step)


@contextlib.contextmanager
def _opened(core: Core) -> Iterator[None]:
    token = _open_blocks.set((*_open_blocks.get(), core))
    try:
        core.is_in_backward = True
        yield
    finally:
        core.is_in_backward = False
        _open_blocks.reset(token)


def _read_step(core: Core) -> tuple[list[Tensor], list[Group], float]:
    """Returns the parameters, the groups and the rate, or refuses the step."""
    params, groups = core.attributes.parameters, core.groups.resolve()
    _refuse_what_spans_gradients(core, groups)
    _refuse_shared_parameters(core, params)
    return params, groups, core.groups.current_rate()


def _stepped_names(core: Core, step: StepInBuckets) -> list[str]:
    slots = map(core.inventory.find, step.stepped.values())
    return [slot.structured_name or slot.name for slot in slots]


def _warn_of_stepped(names: list[str], total: int) -> None:
    if not names:
        return
    listed = ", ".join(names[:_NAMES_IN_A_WARNING])
    if len(names) > _NAMES_IN_A_WARNING:
        listed += ", and the others in the list that the block yields"
    warnings.warn(
        f"step_in_backward failed after stepping {len(names)} of {total} parameters: {listed}. "
        "The rest keep their gradients until clear_grad().",
        stacklevel=4,
    )


def _checked_ids(keep: Iterable[Tensor], params: list[Tensor]) -> set[int]:
    if isinstance(keep, (paddle.Tensor, str)) or not isinstance(keep, Iterable):
        raise Unsupported(f"keep must be a list of parameters, not a {type(keep).__name__}")
    kept = list(keep)
    known = set(map(id, params))
    for item in kept:
        if id(item) not in known:
            name = getattr(item, "name", type(item).__name__)
            raise Unsupported(f"keep lists {name}, which is not a parameter of this optimizer")
    return set(map(id, kept))


def _refuse_distributed_training(optimizer: AnyOptimizer, core: Core, params: list[Tensor]) -> None:
    wrapper = core.inventory.adapter.wrapper
    is_wrapped = optimizer is not innermost(optimizer)
    if wrapper is not None:
        cause = type(wrapper).__name__
    elif is_wrapped and type(optimizer).__name__ != "MixPrecisionOptimizer":
        cause = type(optimizer).__name__
    elif any(map(paddle.Tensor.is_dist, params)):
        cause = "DistTensors"
    elif paddle.distributed.get_world_size() > 1:  # DataParallel never shows itself to us
        cause = "DataParallel, or any other run on several ranks"
    else:
        return
    raise Unsupported(
        f"step_in_backward does not work with {cause}: a gradient is not finished until the "
        "ranks have added it up. grad_format='bfloat16' saves memory there."
    )


def _refuse_own_step(optimizer: AnyOptimizer) -> None:
    if (hooks.overridden(optimizer) | vars(optimizer).keys()) & {"step", *hooks.OWN_PASS}:
        raise Unsupported(
            f"{type(optimizer).__name__} overrides step() or one of Paddle's hooks, which "
            "step_in_backward would never call"
        )


def _refuse_shared_parameters(core: Core, params: list[Tensor]) -> None:
    for other in _open_blocks.get():
        if other is core:
            continue
        theirs = set(map(id, other.attributes.parameters))
        for param in params:
            if id(param) in theirs and not param.stop_gradient:
                raise Unsupported(
                    "the optimizers of two nested step_in_backward blocks share parameter "
                    f"{core.inventory.find(param).label}, whose gradient the first step would "
                    "free. Give it to one of them, or take ordinary steps."
                )


def _refuse_what_spans_gradients(core: Core, groups: list[Group]) -> None:
    if core.inventory.config.skip_nonfinite:
        raise Unsupported(
            "step_in_backward does not work with skip_nonfinite, which needs all gradients first"
        )
    for group in groups:
        clip = fused_clip(group["grad_clip"])
        if clip is None or clip.kind is ClipKind.GLOBAL_NORM:
            raise Unsupported(
                f"step_in_backward does not work with {type(group['grad_clip']).__name__}, which "
                "takes all gradients at once. Use ClipGradByNorm or ClipGradByValue."
            )
