"""From an optimizer's options and groups to each parameter's Settings.

Options are read anew at every step, because users, callbacks and wrappers change them. Checking
and packing them is done again only when one has changed.
"""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import paddle

from . import compat, options
from .batch import Clip, Moments, Rule, Settings, Weights
from .distributed.shards import Shard, shard_of
from .gradients import FusedClip, fused_clip, fused_regularizer
from .parameters import Slot

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer

_DECAY_FUNCTIONS = ("apply_decay_param_fun", "exclude_from_weight_decay_fn")


class Options:
    """One group's checked options, as attributes. Equal only to itself, which is quick to tell."""

    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Planner:
    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = optimizer
        self._known: dict[int, tuple[dict[str, Any], Options]] = {}
        self._decay_checked = False

    def group_options(
        self, fuse_clips: bool = True, fuse_regularizers: bool = True
    ) -> list[Options]:
        """Each group's options. What is not fused, the caller or Paddle has to apply."""
        optimizer = self.optimizer
        if [len(group["params"]) for group in optimizer._groups] != optimizer._group_sizes:
            raise ValueError(
                "a group's parameters were changed after construction. Add parameters with "
                "_add_param_group(), and leave one out with stop_gradient=True."
            )
        defaults = {key: getattr(optimizer, name) for key, name in optimizer._attributes.items()}
        defaults.update(
            learning_rate=1.0,
            multi_precision=optimizer._multi_precision,
            fuse_regularizers=fuse_regularizers,
            regularization=optimizer.regularization,
        )
        clip_groups: dict[int, int] = {}
        resolved = []
        for index, group in enumerate(optimizer._groups):
            values = {**defaults, **group, "params": None}
            clip = values["grad_clip"]
            fused = fused_clip(clip) if fuse_clips or clip is None else None
            if fused and fused.clip is Clip.GLOBAL_NORM:
                fused = fused._replace(
                    clip_group=clip_groups.setdefault(id(clip), len(clip_groups) + 1)
                )
            values["fused_clip"] = fused
            if values["corrected_weight_decay"] and values["max_learning_rate"] is None:
                values["max_learning_rate"] = optimizer._default_peak_rate()
            for key, value in values.items():
                if hasattr(value, "shape"):  # a tensor can change in place
                    values[key] = options.CHECKERS.get(key, options.number)(key, value)
            if index not in self._known or self._known[index][0] != values:
                options.check_group_keys(group, optimizer._attributes)
                self._known[index] = (values, _checked(values))
            resolved.append(self._known[index][1])
        return resolved

    def _warn_of_idle_decay_function(self, groups: list[Options]) -> None:
        """A function that looks for "bias" never finds it in a name such as linear_0.b_0."""
        optimizer = self.optimizer
        key = next(key for key in _DECAY_FUNCTIONS if key in optimizer._attributes)
        asks = [getattr(group, key) and getattr(group, optimizer._decay_key) for group in groups]
        slots = [slot for slot in optimizer._registry.slots if asks[slot.group]]
        decayed = {optimizer._treatment(slot, groups[slot.group])[0] > 0 for slot in slots}
        if len(decayed) == 1 and len({len(slot.param.shape) > 1 for slot in slots}) == 2:
            names = ", ".join(slot.name for slot in slots[:6])
            warnings.warn(
                f"{key} exempts {'no' if True in decayed else 'every'} parameter from decay. "
                f"The names it sees are Paddle's generated ones: {names}. "
                "paddle_opt_ext.decay_groups(model) exempts biases and norms.",
                stacklevel=2,
            )

    def inspect(self, slot: Slot) -> Shard:
        """Takes note of the parameter's present dtype and layout."""
        param = slot.param
        quantized = slot.name in self.optimizer._quantized
        dtype = "float32" if quantized else compat.dtype_name(param)
        shape = list(param.shape)
        if paddle.in_dynamic_mode():
            shard = shard_of(param, self.optimizer)
        else:
            shard = Shard(shape, [0] * len(shape), shape)
        if slot.shard is None or (dtype, shard) != (slot.dtype, slot.shard):
            slot.dtype, slot.shard, slot.settings_key = dtype, shard, None
        return shard

    def settings(self, slot: Slot, group: Options) -> Settings:
        if not self._decay_checked:  # not in the constructor, where the function may not work yet
            self._decay_checked = True
            self._warn_of_idle_decay_function([known for _, known in self._known.values()])
        named = slot.origin or slot
        param = named.param
        regularizer = getattr(param, "regularizer", None) or group.regularization
        attributes = getattr(param, "optimize_attr", None)
        key = (
            group,
            self.optimizer._treatment(named, group),
            attributes.get("learning_rate", 1.0) if attributes else 1.0,
            getattr(param, "need_clip", True),
            regularizer and group.fuse_regularizers and fused_regularizer(regularizer),
        )
        if slot.settings is None or key != slot.settings_key:
            shard = slot.shard or self.inspect(slot)
            try:
                slot.settings = self._make(slot, shard, *key)
            except (TypeError, ValueError) as error:
                raise type(error)(f"parameter {slot.label}: {error}") from None
            slot.settings_key = key
        return slot.settings

    def _make(
        self,
        slot: Slot,
        shard: Shard,
        group: Options,
        treatment: tuple[float, Any, bool],
        own_rate: Any,
        need_clip: bool,
        regularizer: Any,
    ) -> Settings:
        optimizer = self.optimizer
        decay, rate_ratio, adapt = treatment
        l1, l2 = regularizer or (0.0, 0.0)
        clip = (need_clip and group.fused_clip) or FusedClip()
        if slot.flat:
            _refuse_flat(optimizer, group, adapt, clip)
        if group.moment_format == "int8" and shard.split and shard.mesh is not None:
            raise ValueError(
                "moment_format='int8' does not work on a sharded DistTensor, since its groups "
                "would change with the mesh. Use 'bfloat16'."
            )
        if group.moment_format != "float32" and slot.dtype == "float64":
            raise ValueError(f"moment_format={group.moment_format!r} is not for float64 parameters")
        rule, noise_key = optimizer._rule, optimizer._rounding_seed << 32 | slot.position
        blocks = optimizer._blocks(slot, shard)
        if rule is Rule.ADAM_MINI and blocks is None:
            rule = Rule.ADAMW
        return Settings(
            rule=rule,
            weights=weight_layout(slot.dtype, group.master_format, group.multi_precision),
            moments=Moments[group.moment_format.upper()],
            total_size=math.prod(shard.shape),
            noise_key=noise_key if slot.noise_key is None else slot.noise_key,
            rate_scale=group.learning_rate
            * options.number("ParamAttr's learning_rate", own_rate)
            * options.number("the result of lr_ratio", rate_ratio),
            beta1=group.beta1,
            beta2=group.beta2,
            epsilon=group.epsilon,
            weight_decay=decay,
            peak_rate=group.max_learning_rate if group.corrected_weight_decay else 0.0,
            l1=l1,
            l2=l2,
            caution=group.caution,
            maximize=group.maximize,
            adapt=adapt,
            **clip._asdict(),
            **optimizer._rule_settings(group),
            **(blocks.in_shard(shard.shape, shard.offsets, shard.local_shape) if blocks else {}),
        )


