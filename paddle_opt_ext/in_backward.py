"""Stepping during the backward pass, so that the gradients never all exist at once."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterable, Iterator

import paddle
from paddle import Tensor

from .common.errors import Unsupported
from .common.request import ClipKind
from .engine.buckets import Progress
from .engine.clips import fused_clip
from .facade import hooks
from .facade.core import Core
from .optimizer import core_of
from .paddle_api import compat, discovery
from .paddle_api.optimizers import AnyOptimizer, innermost
from .rules.base import Group

_NAMES_IN_A_WARNING = 8


@contextlib.contextmanager
def step_in_backward(
    optimizer: AnyOptimizer, *, keep: Iterable[Tensor] = ()
) -> Iterator[list[str]]:
    """Steps each parameter soon after its gradient is finished, and frees that gradient.

    The block takes the place of `step()` and `clear_grad(set_to_zero=False)`, and gives the same
    weights. The rate and the options are read on entering. Whatever needs all gradients first is
    refused then: a global clip, `skip_nonfinite`, a loss scale, and distributed training.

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
    _refuse_loss_scale(core)
    kept = _checked_ids(keep, params)

    with core.stepping():
        groups = core.resolved_groups()
        _refuse_what_spans_gradients(core, groups)
        names: list[str] = []
        progress = core.buckets.begin(params, kept, groups, core.groups.current_rate())
        try:
            with _raising_errors_of_hooks(progress):
                yield names
            core.engine.end_step_in_buckets(core.buckets.finish(progress))
        except BaseException:
            _abandon(core, progress)
            raise
        finally:
            core.buckets.progress = None
            names += _stepped_names(core, progress)


@contextlib.contextmanager
def _raising_errors_of_hooks(progress: Progress) -> Iterator[None]:
    """Raises a hook's own error in the place of the OSError that Paddle has made of it."""
    try:
        yield
    except Exception:
        if progress.error is None:
            raise
    if progress.error is not None:
        raise progress.error from None


def _abandon(core: Core, progress: Progress) -> None:
    """Leaves no gradient with a stepped parameter, and says which those are."""
    for param in progress.stepped.values():
        compat.release_gradients(param)
    names = _stepped_names(core, progress)
    if not names:
        return
    listed = ", ".join(names[:_NAMES_IN_A_WARNING])
    if len(names) > _NAMES_IN_A_WARNING:
        listed += ", and the others in the list that the block yields"
    warnings.warn(
        f"step_in_backward failed after stepping {len(names)} of {len(progress.params)} "
        f"parameters: {listed}. The rest keep their gradients until clear_grad().",
        stacklevel=4,
    )


def _stepped_names(core: Core, progress: Progress) -> list[str]:
    slots = map(core.inventory.find, progress.stepped.values())
    return [slot.structured_name or slot.name for slot in slots]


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
    names = hooks.overridden(optimizer) | vars(optimizer).keys()
    if hooks.has_own_hooks(optimizer) or names & {"step", "_apply_optimize"}:
        raise Unsupported(
            f"{type(optimizer).__name__} overrides step() or one of Paddle's hooks, which "
            "step_in_backward would never call"
        )


def _refuse_loss_scale(core: Core) -> None:
    is_scaled = core.engine.loss_scale is not None or core.attributes.found_inf is not None
    # The search is slow, so only the first block makes it.
    if not is_scaled and not core.buckets.has_begun and discovery.is_a_scaler_enabled():
        gc.collect()  # it may be garbage
        is_scaled = discovery.is_a_scaler_enabled()
    if is_scaled:
        raise Unsupported(
            "step_in_backward does not work with a loss scale, since an overflow is known only "
            "after the last gradient. Train in bfloat16, with no GradScaler or with enable=False."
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
