"""Using these optimizers in the Trainers of PaddleFormers and PaddleNLP, and in their copies."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import paddle

from ..checkpoint import folders, sharded
from ..common import checks
from ..common.attributes import replace_attribute
from ..common.errors import Unsupported
from ..distributed import fsdp
from ..distributed.topology import single_rank_topology
from ..optimizers.adamw import AdamWCustom
from ..optimizers.base import FusedOptimizer, core_of
from ..optimizers.muon import Muon
from ..optimizers.rmsprop import RMSProp
from ..optimizers.sgd import SGD
from ..paddle_api import discovery
from ..paddle_api.optimizers import innermost
from . import main_grad
from .muon_arguments import ADAM_OPTIONS, muon_keywords, with_muons_names

# Arguments of the Trainers.
_NEED_ONE_BUFFER = ("enable_zero_cost_checkpoint", "fuse_optimizer_states")
_NEED_FLOAT32_MASTERS = ("zcc_save_ema_coef", "sharded_model_from_ema")


def use_in_trainer(
    trainer: Any,
    optimizer_class: type[FusedOptimizer],
    *,
    grad_format: str = "float32",
    **keywords: Any,
) -> None:
    """Makes a Trainer build `optimizer_class` in place of its own. Call it before `train()`.

    Rate, decay and clipping come from the Trainer's arguments, and so do Adam's betas and epsilon
    for a class that has all three. `keywords` override or add to them. The Trainer still does the
    building, so its sharding works.
    `grad_format="bfloat16"` keeps the gradients of bfloat16 weights out of a float32 `main_grad`.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, FusedOptimizer)):
        raise TypeError("optimizer_class must be one of the optimizers of paddle_opt_ext")
    if trainer.optimizer is not None:
        raise ValueError("this Trainer already has an optimizer")
    _check_class(trainer.args, optimizer_class, keywords)
    has_bfloat16_grads = (
        checks.choice("grad_format", grad_format, ("float32", "bfloat16")) == "bfloat16"
    )

    def create_optimizer(lr_scheduler: Any = None) -> Any:
        if trainer.optimizer is None:
            rate = lr_scheduler or trainer.lr_scheduler
            arguments = {"learning_rate": rate, **_arguments(trainer, optimizer_class), **keywords}
            if hasattr(optimizer_class, "from_model"):
                trainer.optimizer = optimizer_class.from_model(trainer.model, **arguments)
            else:
                trainer.optimizer = optimizer_class(**arguments)
            if has_bfloat16_grads:
                main_grad.watch(trainer.optimizer)
        return trainer.optimizer

    adopt(trainer, optimizer_class, keywords)
    trainer.create_optimizer = create_optimizer
    if has_bfloat16_grads:
        trainer._wrap_model = main_grad.without_main_grad()(trainer._wrap_model)


def _check_arguments(args: Any, optimizer_class: type, keywords: Mapping[str, Any]) -> None:
    """Raises for what would otherwise fail at the first step or save."""
    if offloads(args) and not issubclass(optimizer_class, AdamWCustom):
        raise Unsupported("tensorwise_offload_optimizer works only with AdamW's rule")
    for name in _NEED_ONE_BUFFER:
        if _is_on(args, name):
            raise Unsupported(
                f"{name} needs the state in one fused buffer, which ours is not: unset it"
            )
    has_compact_masters = keywords.get("master_format", "float32") != "float32"
    for name in _NEED_FLOAT32_MASTERS:
        if has_compact_masters and _is_on(args, name):
            raise Unsupported(f"{name} reads the masters: unset it, or use master_format='float32'")
    if keywords.get("amsgrad") and not _saves_as(args, "flex_checkpoint"):
        raise Unsupported(
            "this checkpoint format has no place for the third moment of amsgrad: turn that off, "
            "or use save_checkpoint_format='flex_checkpoint'"
        )
    if _merges_slices(args):
        raise Unsupported(
            "with split_param, PaddleFormers files two ranks' slices under one key of a unified "
            "checkpoint, which then cannot be loaded: use flex_checkpoint, split_param=False, "
            "or unified_checkpoint_config='ignore_merge_optimizer'"
        )