def _checked(values: dict[str, Any]) -> Options:
    checkers = {**options.CHECKERS, "learning_rate": options.number}
    checked = {k: checkers[k](k, v) if k in checkers else v for k, v in values.items()}
    has_functions = any(callable(value) for key, value in checked.items() if key != "grad_clip")
    return Options({**checked, "has_functions": has_functions})


def _refuse_flat(optimizer: FusedOptimizer, group: Options, adapt: bool, clip: FusedClip) -> None:
    needs = {
        "Adam-mini's blocks": optimizer._rule is Rule.ADAM_MINI,
        "Lamb's trust ratio": optimizer._rule is Rule.LAMB or adapt,
        "caution": group.caution,
        "ClipGradByNorm": clip.clip is Clip.NORM,
    }
    for feature in filter(needs.get, needs):
        raise ValueError(
            f"{feature} cannot work on a flat slice or fused buffer, which has lost its layer "
            "(sharding V2, group-sharded stage 3, tensor fusion). Use sharding V1, or "
            "dist.shard_optimizer without tensor fusion, or plain AdamWCustom."
        )


def weight_layout(dtype: str, master_format: str, multi_precision: bool) -> Weights:
    if dtype in ("float32", "float64"):
        return Weights[dtype.upper()]
    if dtype not in ("float16", "bfloat16"):
        raise TypeError(f"{dtype} weights need AdamWCustom's quantization_config to be trained")
    if master_format == "float32":
        return Weights[dtype.upper() + ("_MASTER" if multi_precision else "")]
    if dtype == "float16":
        raise ValueError(
            f"master_format={master_format!r} needs bfloat16 weights, which are the upper half of "
            "a float32. For float16 weights use master_format='float32'."
        )
    return Weights[master_format.upper()]