def _check_class(args: Any, optimizer_class: type, keywords: dict[str, Any]) -> None:
    name = optimizer_class.__name__
    is_decoupled = {"apply_decay_param_fun", "lamb_weight_decay"} & _keywords_of(optimizer_class)
    if args.weight_decay and not is_decoupled and "weight_decay" not in keywords:
        raise Unsupported(
            f"the Trainer's weight_decay is decoupled from the gradient, and {name}'s is a term in "
            "it: pass the weight_decay that you mean to use_in_trainer"
        )
    is_unified = _saves_as(args, "unified_checkpoint") or _is_on(args, "unified_checkpoint")
    if is_unified and issubclass(optimizer_class, (RMSProp, SGD)):
        raise Unsupported(
            f"a unified checkpoint knows only Adam's and Momentum's buffers, and cannot resume "
            f"{name}: use save_checkpoint_format='flex_checkpoint'"
        )


def _keywords_of(optimizer_class: type) -> set[str]:
    """Returns those of our own class, to which a subclass may pass them on unnamed."""
    own = next(cls for cls in optimizer_class.__mro__ if FusedOptimizer in cls.__bases__)
    return set(inspect.signature(own).parameters)


def _is_on(args: Any, name: str) -> bool:
    """Returns whether an option is set, as an argument or as a word of the sharding config."""
    sharding_config = str(getattr(args, "sharding_parallel_config", ""))
    return bool(getattr(args, name, None)) or f"enable_{name}" in sharding_config


def _saves_as(args: Any, checkpoint_format: str) -> bool:
    return getattr(args, "save_checkpoint_format", None) == checkpoint_format


def _merges_slices(args: Any) -> bool:
    """Returns whether a unified checkpoint would take the slices of V2 for whole tensors."""
    if not (_saves_as(args, "unified_checkpoint") and args.split_param):
        return False
    is_stage1 = any(option.value == "stage1" for option in args.sharding)
    keeps_slices = {"ignore_merge_optimizer", "gather_split_param"}
    return (
        is_stage1
        and args.sharding_parallel_size > 1
        and keeps_slices.isdisjoint(args.unified_checkpoint_config)
    )


def adopt(trainer: Any, optimizer_class: type, keywords: Mapping[str, Any]) -> None:
    """Prepares a Trainer's checks and checkpoints for one of our classes with those keywords."""
    _check_arguments(trainer.args, optimizer_class, keywords)
    if getattr(trainer.args, "enable_auto_parallel", False):  # which may end in `fully_shard`
        trains = [vars(cls)["train"] for cls in type(trainer).__mro__ if "train" in vars(cls)]
        if any("fully_shard" in inspect.unwrap(train).__code__.co_names for train in trains):
            raise Unsupported(f"with enable_auto_parallel, {fsdp.FUSED_REFUSAL}")

    trainer._wrap_model = functools.partial(_wrap_model, trainer, trainer._wrap_model)
    if hasattr(trainer, "_load_flex_checkpoint"):  # PaddleNLP 3.0 has none
        load = trainer._load_flex_checkpoint
        trainer._load_flex_checkpoint = functools.partial(_load_flex_checkpoint, trainer, load)
    handler = getattr(trainer, "unified_checkpoint_handler", None)
    for name in ("save_unified_optimizer", "load_unified_optimizer"):
        if hasattr(handler, name):
            setattr(handler, name, discovery.for_a_trainer()(getattr(handler, name)))


def _wrap_model(trainer: Any, wrap: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Wraps the model, and then checks what depends on the pieces that this rank holds."""
    model, args = wrap(*arguments, **keywords), trainer.args
    core = None if trainer.optimizer is None else core_of(trainer.optimizer)
    if core is not None and offloads(args):
        # The Trainer's own version knows only pinned memory, and syncs a copy of what is there.
        vars(trainer.optimizer).pop("_insert_sync", None)
    if core is not None and core.inventory.adapter.is_ready:
        view = core.loads.view()
        for slot in view.trained:
            settings = view.settings(slot)  # it raises for what cannot be stepped
            if _saves_as(args, "flex_checkpoint") and args.save_strategy != "no":
                sharded.check_supported(slot, settings)
    return model


def offloads(args: Any) -> bool:
    return bool(getattr(args, "tensorwise_offload_optimizer", False))


def _load_flex_checkpoint(trainer: Any, load: Callable[[str], None], folder: str) -> None:
    """Loads it, with the optimizer and the Trainer's arguments fitted to it meanwhile."""
    optimizer, args = trainer.optimizer, trainer.args
    if core_of(optimizer) is None:  # the launcher has left it to stock after all
        return load(folder)
    weights, state = Path(folder, "model_state"), Path(folder, "optimizer_state")
    masters = Path(folder, "master_weight")
    with contextlib.ExitStack() as undo, single_rank_topology():  # asked for on one rank too
        if state.exists() and not args.ignore_load_lr_and_optim:
            saved_at = [state, masters] if any(masters.glob("*.metadata")) else [state]
            method = functools.partial(innermost(optimizer).sharded_state_dict, saved_at=saved_at)
            replace_attribute(undo, optimizer, "sharded_state_dict", method)
        # Stock Paddle's zero-cost checkpoints have no weights.
        saved = folders.saved_entries(weights) if weights.exists() else {}
        if any(parts[0].dtype == "bfloat16" for parts in saved.values()):
            # With this flag the Trainer would skip them, and make them from float32 masters.
            replace_attribute(undo, args, "bf16", False)
        if offloads(args):  # or Paddle would read all the state onto the device
            replace_attribute(undo, args, "load_via_cpu", True)
        return load(folder)


def _arguments(trainer: Any, optimizer_class: type[FusedOptimizer]) -> dict[str, Any]:
    """Returns the optimizer's keywords that stand for the Trainer's arguments."""
    args = trainer.args
    clip = paddle.nn.ClipGradByGlobalNorm(args.max_grad_norm) if args.max_grad_norm > 0 else None
    accepted = _keywords_of(optimizer_class)
    arguments = {
        "parameters": _parameters(trainer),
        "grad_clip": clip,
        **_decay_arguments(trainer, accepted),
    }
    adams = {name: getattr(args, f"adam_{name}") for name in ADAM_OPTIONS}
    if adams.keys() <= accepted:
        arguments |= adams
    if getattr(args, "use_lowprecision_moment", False) and "moment_format" in accepted:
        arguments["moment_format"] = "bfloat16"
    if issubclass(optimizer_class, Muon):
        arguments |= with_muons_names(adams) | muon_keywords(args)
    if issubclass(optimizer_class, AdamWCustom):
        config = getattr(trainer.model, "config", None)
        arguments["quantization_config"] = getattr(config, "quantization_config", None)
        arguments["tensorwise_offload_optimizer"] = offloads(args)
    return arguments


def _parameters(trainer: Any) -> list[Any]:
    """Returns the parameters or groups that the Trainer would train, with their names."""
    named = list(trainer.model.named_parameters())
    chosen = trainer.optimizer_grouped_parameters
    if chosen is None:
        # A quantized weight's scale is frozen, but the optimizer rewrites it.
        return [
            (name, param)
            for name, param in named
            if not param.stop_gradient or "quantization_linear" in param.name
        ]
    pairs = {id(param): (name, param) for name, param in named}

    def with_names(params: Any) -> list[Any]:
        return [pairs.get(id(param), param) for param in params]

    if _has_groups(trainer):
        return [{**group, "params": with_names(group["params"])} for group in chosen]
    return with_names(chosen)


def _has_groups(trainer: Any) -> bool:
    chosen = trainer.optimizer_grouped_parameters
    return chosen is not None and isinstance(chosen[0], dict)


def _decay_arguments(trainer: Any, accepted: set[str]) -> dict[str, Any]:
    """Returns the weight decay, which as in the Trainer spares biases and norms."""
    is_lamb = "lamb_weight_decay" in accepted
    arguments = {"lamb_weight_decay" if is_lamb else "weight_decay": trainer.args.weight_decay}
    named = trainer.model.named_parameters()
    exempt = {param.name for name, param in named if "bias" in name or "norm" in name}
    if not exempt or _has_groups(trainer):  # groups decide their own decay
        return arguments
    if is_lamb:
        arguments["exclude_from_weight_decay_fn"] = lambda param: param.name in exempt
    elif "apply_decay_param_fun" in accepted:
        arguments["apply_decay_param_fun"] = lambda name: name not in exempt
    return arguments
